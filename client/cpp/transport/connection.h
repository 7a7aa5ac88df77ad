// What the clients of one server share, and calls that are retried.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <stop_token>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "attnd/client.h"
#include "client/cpp/transport/budget.h"
#include "client/cpp/transport/guards.h"
#include "client/cpp/transport/limits.h"
#include "client/cpp/transport/transport.h"

namespace attnd::client {

// Whether the server may have carried out a failed call, or may do so yet.
bool IsInDoubt(const absl::Status& status);

// The same error, with `note` after its message.
absl::Status WithNote(const absl::Status& error, const std::string& note);

// Never 0.
uint64_t RandomId();

// Sleeps, and returns early on a stop request.
void Pause(absl::Duration duration, const std::stop_token& stop);

// Repeats `attempt`, with growing pauses, while the server is busy or unreachable. A stateless
// call that a draining server refuses may find another server, or its successor.
absl::Status Retry(const Budget& budget, absl::FunctionRef<absl::Status()> attempt);

class Connection {
 public:
  explicit Connection(Endpoint endpoint) : transport_(std::move(endpoint)) {}

  Transport& transport() { return transport_; }
  RegionTable& regions() { return regions_; }

  // One attempt.
  absl::Status Send(const char* method, const Encoder& request, Message& response,
                    const Budget& budget);

  // Retries, for a request that is safe to repeat as it stands.
  absl::Status Call(const char* method, const Message& request, Message& response,
                    const Budget& budget);

  template <typename Response>
  absl::StatusOr<Response> Call(const char* method, const Message& request, const Budget& budget) {
    Response response;
    if (absl::Status status = Call(method, request, response, budget); !status.ok()) return status;
    return response;
  }

  // Returns kAlwaysFits if the call fits that. Otherwise it asks the server, and caches the answer.
  absl::StatusOr<PartLimits> LimitsFor(absl::FunctionRef<bool(PartLimits)> fits,
                                       const Budget& budget);

  // Call it after a failure, since the server may have restarted with other limits.
  void ForgetLimits();

  // The cached number of outputs of a resident weight, which gives the size of a response.
  std::optional<int64_t> OutputsOf(uint64_t weight);
  void NoteOutputs(uint64_t weight, int64_t outputs);

  // Tracks the handles that this process holds on this server, so that calls can be routed to it.
  void Hold(uint64_t handle);
  void LetGo(uint64_t handle);
  bool Holds(uint64_t handle);

 private:
  Transport transport_;
  RegionTable regions_;
  std::mutex mutex_;
  std::optional<PartLimits> limits_;
  std::map<uint64_t, int64_t> outputs_;
  std::multiset<uint64_t> handles_;
};

}  // namespace attnd::client
