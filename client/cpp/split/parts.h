// What the splitters of Attend, Project, Step, pages and sharded pools share.
#pragma once

#include <cstdint>
#include <vector>

#include "client/cpp/transport/wire.h"

namespace attnd::client {

// Upper bounds on what a message holds besides its tensors' data and its per-head options.
constexpr int64_t kMessageBytes = 4 << 10;
constexpr int64_t kSequenceBytes = 128;

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  Range Times(int64_t factor) const { return {begin * factor, end * factor}; }
  Range Plus(int64_t offset) const { return {begin + offset, end + offset}; }
};

// How a call that may fit a message is cut all the same, to bound the memory that it is staged in.
struct Pipeline {
  int64_t part_bytes = INT64_MAX;
  int64_t parts = 1;  // How many are under way at once.
};

// Adds without undefined overflow. The server refuses a position that large in any case.
inline int64_t Moved(int64_t position, int64_t offset) {
  return static_cast<int64_t>(static_cast<uint64_t>(position) + static_cast<uint64_t>(offset));
}

// The bytes of one message that are left for tensors and sequences.
int64_t RoomIn(PartLimits limits, const v1::AttentionOptions& options);

// A view of a request's tensor, which must be inline, with that rank and data of its size.
absl::StatusOr<TensorView> ViewOf(const char* name, const v1::Tensor& tensor, int rank);

// The same for one of any rank, which may be absent.
absl::StatusOr<TensorView> ViewOf(const char* name, const v1::Tensor* tensor);

// Accepts a [tokens, heads, head size] tensor whose sizes are safe to multiply, or an absent one.
absl::Status CheckTokens(const char* name, const TensorView& tensor);
// Gives `tensors` an `out` for values of that size, and perhaps an `lse`, inside a response.
template <typename Response>
void AllocateOutputs(int64_t value_dim, bool with_lse, Response& response, Tensors& tensors) {
  const TensorView::Sizes& q = tensors.q.shape;
  tensors.out = Allocate(tensors.q.dtype, {q[0], q[1], value_dim}, *response.mutable_out());
  if (with_lse) tensors.lse = Allocate(v1::DATA_TYPE_F32, {q[0], q[1]}, *response.mutable_lse());
}
// Accepts `out` and `lse` for attention with `q` to values of that size.
absl::Status CheckOutputs(const Tensors& tensors, int64_t value_dim);
// The type and shape of a step's `out`, or an absent view if it has none. `width` is the last
// dimension, unless the step selects.
TensorView OutputOf(const v1::StepRequest& settings, const TensorView& q, int64_t width);
// Accepts settings that suit a step's views, and outputs as OutputOf gives them.
absl::Status CheckStepViews(const v1::StepRequest& settings, const Tensors& tensors, int64_t width);
// Accepts a step that does not select, or one whose result can be sized.
absl::Status CheckSelect(const v1::StepRequest& settings, const Tensors& tensors);

// Whether a step writes or reads the selection that is kept between layers.
inline bool NeedsSelection(const v1::StepRequest& settings) {
  return settings.select().keep() || settings.use_selection();
}
// Accepts sequences that take `taken` of a tensor's rows.
absl::Status CheckRowsTaken(const char* name, int64_t taken, int64_t rows);

// Accepts sinks and ALiBi slopes that are absent, or one for each of `heads` query heads.
absl::Status CheckPerHead(const v1::AttentionOptions& options, int64_t heads);
// Keeps only the sinks and ALiBi slopes of `heads`.
void KeepHeads(Range heads, v1::AttentionOptions& options);

// An empty group if the pool has no such layer.
const v1::LayerGroup& GroupOf(const v1::PoolSpec& spec, int64_t layer);

inline v1::DataType TypeOf(const v1::PoolSpec& spec, const v1::LayerGroup& group) {
  return group.dtype() == v1::DATA_TYPE_UNSPECIFIED ? spec.dtype() : group.dtype();
}

inline bool IsQuantized(v1::DataType dtype) {
  return dtype == v1::DATA_TYPE_FP8 || dtype == v1::DATA_TYPE_INT8;
}

inline absl::Status CheckLayer(const v1::LayerGroup& group, int64_t layer) {
  if (!group.layers().empty()) return absl::OkStatus();
  return Refuse("layer is ", layer, ", but the pool has no such layer");
}

inline int64_t AppendedBy(const v1::StepSequence& sequence) {
  return sequence.has_appended() ? sequence.appended() : sequence.queries();
}

// Accepts an [outputs, inputs] tensor, and a `bias` that suits it or is absent.
absl::Status CheckWeight(const char* name, const TensorView& weight, const TensorView& bias);

// The larger of what one head of one query takes in a request and in its response.
int64_t QueryHeadBytes(const TensorView& q, int64_t value_dim);

int64_t BytesOf(const Tensors& tensors);

// These treat the first dimension as rows, and the second as columns. A third dimension, if any,
// lies inside a cell. Messages must be well formed.
int64_t RowBytes(const TensorView& tensor);
inline int64_t RowBytes(const v1::Tensor& tensor) { return RowBytes(TensorView::Of(tensor)); }
int64_t CellBytes(const TensorView& tensor);
inline TensorView RowsOf(const TensorView& tensor, Range rows) {
  return tensor.Slice(0, rows.begin, rows.end);
}
inline TensorView ColumnsOf(const TensorView& tensor, Range columns) {
  return tensor.Slice(1, columns.begin, columns.end);
}
v1::Tensor RowsOf(const v1::Tensor& tensor, Range rows);
v1::Tensor Gather(const v1::Tensor& whole, Range rows, Range columns);
void AppendRows(const v1::Tensor& rows, v1::Tensor& whole);

// Empty unless the tensor is of i32 or i64.
std::vector<int64_t> SortedIndices(const v1::Tensor& tensor);

// Adds the part's times to `total`, and copies its other fields.
void AddTimes(const v1::Execution& part, v1::Execution& total);

// All of a step but its batch, tensors and regions.
v1::StepRequest SettingsOf(const v1::StepRequest& request);
// The field of one of its inputs, which is null if it is absent.
const v1::Tensor* InputOf(const v1::StepRequest& request, size_t member);
v1::Tensor& MutableInputOf(v1::StepRequest& request, size_t member);
// Whether any of its inputs or outputs is in a region.
bool UsesRegions(const v1::StepRequest& request);
// Its inline tensors.
absl::StatusOr<Tensors> ViewsOf(const v1::StepRequest& request);

}  // namespace attnd::client
