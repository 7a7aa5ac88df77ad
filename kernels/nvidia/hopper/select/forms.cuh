// What becomes of a warp's products of 16 keys and one panel of columns, in each form of Select.
// The scale is positive and changes no order, so it is left out.
#pragma once

#include <cfloat>

#include "kernels/gpu/kernels/select/grades.cuh"
#include "kernels/nvidia/hopper/select/queries.cuh"

namespace attnd::hopper::select {

using Products = cuda::Fragment<kPanelColumns>;

// What a warp has for all panels of one step.
struct Step {
  const gpu::Arguments& arguments;
  const gpu::ScoreArguments& own;
  const gpu::ScoreItem& item;
  const Queries& queries;
  int32_t first_key;
  float scale;  // Of the lane's own row.

  // Whether some query may not see some key.
  __device__ __forceinline__ bool on_edge() const {
    return first_key < queries.common.begin || first_key + kWarpRows > queries.common.end;
  }

  // `query` counts from the item's first.
  __device__ __forceinline__ bool Sees(int query, int row) const {
    const int32_t key = first_key + row;
    const KeyRange seen = queries.seen[query];
    return key >= seen.begin && key < seen.end &&
           !MaskHides(item.sequence, arguments.masks, item.first_query + query, key);
  }
};

__device__ __forceinline__ float MaxOrNan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

// Combines `Count` values with those of the lane that differs in `bit`, and leaves each lane half
// of the results: the upper half if it has the bit.
template <int Count, typename Combine>
__device__ __forceinline__ void Fold(float* values, int bit, Combine combine) {
  const bool upper = (cuda::LaneIndex() & bit) != 0;
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) {
    const float low = values[i];
    const float high = values[i + Count / 2];
    values[i] =
        combine(upper ? high : low, __shfl_xor_sync(cuda::kWholeWarp, upper ? low : high, bit));
  }
}

// A key's score is a weighted sum over a query's `Heads` columns.
template <int Heads>
class KeyForm {
 public:
  static __device__ __forceinline__ int ColumnsPerQuery(const gpu::Arguments&) { return Heads; }

  __device__ __forceinline__ explicit KeyForm(const Step& step)
      : step_(step),
        on_edge_(step.on_edge()),
        pitch_(step.item.pitch),
        first_grade_(step.item.first_grade + step.item.FromOrigin(step.first_key + OwnRow())) {}

  __device__ __forceinline__ void Finish(Products& products, int panel, bool is_last) {
    float sums[2][kQueries] = {};  // By row.
    const auto* weights = reinterpret_cast<const float4*>(step_.queries.weights) +
                          (panel * kPanelColumns / 4 + cuda::LaneIndex() % 4);
#pragma unroll
    for (int first = 0; first < Products::kSlots; first += 4) {
      const float4 four = weights[first];
      const float weight[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[i % 2][first * 4 / Heads] +=
            weight[i / 2] * MaxOrNan(products.at(i % 2, first + i / 2), 0);
      }
    }
    if (kQueries == 2 || panel % 2 == 0) {
      earlier_[0] = sums[0][0];
      earlier_[1] = sums[1][0];
      if (kQueries == 1 && !is_last) return;
    }
    float pair[4] = {earlier_[0], sums[0][kQueries - 1], earlier_[1], sums[1][kQueries - 1]};
    StorePair(pair, panel * kQueries / 2 * 2);
  }

 private:
  static constexpr int kQueries = kPanelColumns / Heads;  // In a panel.
  static_assert(kQueries == 1 || kQueries == 2);

  // Two rows of two queries leave each lane of a quad one score. `sums` go by row, and then by
  // query.
  __device__ __forceinline__ void StorePair(float (&sums)[4], int first_query) const {
    const auto add = [](float a, float b) { return a + b; };
    Fold<4>(sums, 1, add);
    Fold<2>(sums, 2, add);
    const int query = first_query + cuda::LaneIndex() % 4 / 2;
    uint32_t grade = gpu::GradeOf(sums[0] * step_.scale);
    if (on_edge_ && !step_.Sees(query, OwnRow())) grade = gpu::kHiddenGrade;
    gpu::StoreGrade<4>(step_.own, first_grade_ + int64_t{query} * pitch_, grade,
                       query < step_.item.queries);
  }

  const Step& step_;
  const bool on_edge_;
  const int32_t pitch_;
  const int64_t first_grade_;  // Of the lane's own key.
  float earlier_[2] = {};      // The sums of a pair's first query.
};

// Each column has its own list, and a warp's keys lie in one block.
class BlockForm {
 public:
  static __device__ __forceinline__ int ColumnsPerQuery(const gpu::Arguments& arguments) {
    return arguments.q_heads;
  }

  __device__ __forceinline__ explicit BlockForm(const Step& step)
      : step_(step),
        on_edge_(step.on_edge()),
        first_grade_(step.item.first_grade + step.item.FromOrigin(step.first_key) / step.own.block),
        scales_{__shfl_sync(cuda::kWholeWarp, step.scale, 0, 4),
                __shfl_sync(cuda::kWholeWarp, step.scale, 1, 4)} {}

  __device__ __forceinline__ void Finish(Products& products, int panel, bool /*is_last*/) const {
    products.Scale(0, scales_[0]);
    products.Scale(1, scales_[1]);
    if (on_edge_) Hide(products, panel);
    float largest[Products::kSlots];
#pragma unroll
    for (int slot = 0; slot < Products::kSlots; ++slot) {
      largest[slot] = MaxOrNan(products.at(0, slot), products.at(1, slot));
    }
    const auto larger = [](float a, float b) { return MaxOrNan(a, b); };
    Fold<16>(largest, 16, larger);
    Fold<8>(largest, 8, larger);
    Fold<4>(largest, 4, larger);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = panel * kPanelColumns + 2 * cuda::LaneIndex() + i;
      if (column >= step_.item.queries * step_.arguments.q_heads) continue;
      if (on_edge_ && largest[i] == kNoScore) continue;
      atomicMax(&step_.own.grades[first_grade_ + int64_t{column} * step_.item.pitch],
                gpu::GradeOf(MaxOrNan(largest[i], -FLT_MAX)));
    }
  }

 private:
  // Only hidden keys are then kNoScore.
  __device__ __forceinline__ void Hide(Products& products, int panel) const {
    uint32_t visible[2] = {};
#pragma unroll 1
    for (int slot = 0; slot < Products::kSlots; ++slot) {
      const int query = (panel * kPanelColumns + cuda::ColumnOf(slot)) / step_.arguments.q_heads;
      visible[0] |= step_.Sees(query, cuda::RowOf(0)) << slot;
      visible[1] |= step_.Sees(query, cuda::RowOf(1)) << slot;
    }
#pragma unroll
    for (float& product : products.values) product = MaxOrNan(product, -FLT_MAX);
    products.Keep(0, visible[0]);
    products.Keep(1, visible[1]);
  }

  const Step& step_;
  const bool on_edge_;
  const int64_t first_grade_;  // Of the warp's block.
  const float scales_[2];
};

}  // namespace attnd::hopper::select
