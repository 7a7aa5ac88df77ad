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
    Partial parts[Batch];
    float top = total.state.x;
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (first + i < count) parts[i] = load(first + i);
    }
#pragma unroll
    for (int i = 0; i < Batch; ++i) top = fmaxf(top, parts[i].state.x);
    const float reference = top == kNoScore ? 0 : top;
    Partial sum{.state = {top, 0}};
    const auto add = [&](const Partial& part) {
      const float factor = Exp2((part.state.x - reference) * kLog2E);
      sum.state.y = fmaf(factor, part.state.y, sum.state.y);
      sum.output.x = fmaf(factor, part.output.x, sum.output.x);
      sum.output.y = fmaf(factor, part.output.y, sum.output.y);
      sum.output.z = fmaf(factor, part.output.z, sum.output.z);
      sum.output.w = fmaf(factor, part.output.w, sum.output.w);
    };
    add(total);
#pragma unroll
    for (int i = 0; i < Batch; ++i) add(parts[i]);
    total = sum;
  }
  return total;
}

// The index in SplitPartials of a row of the given split.
__device__ __forceinline__ int64_t PlaceOf(const Arguments& arguments, const WorkItem& item,
                                           int part, int row) {
  return int64_t{item.first_place + part} * arguments.partials.rows + row;
}

// Writes a row of `output`, as far as `columns`, to the item's partial from column `first` on.
template <int Columns>
__device__ __forceinline__ void StorePart(const Arguments& arguments, const WorkItem& item,
                                          int index, int first, int columns,
                                          Fragment<Columns>& output, int row) {
  float* place = arguments.partials.outputs + first +
                 PlaceOf(arguments, item, item.part, index) * PlacePitch(arguments);
#pragma unroll
  for (int slot = 0; slot < output.kSlots; slot += 2) {
    if (ColumnOf(slot) >= columns) continue;
    *reinterpret_cast<float2*>(place + ColumnOf(slot)) = {output.at(row, slot),
                                                          output.at(row, slot + 1)};
  }
}

// Merges four columns of a row over `count` splits from `first` on.
template <int Batch>
__device__ __forceinline__ Partial MergePlaces(const Arguments& arguments, const WorkItem& item,
                                               int row, int column, int first, int count) {
  const int64_t place = PlaceOf(arguments, item, first, row);
  const float2* states = arguments.partials.states + place;
  const float* outputs = arguments.partials.outputs + place * PlacePitch(arguments) + column;
  const int step = arguments.partials.rows;
  return Merge<Batch>(count, [&](int part) {
    const float* output = outputs + part * step * PlacePitch(arguments);
    return Partial{__ldcg(states + part * step), __ldcg(reinterpret_cast<const float4*>(output))};
  });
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
  const auto pack = [&](float low, float high) {
    return arguments.dtype == DType::kF16 ? Pack<__half>(low, high)
                                          : Pack<__nv_bfloat16>(low, high);
  };
  if (arguments.dtype != DType::kF32 && arguments.value_dim % 4 == 0) {
    static_cast<uint2*>(arguments.out)[first / 4] = {pack(values[0], values[1]),
                                                     pack(values[2], values[3])};
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i >= arguments.value_dim) break;
    if (arguments.dtype == DType::kF32) {
      static_cast<float*>(arguments.out)[first + i] = values[i];
    } else {
      static_cast<uint16_t*>(arguments.out)[first + i] = pack(values[i], 0);
    }
  }
}

}  // namespace attnd::cuda
