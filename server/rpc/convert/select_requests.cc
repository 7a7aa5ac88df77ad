#include "server/rpc/convert/select_requests.h"

#include <utility>

#include "kernels/base/status_macros.h"

namespace attnd::rpc {
namespace {

absl::Status ReadWeights(const v1::Select& wire, Operands& operands, const StepInputs& step,
                         SelectTensors& tensors) {
  if (!wire.has_weights()) return Invalid("select has neither weights nor block, but needs one");
  if (wire.local_blocks() != 0) return Invalid("select.local_blocks is set, but select.block is 0");
  ATTND_TRY(CheckType("select.weights", wire.weights(), v1::DATA_TYPE_F32, "a weight's"));
  ATTND_TRY(CheckShape("select.weights", wire.weights(), sizeof(float),
                       {Exactly("the batch's queries", step.batch.queries()),
                        Exactly("q's heads", step.options.q_heads)}));
  ATTND_ASSIGN(const void* const weights, operands.Input("select.weights", wire.weights()));
  tensors.weights = static_cast<const float*>(weights);
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckSelectAlone(const v1::StepRequest& request) {
  const v1::AttentionOptions& options = request.options();
  for (const auto& [field, set] :
       {std::pair{"fused", request.has_fused()},
        {"indices", request.has_indices()},
        {"use_selection", request.use_selection()},
        {"bias", request.has_bias()},
        {"want_lse", request.want_lse()},
        {"regions.lse", request.regions().has_lse()},
        {"options.softcap", options.has_softcap()},
        {"options.alibi_slopes", !options.alibi_slopes().empty()},
        {"options.sinks", !options.sinks().empty()},
        {"options.precision", options.precision() != v1::PRECISION_EXACT},
        {"options.batch_invariant", options.batch_invariant()},
        {"options.index_block", options.has_index_block()}}) {
    if (set) return Invalid("select is set, so ", field, " must not be");
  }
  if (request.select().keep() && request.regions().has_out()) {
    return Invalid("select.keep is set, so regions.out must not be");
  }
  return request.has_q() ? absl::OkStatus() : Invalid("select is set, but q is missing");
}

absl::Status ReadSelect(const v1::Select& wire, Operands& operands, StepInputs& step) {
  const Problem& problem = step.options;
  if (!problem.v_in_k || problem.kv_heads != 1) {
    return Invalid("select is set, so group ", step.layer.spec.layer->group,
                   " must have v_in_k and one KV head");
  }
  if (wire.keep() && step.kept == nullptr) {
    return Invalid("select.keep is set, but only a stream or a channel keeps a selection");
  }
  ATTND_TRY(InRange("select.count", wire.count(), 1, kMaxTokens));
  ATTND_TRY(InRange("select.block", wire.block(), 0, kMaxTokens));
  ATTND_TRY(InRange("select.local_blocks", wire.local_blocks(), 0, kMaxTokens));
  engine::LayerSelect& select = step.layer.select.emplace();
  select.selector = {static_cast<int32_t>(wire.count()), static_cast<int32_t>(wire.block()),
                     static_cast<int32_t>(wire.local_blocks())};
  const KeyLists lists = select.selector.ListsFor(problem);
  ATTND_TRY(CheckElements("select's result", {step.batch.queries(), lists.heads, lists.entries}));
  if (wire.keep() && !step.batch.announces()) step.layer.kept = step.kept;
  if (wire.block() == 0) return ReadWeights(wire, operands, step, select.tensors);
  return wire.has_weights() ? Invalid("select has both weights and block, but may have one")
                            : absl::OkStatus();
}

absl::Status ReadUseOfSelection(StepInputs& step) {
  // The Select of a step that is still to come has not run yet.
  if (step.batch.announces()) return absl::OkStatus();
  if (step.kept == nullptr) {
    return Unmet("use_selection is set, but only a stream or a channel keeps a selection");
  }
  ATTND_ASSIGN(const KeyLists lists, step.kept->Lists());
  if (lists.heads != 1 && lists.heads != step.options.kv_heads) {
    return Unmet("use_selection is set, but the selection has ", lists.heads,
                 " lists for each query, and the layer has ", step.options.kv_heads, " KV heads");
  }
  step.options.lists = lists;
  step.layer.kept = step.kept;
  return absl::OkStatus();
}

}  // namespace attnd::rpc
