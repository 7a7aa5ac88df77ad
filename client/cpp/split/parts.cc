#include "client/cpp/split/parts.h"

#include <algorithm>
#include <cstring>
#include <tuple>
#include <utility>
#include <vector>

#include "attnd/tensor.h"

namespace attnd::client {

int64_t RoomIn(PartLimits limits, const v1::AttentionOptions& options) {
  return limits.bytes - kMessageBytes - static_cast<int64_t>(options.ByteSizeLong());
}

absl::StatusOr<TensorView> ViewOf(const char* name, const v1::Tensor& tensor, int rank) {
  if (IsWellFormed(tensor, rank)) return TensorView::Of(tensor);
  return Refuse(name, " must have ", rank, " dimensions, with data of that size");
}

absl::StatusOr<TensorView> ViewOf(const char* name, const v1::Tensor* tensor) {
  return tensor == nullptr ? TensorView() : ViewOf(name, *tensor, tensor->shape_size());
}

absl::Status CheckTokens(const char* name, const TensorView& tensor) {
  const auto sane = [&](int axis) {
    return tensor.shape[axis] > 0 && tensor.shape[axis] < 1 << 20;
  };
  if (!tensor || (tensor.shape.size() == 3 && sane(1) && sane(2))) return absl::OkStatus();
  return Refuse(name, " must be [tokens, heads, head size], with both sizes from 1 to 1048575");
}

absl::Status CheckOutputs(const Tensors& tensors, int64_t value_dim) {
  const TensorView::Sizes& shape = tensors.q.shape;
  ATTND_TRY(CheckShape("out", tensors.out, tensors.q.dtype, {shape[0], shape[1], value_dim}));
  if (!tensors.lse) return absl::OkStatus();
  return CheckShape("lse", tensors.lse, v1::DATA_TYPE_F32, {shape[0], shape[1]});
}

TensorView OutputOf(const v1::StepRequest& settings, const TensorView& q, int64_t width) {
  const v1::Select& select = settings.select();
  if (!q || select.keep()) return {};
  if (settings.has_fused()) return {q.dtype, {q.rows(), width}};
  if (!settings.has_select()) return {q.dtype, {q.rows(), q.shape[1], width}};
  if (select.block() == 0) return {v1::DATA_TYPE_I32, {q.rows(), select.count()}};
  return {v1::DATA_TYPE_I32, {q.rows(), q.shape[1], select.count()}};
}

absl::Status CheckSelect(const v1::StepRequest& settings, const Tensors& tensors) {
  if (!settings.has_select()) {
    return tensors.weights ? Refuse("weights is given, but select is not") : absl::OkStatus();
  }
  const TensorView& q = tensors.q;
  if (!q || settings.has_fused()) return Refuse("select is set, so the step needs q, and no fused");
  ATTND_TRY(CheckTokens("q", q));
  const v1::Select& select = settings.select();
  const int64_t most =
      INT32_MAX / std::max<int64_t>(1, q.rows()) / (select.block() ? q.shape[1] : 1);
  if (select.count() < 1 || select.count() > most) {
    return Refuse("select.count is ", select.count(), ", but must be 1 to ", most);
  }
  if (!tensors.weights) return absl::OkStatus();
  return CheckShape("select.weights", tensors.weights, v1::DATA_TYPE_F32, {q.rows(), q.shape[1]});
}

absl::Status CheckStepViews(const v1::StepRequest& settings, const Tensors& tensors,
                            int64_t width) {
  const auto& [q, k, v, out, lse, indices, bias, weights] = tensors;
  if (settings.has_indices() || settings.has_bias() || settings.select().has_weights()) {
    return Refuse("indices, bias and select.weights must be among the views, not in the settings");
  }
  if (settings.use_selection() &&
      (indices || settings.options().has_index_block() || settings.has_select())) {
    return Refuse("use_selection is set, so indices, index_block and select must not be");
  }
  ATTND_TRY(CheckSelect(settings, tensors));
  const bool plain = q && !settings.has_fused() && !settings.has_select();
  if (plain) {
    ATTND_TRY(CheckTokens("q", q));
    return CheckOutputs(tensors, width);
  }
  if (lse) return Refuse("only a plain step with q has an lse");
  if (!q && (out || indices || bias || settings.use_selection())) {
    return Refuse(out ? "out" : bias ? "bias" : "indices", " is given, but q is not");
  }
  const TensorView wanted = OutputOf(settings, q, width);
  if (wanted) return CheckShape("out", out, wanted.dtype, wanted.shape);
  return out ? Refuse("out is given, but select.keep returns nothing") : absl::OkStatus();
}

absl::Status CheckRowsTaken(const char* name, int64_t taken, int64_t rows) {
  if (taken == rows) return absl::OkStatus();
  return Refuse("the sequences take ", taken, " rows of ", name, ", but it has ", rows);
}

absl::Status CheckPerHead(const v1::AttentionOptions& options, int64_t heads) {
  for (const auto& [name, size] :
       {std::pair{"sinks", options.sinks_size()}, {"alibi_slopes", options.alibi_slopes_size()}}) {
    if (size != 0 && size != heads) {
      return Refuse("options.", name, " has ", size, " entries, but q has ", heads, " heads");
    }
  }
  return absl::OkStatus();
}

void KeepHeads(Range heads, v1::AttentionOptions& options) {
  for (auto* values : {options.mutable_sinks(), options.mutable_alibi_slopes()}) {
    if (values->empty()) continue;
    values->Truncate(static_cast<int>(heads.end));
    values->erase(values->begin(), values->begin() + heads.begin);
  }
}

const v1::LayerGroup& GroupOf(const v1::PoolSpec& spec, int64_t layer) {
  for (const v1::LayerGroup& group : spec.groups()) {
    if (std::ranges::count(group.layers(), layer) > 0) return group;
  }
  return v1::LayerGroup::default_instance();
}

absl::Status CheckWeight(const char* name, const TensorView& weight, const TensorView& bias) {
  if (weight.shape.size() != 2 || weight.bytes() == 0) {
    return Refuse(name, " must be [outputs, inputs], both from 1 up");
  }
  if (!bias || CheckShape("bias", bias, weight.dtype, {weight.rows()}).ok())
    return absl::OkStatus();
  return Refuse("bias must be [", weight.rows(), "] in the type of ", name);
}

int64_t QueryHeadBytes(const TensorView& q, int64_t value_dim) {
  return std::max(CellBytes(q), value_dim * ElementSize(q.dtype) + ElementSize(v1::DATA_TYPE_F32));
}

int64_t BytesOf(const Tensors& tensors) {
  int64_t bytes = 0;
  for (const auto member : kMembers) bytes += (tensors.*member).bytes();
  return bytes;
}

int64_t RowBytes(const TensorView& tensor) {
  return tensor.rows() > 0 ? tensor.bytes() / tensor.rows() : 0;
}

int64_t CellBytes(const TensorView& tensor) {
  return ElementSize(tensor.dtype) * (tensor.shape.size() == 3 ? tensor.shape[2] : 1);
}

v1::Tensor RowsOf(const v1::Tensor& tensor, Range rows) {
  return MessageOf(RowsOf(TensorView::Of(tensor), rows));
}

v1::Tensor Gather(const v1::Tensor& whole, Range rows, Range columns) {
  return MessageOf(ColumnsOf(RowsOf(TensorView::Of(whole), rows), columns));
}

void AppendRows(const v1::Tensor& rows, v1::Tensor& whole) {
  if (whole.shape().empty()) {
    whole = rows;
  } else if (!rows.shape().empty()) {
    whole.set_shape(0, whole.shape(0) + rows.shape(0));
    whole.mutable_data()->append(rows.data());
  }
}

std::vector<int64_t> SortedIndices(const v1::Tensor& tensor) {
  std::vector<int64_t> values;
  const auto read = [&]<typename T>(T value) {
    for (size_t at = 0; at + sizeof(T) <= tensor.data().size(); at += sizeof(T)) {
      std::memcpy(&value, &tensor.data()[at], sizeof(T));
      values.push_back(value);
    }
  };
  if (tensor.dtype() == v1::DATA_TYPE_I32) read(int32_t{});
  if (tensor.dtype() == v1::DATA_TYPE_I64) read(int64_t{});
  std::ranges::sort(values);
  return values;
}

void AddTimes(const v1::Execution& part, v1::Execution& total) {
  // A small last part may have run exactly, but the call reports its parts' lowest precision.
  const bool finer =
      part.precision() == v1::PRECISION_EXACT && total.precision() != v1::PRECISION_EXACT;
  v1::Execution sum = finer ? total : part;
  sum.set_queue_us(part.queue_us() + total.queue_us());
  sum.set_plan_us(part.plan_us() + total.plan_us());
  sum.set_copy_us(part.copy_us() + total.copy_us());
  sum.set_kernel_us(part.kernel_us() + total.kernel_us());
  total = std::move(sum);
}

v1::StepRequest SettingsOf(const v1::StepRequest& request) {
  v1::StepRequest settings;
  settings.set_layer(request.layer());
  settings.set_want_lse(request.want_lse());
  if (request.has_options()) *settings.mutable_options() = request.options();
  if (request.has_order()) *settings.mutable_order() = request.order();
  settings.set_use_selection(request.use_selection());
  if (request.has_select()) {
    v1::Select& select = *settings.mutable_select();
    select.set_count(request.select().count());
    select.set_block(request.select().block());
    select.set_local_blocks(request.select().local_blocks());
    select.set_keep(request.select().keep());
  }
  if (!request.has_fused()) return settings;
  const v1::FusedStep& whole = request.fused();
  v1::FusedStep& fused = *settings.mutable_fused();
  fused.set_qkv_weight(whole.qkv_weight());
  fused.set_out_weight(whole.out_weight());
  fused.set_q_norm(whole.q_norm());
  fused.set_k_norm(whole.k_norm());
  fused.set_norm_epsilon(whole.norm_epsilon());
  fused.set_rotary(whole.rotary());
  fused.set_interleaved(whole.interleaved());
  fused.set_projection_kernel(whole.projection_kernel());
  fused.set_stationary(whole.stationary());
  if (whole.has_latent()) *fused.mutable_latent() = whole.latent();
  return settings;
}

const v1::Tensor* InputOf(const v1::StepRequest& request, size_t member) {
  const auto given = [](bool present, const v1::Tensor& field) {
    return present ? &field : nullptr;
  };
  switch (member) {
    case kQ:
      return request.has_fused() ? given(request.fused().has_hidden(), request.fused().hidden())
                                 : given(request.has_q(), request.q());
    case kK:
      return given(request.has_k(), request.k());
    case kV:
      return given(request.has_v(), request.v());
    case kIndices:
      return given(request.has_indices(), request.indices());
    case kBias:
      return given(request.has_bias(), request.bias());
    default:
      return given(request.select().has_weights(), request.select().weights());
  }
}

v1::Tensor& MutableInputOf(v1::StepRequest& request, size_t member) {
  switch (member) {
    case kQ:
      return request.has_fused() ? *request.mutable_fused()->mutable_hidden()
                                 : *request.mutable_q();
    case kK:
      return *request.mutable_k();
    case kV:
      return *request.mutable_v();
    case kIndices:
      return *request.mutable_indices();
    case kBias:
      return *request.mutable_bias();
    default:
      return *request.mutable_select()->mutable_weights();
  }
}

bool UsesRegions(const v1::StepRequest& request) {
  for (size_t member = 0; member < kInputs; ++member) {
    const v1::Tensor* const input = InputOf(request, member);
    if (input != nullptr && input->has_slice()) return true;
  }
  return request.regions().ByteSizeLong() > 0;
}

absl::StatusOr<Tensors> ViewsOf(const v1::StepRequest& request) {
  Tensors views;
  for (const auto& [name, tensor, present, view] :
       {std::tuple{"q", &request.q(), request.has_q(), &views.q},
        {"k", &request.k(), request.has_k(), &views.k},
        {"v", &request.v(), request.has_v(), &views.v}}) {
    if (!present) continue;
    if (request.has_fused()) return Refuse("fused is set, so ", name, " must not be");
    ATTND_ASSIGN(*view, ViewOf(name, *tensor, 3));
  }
  if (request.has_fused()) {
    ATTND_ASSIGN(views.q, ViewOf("fused.hidden", request.fused().hidden(), 2));
  }
  ATTND_ASSIGN(views.indices, ViewOf("indices", InputOf(request, kIndices)));
  ATTND_ASSIGN(views.bias, ViewOf("bias", InputOf(request, kBias)));
  ATTND_ASSIGN(views.weights, ViewOf("select.weights", InputOf(request, kWeights)));
  return views;
}

}  // namespace attnd::client
