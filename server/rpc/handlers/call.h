// What the calls of attnd.v1.Attnd have in common, whatever carries them.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>

#include <google/protobuf/message.h>

#include "absl/strings/cord.h"
#include "server/engine/engine.h"
#include "server/engine/step/bound_step.h"
#include "server/engine/step/kept_selection.h"
#include "server/rpc/auth/authenticator.h"
#include "server/rpc/convert/limits.h"
#include "server/rpc/convert/operands.h"
#include "server/rpc/transport/handler.h"

namespace attnd::rpc {

class Channels;

// What the calls of one server share.
struct Services {
  engine::Engine& engine;
  const Authenticator& authenticator;
  uint64_t epoch;
  std::string region_socket;
  std::string same_user_socket;
  bool gpu_regions;
  Limits limits;
  std::string ucx_host;
  int ucx_port = 0;
  Channels* channels = nullptr;

  int64_t max_message_bytes() const { return engine.memory().message_bytes; }
  absl::Status CheckRequestSize(int64_t bytes) const;
  // That a response with this many bytes of tensors or lists fits a message.
  absl::Status CheckResponseSize(int64_t bytes) const;
  // Counts what an integrated GPU will copy out of and into host regions. Call it after all tensors
  // have been found.
  absl::Status AdmitCopies(const Operands& operands,
                           engine::Admission::Reservation& reservation) const;
};

// What a call keeps from one request to the next.
struct StreamState {
  // Whether its credentials still stand for its caller. A `token` that is not empty replaces theirs
  // for this once. A copy may outlive the call.
  std::function<absl::Status(std::string_view token)> authenticate;
  std::optional<engine::BoundStep> step;  // The last batch that it has described.
  engine::KeptSelection selection;
  std::shared_ptr<void> channel;  // The one that it has opened.
};

// One request that has been admitted. All that it refers to outlives its Call.
struct Exchange {
  store::Identity& caller;
  RequestBytes& request;
  engine::Admission::Reservation& reservation;
  StreamState& stream;
  // Requested when the client cancels or goes away, and when the deadline passes.
  std::stop_token stop;
  // It may destroy the Call, but not before Start has returned.
  std::function<void(absl::StatusOr<absl::Cord>)> reply;
};

class Call {
 public:
  Call(const Services& services, Exchange exchange)
      : services_(services), exchange_(std::move(exchange)) {}
  virtual ~Call() = default;

  void Start();

 protected:
  // Either returns an error, or sees to it that Reply is called, now or later. It blocks
  // for no longer than a short call takes.
  virtual absl::Status Handle() = 0;

  // Read its tensors with DataOf, and only until Reply: they may borrow the request's bytes.
  absl::Status Parse(google::protobuf::Message& request) const;
  // Counts more bytes than the request's against the queue, until the call is done.
  absl::Status Admit(int64_t bytes) const { return reservation().Add(bytes); }
  // The call may be deleted before this returns.
  void Reply(absl::StatusOr<absl::Cord> response);

  const Services& services() const { return services_; }
  store::Identity& caller() const { return exchange_.caller; }
  engine::Admission::Reservation& reservation() const { return exchange_.reservation; }
  StreamState& stream() const { return exchange_.stream; }
  std::stop_token stop_token() const { return exchange_.stop; }

 private:
  const Services& services_;
  Exchange exchange_;
};

struct Method {
  const char* name;
  std::unique_ptr<Call> (*make)(const Services&, Exchange);
  // One that is not queued answers at once and reserves nothing, so it works when the queue is full
  // or draining.
  bool queued = true;
  CallKind kind = CallKind::kUnary;
};

template <typename Type>
Method MethodOf(const char* name, bool queued = true) {
  return {name,
          [](const Services& services, Exchange exchange) -> std::unique_ptr<Call> {
            return std::make_unique<Type>(services, std::move(exchange));
          },
          queued};
}

}  // namespace attnd::rpc
