// Merges results over different keys of the same rows: those of a block's warps, and the partials
// of split-K items.
#pragma once

#include "kernels/nvidia/common/row.cuh"

namespace attnd::cuda {

// Four columns of a row's weighted sum of values, with the probabilities exp(score - state.x),
// which add up to state.y. Unlike (out, lse), this loses nothing when scores are large.
struct Partial {
  float2 state = {kNoScore, 0};
  float4 output = {0, 0, 0, 0};
};

// Merges load(0) to load(count - 1), in that order. `Batch` loads are in flight at once.
template <int Batch, typename Load>
__device__ __forceinline__ Partial Merge(int count, Load load) {
  Partial total;
  for (int first = 0; first < count; first += Batch) {
    Partial partials[Batch];
    float top = total.state.x;
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (first + i < count) partials[i] = load(first + i);
    }
#pragma unroll
    for (int i = 0; i < Batch; ++i) top = fmaxf(top, partials[i].state.x);
    const float reference = top == kNoScore ? 0 : top;
    Partial sum{.state = {top, 0}};
    const auto add = [&](const Partial& partial) {
      const float factor = Exp2((partial.state.x - reference) * kLog2E);
      sum.state.y = fmaf(factor, partial.state.y, sum.state.y);
      sum.output.x = fmaf(factor, partial.output.x, sum.output.x);
      sum.output.y = fmaf(factor, partial.output.y, sum.output.y);
      sum.output.z = fmaf(factor, partial.output.z, sum.output.z);
      sum.output.w = fmaf(factor, partial.output.w, sum.output.w);
    };
    add(total);
#pragma unroll
    for (int i = 0; i < Batch; ++i) add(partials[i]);
    total = sum;
  }
  return total;
}

// The index in SplitPartials of a row of the given split.
__device__ __forceinline__ int64_t PartialRowOf(const Arguments& arguments, const WorkItem& item,
                                                int split, int row) {
  return int64_t{item.first_partial + split} * arguments.partials.rows + row;
}

// Writes a row of `output`, as far as `columns`, to the item's partial from column `first` on.
template <int Columns>
__device__ __forceinline__ void StorePartial(const Arguments& arguments, const WorkItem& item,
                                             int index, int first, int columns,
                                             Fragment<Columns>& output, int row) {
  float* to = arguments.partials.outputs + first +
              PartialRowOf(arguments, item, item.split, index) * PartialPitch(arguments);
#pragma unroll
  for (int slot = 0; slot < output.kSlots; slot += 2) {
    if (ColumnOf(slot) >= columns) continue;
    *reinterpret_cast<float2*>(to + ColumnOf(slot)) = {output.at(row, slot),
                                                       output.at(row, slot + 1)};
  }
}

// A row's partials from a column on, in the splits from `first` on.
class RowPartials {
 public:
  __device__ __forceinline__ RowPartials(const Arguments& arguments, const WorkItem& item, int row,
                                         int column, int first)
      : step_(arguments.partials.rows),
        pitch_(PartialPitch(arguments)),
        states_(arguments.partials.states + PartialRowOf(arguments, item, first, row)),
        outputs_(arguments.partials.outputs + PartialRowOf(arguments, item, first, row) * pitch_ +
                 column) {}

  __device__ __forceinline__ float2 State(int split) const {
    return __ldcg(states_ + split * step_);
  }
  __device__ __forceinline__ float4 Output(int split, int column = 0) const {
    return __ldcg(reinterpret_cast<const float4*>(outputs_ + split * step_ * pitch_ + column));
  }

 private:
  const int step_;
  const int pitch_;
  const float2* const states_;
  const float* const outputs_;
};

// Rounds two elements of a 16-bit output.
__device__ __forceinline__ uint32_t PackOutput(const Arguments& arguments, float low, float high) {
  return arguments.dtype == DType::kF16 ? Pack<__half>(low, high) : Pack<__nv_bfloat16>(low, high);
}

// Writes out and lse from a result over all of a row's keys.
__device__ __forceinline__ void WriteResult(const Arguments& arguments, const Sequence& sequence,
                                            const WorkItem& item, const Row& row, int column,
                                            const Partial& whole) {
  const RowResult result = row.Finish(arguments, item, whole.state);
  const int64_t vector = row.Vector(arguments, sequence);
  if (column == 0) arguments.lse[vector] = result.lse;
  const float values[4] = {whole.output.x * result.factor, whole.output.y * result.factor,
                           whole.output.z * result.factor, whole.output.w * result.factor};
  const int64_t first = vector * arguments.value_dim + column;
  if (arguments.dtype != DType::kF32 && arguments.value_dim % 4 == 0) {
    static_cast<uint2*>(arguments.out)[first / 4] = {PackOutput(arguments, values[0], values[1]),
                                                     PackOutput(arguments, values[2], values[3])};
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i >= arguments.value_dim) break;
    if (arguments.dtype == DType::kF32) {
      static_cast<float*>(arguments.out)[first + i] = values[i];
    } else {
      static_cast<uint16_t*>(arguments.out)[first + i] = PackOutput(arguments, values[i], 0);
    }
  }
}

}  // namespace attnd::cuda
