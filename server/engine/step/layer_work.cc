#include "server/engine/step/layer_work.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "server/engine/devices/footprint.h"

namespace attnd::engine {

absl::Status LayerWork::Admit(const Requester& requester) const {
  ATTND_TRY(AdmitPlans(binding_.plan_items(), requester));
  ATTND_TRY(AdmitLists(worker().device(), binding_.problem(), requester));
  if (const auto& select = inputs_.select) {
    ATTND_TRY(AdmitSelect(worker().device(), binding_.problem(), select->selector, requester));
  }
  int64_t bytes = std::ssize(batch_.sequences) * int64_t{sizeof(Sequence)} +
                  (inputs_.spec.appends ? batch_.appended * int64_t{sizeof(Slot)} : 0);
  if (inputs_.fused && !worker().is_gpu()) {
    const LayerProjections& layer = *inputs_.fused;
    // q, k and v before and after their heads are treated, and the result of attention.
    bytes += layer.latent ? layer.latent->sizes.StageBytes(binding_.problem())
                          : 2 * OutputBytes(layer.first()) + InputBytes(layer.last());
    int64_t scratch = 0;  // The projections run one after the other.
    for (const ResidentProjection& each : layer.resident) {
      scratch = std::max(scratch, ScratchBytes(worker(), each.planned->projection));
    }
    bytes += scratch;
  }
  return requester.reservation->Add(bytes);
}

std::optional<uint64_t> LayerWork::writer() const {
  if (!inputs_.spec.appends || batch_.selection.pool->spec.server_pages) return std::nullopt;
  return inputs_.spec.order.writer;
}

bool LayerWork::needs_room() const {
  return inputs_.select && inputs_.kept != nullptr &&
         !inputs_.kept->HasRoom(*batch_.selection.pool,
                                SelectedBytes(binding_.problem(), inputs_.select->selector));
}

absl::Status LayerWork::MakeRoom() {
  if (!inputs_.select || !needs_room()) return absl::OkStatus();
  return inputs_.kept->MakeRoom(engine_.store().pools(), *batch_.selection.pool,
                                SelectedBytes(binding_.problem(), inputs_.select->selector));
}

absl::Status LayerWork::Reserve(const store::SequenceLock& held) {
  Tensors& tensors = inputs_.tensors;
  if (inputs_.kept != nullptr && !inputs_.select) {
    ATTND_ASSIGN(selection_, inputs_.kept->Use(batch_));
    tensors.indices = static_cast<const int32_t*>(selection_->buffer->data());
    tensors.indices_memory = Memory::kDevice;
  }
  reserved_ = std::make_unique<store::Step>(held, batch_, inputs_.spec);
  ATTND_TRY(reserved_->Reserve(binding_.problem().rules, tensors));
  binding_.UseTable(batch_, tensors.pages);
  plans_ = binding_.PlansForLayer();
  if (auto& select = inputs_.select; select && inputs_.kept != nullptr) {
    selection_ = inputs_.kept->Keep(batch_, inputs_.spec.layer->group,
                                    select->selector.ListsFor(binding_.problem()));
    select->tensors.indices = static_cast<int32_t*>(selection_->buffer->data());
    select->tensors.indices_memory = Memory::kDevice;
  }
  if (inputs_.fused && tensors.slots.empty()) {
    nowhere_.resize(binding_.problem().query_rows());
    tensors.slots = nowhere_;
  }
  return absl::OkStatus();
}

Work LayerWork::TakeWork() {
  // With no queries it only stores, as attention with no passes does.
  if (const auto& select = inputs_.select; select && batch_.queries() > 0) {
    return SelectOp{&binding_.problem(), std::move(inputs_.tensors), select->selector,
                    select->tensors};
  }
  Work work = inputs_.fused ? Work(FusedWork{{}, *inputs_.fused}) : Work(AttentionWork{});
  AttentionWork& attention =
      inputs_.fused ? std::get<FusedWork>(work).attention : std::get<AttentionWork>(work);
  attention.problem = &binding_.problem();
  attention.tensors = std::move(inputs_.tensors);
  attention.route = binding_.choice().route;
  attention.plans.swap(plans_);
  return work;
}

}  // namespace attnd::engine
