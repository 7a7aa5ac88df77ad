// The online softmax of one row, for the kernels that take every score modifier.
#pragma once

#include "kernels/nvidia/common/bias.cuh"
#include "kernels/nvidia/common/launch.h"
#include "kernels/nvidia/common/ptx/fragment.cuh"
#include "kernels/nvidia/common/ptx/tanh.cuh"

namespace attnd::cuda {

// The factor that turns q.k of the stored keys into a score.
__device__ __forceinline__ float ScaleOf(const Arguments& arguments, const WorkItem& item) {
  return arguments.scale * (arguments.key_scales ? arguments.key_scales[item.kv_head] : 1);
}

// Where row `index` of an item with no members lies in q, out and lse, counted in vectors.
__device__ __forceinline__ int64_t QueryVectorOf(const Arguments& arguments,
                                                 const Sequence& sequence, const WorkItem& item,
                                                 int index) {
  return int64_t{sequence.query_row + item.QueryOf(index)} * arguments.q_heads + item.HeadOf(index);
}

// Rows past the item's end repeat its last one.
struct Row {
  __device__ __forceinline__ Row(const Arguments& arguments, const Sequence& sequence,
                                 const WorkItem& item, int index)
      : query(item.QueryOf(min(index, item.rows() - 1))),
        head(item.HeadOf(min(index, item.rows() - 1))),
        keys(arguments.visibility.KeysOf(sequence, query)),
        origin(AlibiOriginOf(sequence, query, keys)),
        slope(arguments.alibi_slopes ? arguments.alibi_slopes[head] : 0) {
    keys = arguments.lists.keys || item.first_member >= 0 ? item.keys : keys.Within(item.keys);
  }

  // The same as QueryVectorOf, without its divisions.
  __device__ __forceinline__ int64_t Vector(const Arguments& arguments,
                                            const Sequence& sequence) const {
    return int64_t{sequence.query_row + query} * arguments.q_heads + head;
  }

  // Applies softcap, ALiBi and visibility to this row of scaled scores, which start at `key`.
  // `ForF32` takes the library's tanh, which needs a build without fast math.
  template <bool ForF32 = false, int Keys>
  __device__ __forceinline__ void Modify(const Arguments& arguments, const Sequence& sequence,
                                         Fragment<Keys>& scores, int row, int32_t key) const {
    if (__builtin_expect(HasCapOrSlopes(arguments), 0)) {
      CapAndSlope<ForF32>(arguments, scores, row, [&](int slot) { return key + ColumnOf(slot); });
    }
    Hide(arguments, sequence, scores, row, key);
  }

  // The same with index lists and a bias too, for scores that start at `place`. The item and its
  // sequence have been through NarrowToList.
  template <bool ForF32 = false, int Keys>
  __device__ __forceinline__ void Modify(const Arguments& arguments, const Sequence& sequence,
                                         const WorkItem& item, Fragment<Keys>& scores, int row,
                                         int32_t place) const {
    if (__builtin_expect(HasCapOrSlopes(arguments) || arguments.bias, 0)) {
      int32_t own[Fragment<Keys>::kSlots];
#pragma unroll
      for (int slot = 0; slot < scores.kSlots; ++slot) {
        own[slot] = min(place + ColumnOf(slot), item.keys.end - 1);
      }
      if (arguments.lists.keys) {
#pragma unroll
        for (int32_t& key : own) key = arguments.lists.KeysOf(sequence, item)[key];
      }
      const auto key_of = [&](int slot) { return own[slot]; };
      if (HasCapOrSlopes(arguments)) CapAndSlope<ForF32>(arguments, scores, row, key_of);
      if (arguments.bias) {
        const int64_t first = BiasRowOf(arguments.bias_shape, sequence,
                                        arguments.layout.page_size > 0, item.sequence, head, query);
        AddBias(arguments, arguments.dtype == DType::kF16, first, scores, row, key_of);
      }
    }
    Hide(arguments, sequence, scores, row, place);
  }

  // Turns this row of `scores` into probabilities, and returns the factor by which earlier ones
  // decay.
  template <int Keys>
  __device__ __forceinline__ float Absorb(Fragment<Keys>& scores, int row) {
    const float new_max = fmaxf(max, scores.RowMax(row));
    const float reference = new_max == kNoScore ? 0 : new_max;
    const float decay = Exp2((max - reference) * kLog2E);
    float tile_sum = 0;
#pragma unroll
    for (int slot = 0; slot < Fragment<Keys>::kSlots; ++slot) {
      scores.at(row, slot) = Exp2((scores.at(row, slot) - reference) * kLog2E);
      tile_sum += scores.at(row, slot);
    }
    max = new_max;
    sum = fmaf(sum, decay, tile_sum);
    return decay;
  }

  // `state` is the maximum and the sum over all of the row's keys. The factor has V's scale in it.
  __device__ __forceinline__ RowResult Finish(const Arguments& arguments, const WorkItem& item,
                                              float2 state) const {
    RowResult result = FinishRow(state.x - slope * origin.gap, state.y,
                                 arguments.sinks ? arguments.sinks[head] : kNoScore);
    if (arguments.value_scales) result.factor *= arguments.value_scales[item.kv_head];
    return result;
  }

  int32_t query;
  int32_t head;
  KeyRange keys;
  AlibiOrigin origin;
  float slope;
  float max = kNoScore;
  float sum = 0;  // The sum over this thread's slots.

 private:
  static __device__ __forceinline__ bool HasCapOrSlopes(const Arguments& arguments) {
    return arguments.softcap != 0 || arguments.alibi_slopes;
  }

  template <bool ForF32, int Keys, typename KeyOf>
  __device__ __forceinline__ void CapAndSlope(const Arguments& arguments, Fragment<Keys>& scores,
                                              int row, KeyOf key_of) const {
#pragma unroll
    for (int slot = 0; slot < Fragment<Keys>::kSlots; ++slot) {
      const auto distance = static_cast<float>(abs(key_of(slot) - origin.key));
      scores.at(row, slot) = ModifyScore(scores.at(row, slot), arguments.softcap, slope, distance,
                                         [](float x) { return ForF32 ? tanhf(x) : Tanh(x); });
    }
  }

  template <int Keys>
  __device__ __forceinline__ void Hide(const Arguments& arguments, const Sequence& sequence,
                                       Fragment<Keys>& scores, int row, int32_t key) const {
    if (__builtin_expect(key < keys.begin || key + Keys > min(keys.end, FirstMaskedKey(sequence)),
                         0)) {
      scores.Hide(row, key, keys, sequence, arguments.masks, query);
    }
  }
};

}  // namespace attnd::cuda
