#include "server/engine/step/step_run.h"

#include "kernels/base/status_macros.h"
#include "server/base/no_throw.h"
#include "server/scheduler/attention/shared_keys.h"

namespace attnd::engine {

absl::Status StepRun::Start(const Placement& placement) {
  const store::Selection& selection = call_.batch->selection;
  store::Describe(*call_.batch, call_.spec, call_.problem);
  ATTND_ASSIGN(choice_, engine_.router().Choose(call_.problem, placement));
  ATTND_ASSIGN(const int64_t items, CheckPlanSizes(call_.problem, choice_.route));
  ATTND_TRY(AdmitPlans(items, call_.requester));
  std::optional<uint64_t> writer;
  if (call_.spec.appends && !selection.pool->spec.server_pages) writer = call_.spec.order.writer;
  const auto wake = [this] { engine_.resumer().Post([this] { AwaitInputs(Thread::kOther); }); };
  held_ = std::make_unique<store::SequenceLock>(selection);
  ATTND_ASSIGN(const bool now, held_->Enter(writer, wake));
  if (now) AwaitInputs(Thread::kAny);
  return absl::OkStatus();
}

void StepRun::AwaitInputs(Thread thread) {
  if (call_.signal == nullptr) return Reserve(thread);
  engine_.signals().After(*call_.signal, call_.stop, thread,
                          [this](const absl::Status& status, Thread next) {
                            status.ok() ? Reserve(next) : End(status);
                          });
}

void StepRun::Reserve(Thread thread) {
  if (call_.stop.stop_requested()) return End(absl::CancelledError("stopped before its turn"));
  step_ = std::make_unique<store::Step>(*held_, *call_.batch, call_.spec);
  const absl::Status reserved = NoThrow([&] {
    ATTND_TRY(step_->Reserve(call_.problem, call_.tensors));
    FindSharedKeys();
    if (call_.layer && call_.tensors.slots.empty()) {
      nowhere_.resize(call_.problem.query_rows());
      call_.tensors.slots = nowhere_;
    }
    return absl::OkStatus();
  });
  if (!reserved.ok()) return End(reserved);
  if (!step_->needs_copies()) return Submit(thread);
  choice_.worker->mover().Post([this] { CopySharedPages(); }, call_.stop);
}

// The layers of a group have the same table, and as a rule the same options.
void StepRun::FindSharedKeys() {
  Problem& problem = call_.problem;
  const PageTable& table = call_.tensors.pages;
  if (!call_.spec.attends || table == nullptr || !scheduler::MayShareKeys(problem)) return;
  store::KnownSharing& known = call_.batch->sharing[call_.spec.layer->group];
  if (known.table != table || known.rules != problem.rules) {
    known = {table, problem.rules, scheduler::FindSharedKeys(problem, *table)};
  }
  problem.shared = known.shared;
}

void StepRun::CopySharedPages() {
  if (call_.stop.stop_requested()) return End(absl::CancelledError("stopped in the queue"));
  const absl::Status copied = NoThrow([this] { return step_->CopySharedPages(); });
  copied.ok() ? Submit(Thread::kAny) : End(copied);
}

void StepRun::Submit(Thread thread) {
  AttentionWork attention{&call_.problem, std::move(call_.tensors), choice_.route};
  Work work = call_.layer ? Work(FusedWork{std::move(attention), *call_.layer})
                          : Work(std::move(attention));
  choice_.worker->Submit(
      {std::move(work), call_.stop, [this](const absl::StatusOr<Report>& result) { End(result); },
       call_.requester.identity},
      thread);
}

void StepRun::End(const absl::StatusOr<Report>& result) {
  if (result.ok()) step_->Commit();
  step_.reset();
  held_.reset();
  const Done done = std::move(call_.done);
  done(result);
}

}  // namespace attnd::engine
