// Steps over one open stream, which has less latency than a unary call.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "attnd/client.h"
#include "attnd/raw_stream.h"

namespace attnd::client {

// One thread may use it at a time. It opens at the first step, and again after any error. Among
// several servers, it keeps a stream to each whose pools it has stepped.
class StepStream {
 public:
  explicit StepStream(const Client& client, StreamOptions options = {});
  StepStream(StepStream&&) noexcept;
  StepStream& operator=(StepStream&&) noexcept;
  ~StepStream();

  // As Client::Step, but a request with no batch uses the last one given. The client sends that
  // again when it has to, so tables and masks in a region must stay there while it is in use. A
  // step that keeps or uses a selection must fit one message.
  absl::StatusOr<v1::StepResponse> Step(const v1::StepRequest& request,
                                        const CallOptions& options = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace attnd::client
