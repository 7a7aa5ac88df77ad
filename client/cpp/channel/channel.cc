#include <algorithm>
#include <tuple>

#include "client/cpp/channel/channel_state.h"
#include "client/cpp/channel/relay.h"
#include "client/cpp/split/parts.h"
#include "client/cpp/state/staging.h"

namespace attnd::client {
namespace {

// An undo must not add much to a deadline that has passed.
const CallOptions kUndoOptions = {.timeout = absl::Seconds(5),
                                  .reconnect_for = absl::ZeroDuration()};

absl::Status OutOfOrder(const char* text) { return absl::FailedPreconditionError(text); }

bool AppendTheSame(const v1::StepBatch& one, const v1::StepBatch& other) {
  const auto append = [](const v1::StepSequence& each) {
    return std::tuple(each.sequence(), each.position(), AppendedBy(each));
  };
  return std::ranges::equal(one.sequences(), other.sequences(), {}, append, append);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Carrier>> RelayTo(absl::StatusOr<Channel> onward, int gpu,
                                                 const v1::PoolSpec& spec, const Budget& budget) {
  ATTND_TRY(onward.status());
  ATTND_ASSIGN(auto relay, Relay::Open(gpu, *std::move(onward)));
  return PeerCarrier::Open(std::move(relay), gpu, spec, budget);
}

absl::StatusOr<Channel> Channel::State::Open(ChannelSource source, int gpu,
                                             const CallOptions& options) {
  auto state = std::make_unique<State>(std::move(source), gpu);
  const Budget budget = state->BudgetOf(options);
  ATTND_TRY(Retry(budget, [&] {
    ATTND_ASSIGN(state->best_, state->source_.connect(budget.Once()));
    return absl::OkStatus();
  }));
  if (state->best_ != nullptr) state->transport_ = state->best_->transport();
  return Channel(std::move(state));
}

Budget Channel::State::BudgetOf(const CallOptions& options) const {
  TensorView input;
  input.gpu = gpu_;
  return BudgetFor(source_.settings, input, options, true);
}

absl::Status Channel::State::CheckIdle() const {
  ATTND_TRY(origin_.Check());
  return carrier_ == nullptr ? absl::OkStatus()
                             : OutOfOrder("the channel's last step or recording has not ended");
}

absl::Status Channel::State::CheckBegun() const {
  ATTND_TRY(origin_.Check());
  if (carrier_ != nullptr) return absl::OkStatus();
  return failure_.ok() ? OutOfOrder("no step has begun") : failure_;
}

absl::Status Channel::State::CheckBatch(const Batch& batch) const {
  if (batch == nullptr || (source_.pool != 0 && batch->pool() != source_.pool)) {
    return Refuse("the batch is of another pool");
  }
  if (batch->phase() == v1::STEP_PHASE_WHOLE) return absl::OkStatus();
  return Refuse("batch.phase must be STEP_PHASE_WHOLE on a channel");
}

absl::Status Channel::State::CheckLayer(const v1::StepRequest& settings,
                                        const Tensors& tensors) const {
  if (settings.has_order()) return Refuse("order is set, but a channel numbers its own steps");
  const v1::LayerGroup& group = GroupOf(source_.spec, settings.layer());
  ATTND_TRY(client::CheckLayer(group, settings.layer()));
  ATTND_TRY(CheckViews(tensors));
  for (const auto member : kMembers) {
    const TensorView& view = tensors.*member;
    if (view && gpu_ != TensorView::kHost && view.gpu != gpu_) {
      return Refuse("a tensor is not on GPU ", gpu_, ", which the channel was opened for");
    }
  }
  const bool any_width = settings.has_fused() && !tensors.out.shape.empty();
  return CheckStepViews(settings, tensors,
                        any_width ? tensors.out.shape.back() : group.value_dim());
}

absl::Status Channel::State::WithConnection(const Budget& budget,
                                            absl::FunctionRef<absl::Status()> begin) {
  bool is_new = false;
  return Retry(budget, [&]() -> absl::Status {
    if (best_ != nullptr && best_->broken()) {
      ATTND_ASSIGN(best_, source_.connect(budget.Once()));
      is_new = true;
    }
    absl::Status status = begin();
    const bool stale = !is_new && best_ != nullptr && best_->broken() && budget.Check().ok() &&
                       !absl::IsCancelled(status);
    return stale ? Tagged(ErrorTag::kBusy, absl::UnavailableError(status.message())) : status;
  });
}

absl::StatusOr<PeerCarrier*> Channel::State::Recorder() const {
  if (gpu_ == TensorView::kHost) return OutOfOrder("only a channel for a GPU records a graph");
  return static_cast<PeerCarrier*>(best_.get());
}

absl::Status Channel::State::Conclude(absl::Status status, const Budget& budget) {
  if (status.ok() || carrier_ == nullptr) return status;
  Carrier& carrier = *std::exchange(carrier_, nullptr);
  if (std::exchange(records_, false)) {
    static_cast<PeerCarrier&>(carrier).EndRecording();
    return failure_ = status;
  }
  const absl::Status ended =
      carrier.End(false, BudgetOf(IsInDoubt(status) ? kCleanupOptions : kUndoOptions)).status();
  if (Has(ErrorTag::kReleased, status) && !ended.ok()) status = ended;
  return failure_ = WithUndo(carrier.broken() ? source_.diagnose(status, budget) : status, ended);
}

absl::Status Channel::State::HandOver(Handover how, const v1::StepRequest& settings,
                                      const Tensors& tensors, const Batch& batch,
                                      const CallOptions& options) {
  ATTND_TRY(CheckBegun());
  const Budget budget = BudgetOf(options);
  const auto hand_over = [&] {
    if (replays_) return OutOfOrder("the step's layers are those of its recording");
    if (posted_) return OutOfOrder("the last layer has not been waited for");
    ATTND_TRY(CheckLayer(settings, tensors));
    const bool new_batch = batch != nullptr && batch != batch_;
    if (new_batch && records_) return Refuse("a recorded layer cannot have a batch of its own");
    if (new_batch) {
      ATTND_TRY(CheckBatch(batch));
      // On StepStream, the server does not know the step's batch.
      if (source_.spec.owner() == v1::PAGE_OWNER_SERVER && !AppendTheSame(*batch, *batch_)) {
        return Refuse("a layer's own batch must have the step's sequences and new tokens");
      }
      batch_ = batch;
    }
    return (carrier_->*how)({batch_, new_batch, settings, tensors}, budget);
  };
  return Conclude(hand_over(), budget);
}

Channel::Channel(std::unique_ptr<State> state) : state_(std::move(state)) {}
Channel::Channel(Channel&&) noexcept = default;

Channel& Channel::operator=(Channel&& other) noexcept {
  const Channel replaced(std::exchange(state_, std::move(other.state_)));
  return *this;
}

Channel::~Channel() {
  if (state_ == nullptr) return;
  state_->origin_.inherited() ? client::Abandon(std::move(state_)) : Abandon().IgnoreError();
}

Transport Channel::transport() const { return state_->transport_; }

absl::Status Channel::Begin(const Batch& batch, int64_t layer_bytes, const CallOptions& options) {
  State& self = *state_;
  ATTND_TRY(self.CheckIdle());
  ATTND_TRY(self.CheckBatch(batch));
  const Budget budget = self.BudgetOf(options);
  bool begun = false;
  const auto begin = [&] {
    if (self.best_ == nullptr) return absl::OkStatus();
    ATTND_ASSIGN(begun, self.best_->Begin(batch, std::max<int64_t>(layer_bytes, 0), budget));
    return absl::OkStatus();
  };
  self.failure_ = self.WithConnection(budget, begin);
  if (self.failure_.ok() && !begun && self.source_.pool != 0) {
    self.failure_ = self.stream_.Check(*batch, budget);
  }
  ATTND_TRY(self.failure_);
  if (!begun) ATTND_TRY(self.stream_.Begin(batch, layer_bytes, budget).status());
  self.carrier_ = begun ? self.best_.get() : &self.stream_;
  self.transport_ = self.carrier_->transport();
  self.batch_ = batch;
  self.replays_ = self.posted_ = false;
  return absl::OkStatus();
}

absl::Status Channel::Post(const v1::StepRequest& settings, const Tensors& tensors,
                           const Batch& batch, const CallOptions& options) {
  ATTND_TRY(state_->HandOver(&Carrier::Post, settings, tensors, batch, options));
  state_->posted_ = true;
  return absl::OkStatus();
}

absl::Status Channel::Run(const v1::StepRequest& settings, const Tensors& tensors,
                          const Batch& batch, const CallOptions& options) {
  return state_->HandOver(&Carrier::Run, settings, tensors, batch, options);
}

absl::Status Channel::Wait(const CallOptions& options) {
  State& self = *state_;
  ATTND_TRY(self.CheckBegun());
  const Budget budget = self.BudgetOf(options);
  return self.Conclude(std::exchange(self.posted_, false) ? self.carrier_->Wait(budget)
                                                          : OutOfOrder("no layer has been posted"),
                       budget);
}

absl::StatusOr<v1::Execution> Channel::End(const CallOptions& options) {
  State& self = *state_;
  ATTND_TRY(self.CheckBegun());
  const Budget budget = self.BudgetOf(options);
  if (self.posted_ || self.records_) {
    return self.Conclude(OutOfOrder(self.records_ ? "a recording is not a step"
                                                  : "the last layer has not been waited for"),
                         budget);
  }
  Carrier& carrier = *std::exchange(self.carrier_, nullptr);
  absl::StatusOr<v1::Execution> ended = carrier.End(true, budget);
  if (ended.ok() || !carrier.broken()) {
    self.failure_ = ended.status();
    return ended;
  }
  return self.failure_ = WithNote(self.source_.diagnose(ended.status(), budget),
                                  "the step may stand: truncate its sequences to their positions");
}

absl::StatusOr<std::shared_ptr<void>> Channel::Place(Tensors& tensors, const CallOptions& options) {
  ATTND_TRY(state_->CheckIdle());
  ATTND_TRY(CheckViews(tensors));
  auto* const carrier = dynamic_cast<PeerCarrier*>(state_->best_.get());
  if (carrier == nullptr)
    return absl::FailedPreconditionError("the channel has no memory of its own");
  return carrier->Place(tensors, state_->BudgetOf(options));
}

absl::Status Channel::Abandon() {
  if (state_->origin_.inherited()) return absl::OkStatus();
  const absl::Status ended =
      state_->Conclude(absl::AbortedError("the step was abandoned"), Budget(kCleanupOptions));
  return Has(ErrorTag::kTorn, ended) ? ended : absl::OkStatus();
}

absl::Status Channel::BeginRecording(int64_t layer_bytes, const CallOptions& options) {
  State& self = *state_;
  ATTND_TRY(self.CheckIdle());
  const Budget budget = self.BudgetOf(options);
  ATTND_TRY(self.WithConnection(budget, [&] {
    ATTND_ASSIGN(PeerCarrier* const recorder, self.Recorder());
    return recorder->BeginRecording(std::max<int64_t>(layer_bytes, 0), budget);
  }));
  self.carrier_ = self.best_.get();
  self.records_ = true;
  self.replays_ = self.posted_ = false;
  self.batch_ = nullptr;
  self.failure_ = absl::OkStatus();
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Recording>> Channel::EndRecording() {
  State& self = *state_;
  if (!self.records_)
    return self.failure_.ok() ? OutOfOrder("no recording has begun") : self.failure_;
  if (self.posted_) {
    return self.Conclude(OutOfOrder("the last layer has not been waited for"), self.BudgetOf({}));
  }
  self.records_ = false;
  return static_cast<PeerCarrier*>(std::exchange(self.carrier_, nullptr))->EndRecording();
}

absl::Status Channel::BeginReplay(const Batch& batch,
                                  const std::shared_ptr<const Recording>& recording,
                                  const CallOptions& options) {
  State& self = *state_;
  ATTND_TRY(self.CheckIdle());
  ATTND_TRY(self.CheckBatch(batch));
  if (recording == nullptr) return Refuse("the recording is missing");
  const Budget budget = self.BudgetOf(options);
  self.failure_ = self.WithConnection(budget, [&] {
    ATTND_ASSIGN(PeerCarrier* const recorder, self.Recorder());
    return recorder->BeginReplay(batch, recording, budget);
  });
  ATTND_TRY(self.failure_);
  self.carrier_ = self.best_.get();
  self.transport_ = self.carrier_->transport();
  self.replays_ = true;
  self.posted_ = false;
  return absl::OkStatus();
}

}  // namespace attnd::client
