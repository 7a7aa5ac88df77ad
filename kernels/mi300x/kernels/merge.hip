// A wave merges 16 columns of one row. Each group takes four columns and its lanes divide the
// splits, of which one long sequence may have hundreds. The order depends only on their number.
#include "kernels/gpu/kernels/merge.h"
#include "kernels/gpu/kernels/portable.cuh"
#include "kernels/mi300x/common/placement.h"
#include "kernels/mi300x/kernels/row.h"

namespace attnd::mi300x {
namespace {

constexpr int kColumns = 16;
constexpr int kGroupLanes = 16;

ATTND_SHARED int64_t UnitsOfMerge(const gpu::Arguments& arguments) {
  return int64_t{arguments.partials.rows} * CeilDiv(arguments.value_dim, kColumns);
}

template <typename Combine>
ATTND_DEVICE float OverGroup(float value, int splits, Combine combine) {
  for (int mask = 1; mask < min(splits, kGroupLanes); mask *= 2) {
    value = combine(value, Exchange(value, mask));
  }
  return value;
}

template <typename T>
ATTND_DEVICE void MergeColumns(const Row& row, int column) {
  const gpu::SplitPartials& partials = row.arguments.partials;
  const int splits = row.item.splits;
  const int pitch = gpu::PartialPitch(row.arguments);
  const auto total_of = [&](int split) {
    return BitCast<Total>(Load<HalfChunk>(partials.states + row.partial_row(split)));
  };
  float top = kNoScore;
#pragma unroll 4
  for (int split = LaneInGroup(); split < splits; split += kGroupLanes) {
    top = fmaxf(top, total_of(split).max);
  }
  top = OverGroup(top, splits, [](float a, float b) { return fmaxf(a, b); });

  float sum = 0;
  Floats values = {};
#pragma unroll 4
  for (int split = LaneInGroup(); split < splits; split += kGroupLanes) {
    const Total total = total_of(split);
    const float factor = total.FactorFor(top);
    sum += factor * total.sum;
    values += factor * Load<Floats>(partials.outputs + row.partial_row(split) * pitch +
                                    min(column, pitch - 4));
  }
  const auto plus = [](float a, float b) { return a + b; };
  sum = OverGroup(sum, splits, plus);
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = OverGroup(values[i], splits, plus);
  if (LaneInGroup() > 0) return;
  row.WriteWhole<T, true>({top, sum}, column == 0, [&](auto take) { take(column, values); });
}

template <typename T>
__global__ __launch_bounds__(kLanes) void Merge(const gpu::Arguments arguments,
                                                const WorkItem* merges, int64_t units) {
  // After a cancellation the partials may hold another call's results.
  if (arguments.cancellable && AnyLane(IsRaised(CancelWord(arguments)))) return;
  const int units_in_row = CeilDiv(arguments.value_dim, kColumns);
  for (int64_t unit = blockIdx.x; unit < units; unit += gridDim.x) {
    const WorkItem item = merges[unit / UnitsOfMerge(arguments)];
    const Sequence sequence = arguments.sequences[item.sequence];
    const int own = unit % UnitsOfMerge(arguments);
    const Row row(arguments, sequence, item, own / units_in_row);
    if (row.present) MergeColumns<T>(row, own % units_in_row * kColumns + 4 * Group());
  }
}

}  // namespace
}  // namespace attnd::mi300x

namespace attnd::gpu {

Error LaunchMerge(const Arguments& arguments, std::span<const WorkItem> merges,
                  const WorkItem* on_device, StreamHandle stream) {
  const int64_t units = std::ssize(merges) * mi300x::UnitsOfMerge(arguments);
  return mi300x::WithType(arguments.dtype, [&]<typename T>(T) {
    return LaunchInTurn<mi300x::Merge<T>>(std::min(units, kMostBlocks), mi300x::kLanes, stream,
                                          arguments, on_device, units);
  });
}

}  // namespace attnd::gpu
