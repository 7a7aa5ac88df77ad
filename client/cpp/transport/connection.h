// What the clients of one server share: idle links, what is known of the server, and unary calls.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "client/cpp/transport/guards.h"
#include "client/cpp/transport/link.h"

namespace attnd::client {

struct WeightFacts {
  int64_t outputs = 0;
  std::string device;
};

// Thread-safe. Each call in progress has a link to itself, so none waits behind another's tensors.
class Connection {
 public:
  Connection(const std::string& address, std::shared_ptr<Settings> settings)
      : target_(address), settings_(std::move(settings)) {}

  const std::string& address() const { return target_.text; }
  const std::shared_ptr<Settings>& settings() const { return settings_; }
  RegionTable& regions() { return regions_; }

  // A new link, on which a call has begun. `method` is an RPC's name in the proto, or a whole path.
  absl::StatusOr<std::unique_ptr<Link>> Open(const char* method, bool unary, const Budget& budget);
  // Names the server in a link's error. The server may have restarted, so its status is forgotten.
  absl::Status Failed(const absl::Status& status);

  // One attempt.
  absl::Status Exchange(const char* method, Pieces request, Reader reader, const Budget& budget);
  absl::Status Send(const char* method, const Encoder& request, const Reply& reply,
                    const Budget& budget) {
    return Exchange(method, request.pieces(), reply, budget);
  }

  // Retries, for a request that is safe to repeat as it stands.
  absl::Status Call(const char* method, const Message& request, const Reply& reply,
                    const Budget& budget);

  template <typename Response>
  absl::StatusOr<Response> Call(const char* method, const Message& request, const Budget& budget) {
    Response response;
    ATTND_TRY(Call(method, request, {response}, budget));
    return response;
  }

  // It asks the server once, and again after a failure.
  absl::StatusOr<std::shared_ptr<const v1::GetStatusResponse>> Status(const Budget& budget);

  // Returns kAlwaysFits if the call fits that, and otherwise the server's limits.
  absl::StatusOr<PartLimits> LimitsFor(absl::FunctionRef<bool(PartLimits)> fits,
                                       const Budget& budget);

  std::optional<WeightFacts> FactsOf(uint64_t weight);
  void NoteFacts(uint64_t weight, WeightFacts facts);

  // Tracks the handles that this process holds on this server, so that calls can be routed to it.
  void Hold(uint64_t handle);
  void LetGo(uint64_t handle);
  bool Holds(uint64_t handle);

 private:
  std::unique_ptr<Link> TakeIdle();

  const Target target_;
  const std::shared_ptr<Settings> settings_;
  RegionTable regions_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Link>> idle_;
  std::shared_ptr<const v1::GetStatusResponse> status_;
  std::map<uint64_t, WeightFacts> weights_;
  std::multiset<uint64_t> handles_;
};

// The StepStream RPC. It opens at the first exchange, and again after any error. Not thread-safe.
class Stream {
 public:
  explicit Stream(std::shared_ptr<Connection> server) : server_(std::move(server)) {}
  Stream(Stream&&) noexcept = default;
  ~Stream();

  bool open() const { return link_ != nullptr; }
  absl::Status Exchange(Pieces request, Reader reader, const Budget& budget);

 private:
  std::shared_ptr<Connection> server_;
  std::unique_ptr<Link> link_;
};

}  // namespace attnd::client
