// A handler of gRPC's standard services, whose requests are small and take no room in the queue.
#pragma once

#include "server/base/errors.h"
#include "server/rpc/convert/limits.h"
#include "server/rpc/transport/server_call.h"

namespace attnd::rpc {

template <typename Request>
class SmallHandler : public Handler {
 public:
  explicit SmallHandler(ServerCall& call) : call_(call) {}

 protected:
  // Must call Respond or Finish.
  virtual void Answer(const Request& request) = 0;
  ServerCall& call() const { return call_; }

 private:
  Verdict Admit(int64_t bytes, std::function<void()> /*resume*/) final {
    if (bytes <= kMostUnqueuedBytes) return {};
    return {Exhausted("the request has ", bytes, " bytes, but this method takes at most ",
                      kMostUnqueuedBytes)};
  }

  void OnRequest(RequestBytes bytes) final {
    Request request;
    if (request.ParseFromArray(bytes.data.get(), static_cast<int>(bytes.size))) {
      return Answer(request);
    }
    call_.Finish(Invalid("the request is not a valid ", request.GetTypeName()));
  }

  ServerCall& call_;
};

}  // namespace attnd::rpc
