#include "server/engine/step/layer_run.h"

#include "kernels/base/status_macros.h"
#include "server/base/no_throw.h"

namespace attnd::engine {

absl::Status LayerRun::Start() {
  ATTND_TRY(work_->Admit(call_.requester));
  const auto wake = [this] { engine_.resumer().Post([this] { AwaitInputs(Thread::kOther); }); };
  held_ = std::make_unique<store::SequenceLock>(selection_);
  ATTND_ASSIGN(const bool now, held_->Enter(work_->writer(), wake));
  if (now) AwaitInputs(Thread::kAny);
  return absl::OkStatus();
}

void LayerRun::AwaitInputs(Thread thread) {
  if (call_.signal == nullptr) return Reserve(thread);
  engine_.signals().After(*call_.signal, call_.stop, thread,
                          [this](const absl::Status& status, Thread next) {
                            status.ok() ? Reserve(next) : End(status);
                          });
}

void LayerRun::Reserve(Thread thread) {
  if (call_.stop.stop_requested()) return End(absl::CancelledError("stopped before its turn"));
  if (work_->needs_room()) return engine_.store().housekeeper().Post([this] { MakeRoom(); });
  const absl::Status reserved = NoThrow([this] { return work_->Reserve(*held_); });
  if (!reserved.ok()) return End(reserved);
  if (!work_->reserved().needs_copies()) return Submit(thread);
  work_->worker().mover().Post([this] { CopySharedPages(); }, call_.stop);
}

void LayerRun::MakeRoom() {
  const absl::Status made = NoThrow([this] { return work_->MakeRoom(); });
  made.ok() ? Reserve(Thread::kOther) : End(made);
}

void LayerRun::CopySharedPages() {
  if (call_.stop.stop_requested()) return End(absl::CancelledError("stopped in the queue"));
  const absl::Status copied = NoThrow([this] { return work_->reserved().CopySharedPages(); });
  copied.ok() ? Submit(Thread::kAny) : End(copied);
}

void LayerRun::Submit(Thread thread) {
  work_->worker().Submit(
      {work_->TakeWork(), call_.stop, [this](const absl::StatusOr<Report>& result) { End(result); },
       call_.requester.identity},
      thread);
}

void LayerRun::End(const absl::StatusOr<Report>& result) {
  if (result.ok()) work_->reserved().Commit();
  work_.reset();
  held_.reset();
  const Done done = std::move(call_.done);
  done(result);
}

}  // namespace attnd::engine
