// What the calls on state have in common: turns, and threads that may block.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "server/base/no_throw.h"
#include "server/rpc/convert/operands.h"
#include "server/rpc/convert/wire.h"
#include "server/rpc/handlers/call.h"

namespace attnd::rpc {

// A handler is a function of the call and its request. It returns an error, or the result of one of
// Answer, On and InTurn. The request lives as long as the call.
class StateCall : public Call {
 public:
  using Result = absl::StatusOr<absl::Cord>;
  using Work = std::function<Result()>;

  using Call::Admit;
  using Call::Call;
  using Call::caller;
  using Call::services;

  engine::Engine& engine() const { return services().engine; }
  store::Store& store() const { return engine().store(); }
  Operands& operands() { return operands_; }
  // For the work that InTurn runs.
  const store::SequenceLock& held() const { return *held_; }

  // Names a request that makes state. `method` is a literal.
  template <typename Request>
  store::Request Name(const Request& request, std::string_view method) const {
    return {caller(), request.lease(), request.request_id(), method};
  }

  // Keeps a lease from expiring while the call waits and works.
  absl::Status HoldLease(store::Handle handle) {
    ATTND_ASSIGN(auto lease, store().leases().Find(caller(), handle));
    lease_.emplace(std::move(lease));
    return absl::OkStatus();
  }

  absl::Status Answer(const google::protobuf::Message& response) {
    Reply(Serialize(response));
    return absl::OkStatus();
  }

  // Answers with what `work` gives on a thread of `queue`.
  absl::Status On(TaskQueue& queue, Work work) {
    work_ = std::move(work);
    Post(queue);
    return absl::OkStatus();
  }

  // The same in the call's turn. Work that does not block needs no queue.
  absl::Status InTurn(store::Selection selection, std::optional<uint64_t> writer, TaskQueue* queue,
                      Work work) {
    selection_ = std::move(selection);
    work_ = std::move(work);
    held_ = std::make_unique<store::SequenceLock>(selection_);
    TaskQueue& later = queue == nullptr ? engine().resumer() : *queue;
    ATTND_ASSIGN(const bool now, held_->Enter(writer, [this, &later] { Post(later); }));
    if (now) queue == nullptr ? Run() : Post(later);
    return absl::OkStatus();
  }

 private:
  void Post(TaskQueue& queue) {
    queue.Post([this] { Run(); }, stop_token());
  }

  void Run() {
    absl::StatusOr<absl::Cord> response = stop_token().stop_requested()
                                              ? absl::CancelledError("stopped in the queue")
                                              : engine::NoThrow(work_);
    held_.reset();
    operands_.Release();
    Reply(std::move(response));
  }

  Operands operands_{store(), caller()};
  std::optional<store::LeaseHold> lease_;
  store::Selection selection_;
  std::unique_ptr<store::SequenceLock> held_;
  Work work_;
};

// The encoding of any response that has no fields.
inline StateCall::Result EmptyResponse() { return absl::Cord(); }

template <typename Request, absl::Status (*kHandler)(StateCall&, const Request&)>
class TypedCall final : public StateCall {
 public:
  using StateCall::StateCall;

 private:
  absl::Status Handle() override {
    ATTND_TRY(Parse(request_));
    return kHandler(*this, request_);
  }

  Request request_;
};

template <typename Request>
Request RequestOf(absl::Status (*)(StateCall&, const Request&));

template <auto kHandler>
Method StateMethod(const char* name, bool queued = true) {
  return MethodOf<TypedCall<decltype(RequestOf(kHandler)), kHandler>>(name, queued);
}

}  // namespace attnd::rpc
