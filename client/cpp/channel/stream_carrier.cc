#include "client/cpp/channel/stream_carrier.h"

#include <algorithm>
#include <tuple>

#include "client/cpp/split/split_step.h"

namespace attnd::client {
namespace {

bool HaveSameQueries(const v1::StepBatch& one, const v1::StepBatch& other) {
  const auto queries = [](const v1::StepSequence& each) {
    const int64_t keys =
        each.sequence() == 0 ? each.keys() : Moved(each.position(), AppendedBy(each));
    return std::tuple(each.queries(), each.has_query_position() ? each.query_position()
                                                                : Moved(keys, -each.queries()));
  };
  return std::ranges::equal(one.sequences(), other.sequences(), {}, queries, queries);
}

}  // namespace

absl::Status StreamCarrier::Check(const v1::StepBatch& batch, const Budget& budget) const {
  if (spec_.owner() != v1::PAGE_OWNER_SERVER) return absl::OkStatus();
  const auto send = [&](const auto&... part) -> absl::StatusOr<v1::StepResponse> {
    ATTND_TRY(cache_.Step(part..., budget.Left()).status());
    return v1::StepResponse();
  };
  for (const v1::LayerGroup& group : spec_.groups()) {
    const v1::DataType stored = TypeOf(spec_, group);
    const v1::DataType dtype = IsQuantized(stored) ? v1::DATA_TYPE_F32 : stored;
    const auto no_rows = [&](int64_t width) {
      return TensorView::Dense(dtype, {0, group.kv_heads(), width}, nullptr);
    };
    const Tensors tensors = {no_rows(group.key_dim()), no_rows(group.key_dim()),
                             group.v_in_k() ? TensorView() : no_rows(group.value_dim()),
                             no_rows(group.value_dim())};
    v1::StepRequest settings;
    settings.set_layer(group.layers(0));
    GrownSequences unused;
    ATTND_TRY(
        Announce({settings, batch, tensors}, v1::STEP_PHASE_CHECK, kAlwaysFits, send, unused));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> StreamCarrier::Begin(const Batch& batch, int64_t /*layer_bytes*/,
                                          const Budget& /*budget*/) {
  batch_ = batch;
  wrote_ = in_doubt_ = false;
  total_.Clear();
  selected_for_ = nullptr;
  selection_.Clear();
  return true;
}

absl::Status StreamCarrier::Count(const absl::StatusOr<v1::Execution>& ran) {
  if (ran.ok()) AddTimes(*ran, total_);
  in_doubt_ |= writes_ && IsInDoubt(ran.status());
  wrote_ |= writes_ && ran.ok();
  return ran.status();
}

absl::Status StreamCarrier::BindSelection(const Batch& batch, v1::StepRequest& settings,
                                          Tensors& tensors) {
  if (settings.select().keep()) {
    settings.mutable_select()->clear_keep();
    const TensorView form = OutputOf(settings, tensors.q, 0);
    tensors.out = Allocate(form.dtype, form.shape, selection_);
    selection_block_ = settings.select().block();
    selected_for_ = batch;
  } else if (settings.use_selection()) {
    if (selected_for_ == nullptr) {
      return absl::FailedPreconditionError(
          "use_selection is set, but the step has kept no selection");
    }
    if (batch != selected_for_ && !HaveSameQueries(*batch, *selected_for_)) {
      return absl::FailedPreconditionError(
          "use_selection is set, but the last Select was kept for other queries or positions: "
          "select again");
    }
    settings.clear_use_selection();
    if (selection_block_ != 0) settings.mutable_options()->set_index_block(selection_block_);
    tensors.indices = TensorView::Of(selection_);
  }
  return absl::OkStatus();
}

absl::Status StreamCarrier::Run(const PostedLayer& layer, const Budget& budget) {
  writes_ = layer.tensors.k || layer.settings.has_fused();
  v1::StepRequest settings = layer.settings;
  Tensors tensors = layer.tensors;
  ATTND_TRY(BindSelection(layer.batch, settings, tensors));
  return Count(cache_.Step(layer.batch, settings, tensors, budget));
}

absl::Status StreamCarrier::Post(const PostedLayer& layer, const Budget& budget) {
  writes_ = layer.tensors.k || layer.settings.has_fused();
  v1::StepRequest settings = layer.settings;
  Tensors tensors = layer.tensors;
  ATTND_TRY(BindSelection(layer.batch, settings, tensors));
  const auto ended = std::make_shared<std::promise<absl::StatusOr<v1::Execution>>>();
  stop_ = {};
  posted_ = ended->get_future();
  cache_.StepAsync(
      layer.batch, std::move(settings), std::move(tensors),
      {budget.timeout, budget.retry_for, stop_.get_token(), budget.reconnect_for},
      [ended](absl::StatusOr<v1::Execution> ran) { ended->set_value(std::move(ran)); });
  return absl::OkStatus();
}

absl::Status StreamCarrier::Wait(const Budget& budget) {
  absl::Status waited;
  while (posted_.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
    if (waited.ok()) waited = budget.Await(-1, 0, Now()).status();
    if (!waited.ok()) stop_.request_stop();
  }
  waited.Update(Count(posted_.get()));
  return waited;
}

absl::StatusOr<v1::Execution> StreamCarrier::End(bool commit, const Budget& budget) {
  if (commit) return std::move(total_);
  if (posted_.valid()) Wait(budget).IgnoreError();
  if (spec_.owner() != v1::PAGE_OWNER_SERVER || !(wrote_ || in_doubt_)) return v1::Execution();
  std::vector<uint64_t> sequences;
  std::vector<int64_t> lengths;
  for (const v1::StepSequence& each : batch_->sequences()) {
    if (AppendedBy(each) == 0) continue;
    sequences.push_back(each.sequence());
    lengths.push_back(each.position());
  }
  const absl::Status undone =
      sequences.empty() ? absl::OkStatus() : cache_.Truncate(sequences, lengths, budget.Left());
  if (undone.ok() || IsCacheLost(undone)) return v1::Execution();
  return WithUndo(undone, Tagged(ErrorTag::kTorn, undone));
}

}  // namespace attnd::client
