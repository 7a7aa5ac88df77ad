#include "server/engine/step/layer_run.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "server/base/no_throw.h"
#include "server/engine/devices/footprint.h"

namespace attnd::engine {

// Tensors in regions take no room in the queue, but what the server makes for the layer does.
absl::Status LayerRun::Admit() const {
  ATTND_TRY(AdmitPlans(binding_.plan_items(), call_.requester));
  int64_t bytes = std::ssize(batch_.sequences) * int64_t{sizeof(Sequence)} +
                  (call_.spec.appends ? batch_.appended * int64_t{sizeof(Slot)} : 0);
  if (call_.fused) {
    const Worker& worker = *binding_.choice().worker;
    const Projection& qkv = call_.fused->qkv.planned->projection;
    const Projection& out = call_.fused->out.planned->projection;
    // On the host, that includes q, k and v before and after their heads are treated, and the
    // result of attention. The projections run one after the other.
    if (!worker.is_gpu()) bytes += 2 * OutputBytes(qkv) + InputBytes(out);
    bytes += std::max(ScratchBytes(worker, qkv), ScratchBytes(worker, out));
  }
  return call_.requester.reservation->Add(bytes);
}

absl::Status LayerRun::Start() {
  ATTND_TRY(Admit());
  const store::Selection& selection = batch_.selection;
  std::optional<uint64_t> writer;
  if (call_.spec.appends && !selection.pool->spec.server_pages) writer = call_.spec.order.writer;
  const auto wake = [this] { engine_.resumer().Post([this] { AwaitInputs(Thread::kOther); }); };
  held_ = std::make_unique<store::SequenceLock>(selection);
  ATTND_ASSIGN(const bool now, held_->Enter(writer, wake));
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
  step_ = std::make_unique<store::Step>(*held_, batch_, call_.spec);
  const absl::Status reserved = NoThrow([&] {
    ATTND_TRY(step_->Reserve(binding_.problem().rules, call_.tensors));
    binding_.UseTable(batch_, call_.tensors.pages);
    plans_ = binding_.PlansForLayer();
    if (call_.fused && call_.tensors.slots.empty()) {
      nowhere_.resize(binding_.problem().query_rows());
      call_.tensors.slots = nowhere_;
    }
    return absl::OkStatus();
  });
  if (!reserved.ok()) return End(reserved);
  if (!step_->needs_copies()) return Submit(thread);
  binding_.choice().worker->mover().Post([this] { CopySharedPages(); }, call_.stop);
}

void LayerRun::CopySharedPages() {
  if (call_.stop.stop_requested()) return End(absl::CancelledError("stopped in the queue"));
  const absl::Status copied = NoThrow([this] { return step_->CopySharedPages(); });
  copied.ok() ? Submit(Thread::kAny) : End(copied);
}

void LayerRun::Submit(Thread thread) {
  AttentionWork attention{&binding_.problem(), std::move(call_.tensors), binding_.choice().route,
                          std::move(plans_)};
  Work work = call_.fused ? Work(FusedWork{std::move(attention), *call_.fused})
                          : Work(std::move(attention));
  binding_.choice().worker->Submit(
      {std::move(work), call_.stop, [this](const absl::StatusOr<Report>& result) { End(result); },
       call_.requester.identity},
      thread);
}

void LayerRun::End(const absl::StatusOr<Report>& result) {
  if (result.ok()) step_->Commit();
  step_.reset();
  held_.reset();
  const Done done = std::move(call_.done);
  done(result);
}

}  // namespace attnd::engine
