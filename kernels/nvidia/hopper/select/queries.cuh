// An item's queries in shared memory, as the right operand of the products. A column is one head of
// one query.
#pragma once

#include "kernels/nvidia/hopper/select/key_ring.cuh"

namespace attnd::hopper::select {

inline constexpr int kThreads = gpu::kScoreStep / kGroupRows * kGroupThreads;
inline constexpr int kPanelColumns = 64;  // Of one product.
inline constexpr int kColumns = 512;
static_assert(kColumns == kThreads);

// For a value that all lanes have read from shared memory. See Descriptor for why the lane is
// added.
__device__ __forceinline__ int32_t InUniformRegister(int32_t value) {
  return cuda::Uniform(value + cuda::LaneIndex());
}

struct Queries {
  char panels[kColumns / kPanelColumns][2][kPanelColumns * kPieceRowBytes];
  // A panel's weights, in the order in which a quad's four threads each read four at a time.
  alignas(16) float weights[kColumns];
  KeyRange seen[kColumns];  // For each query, the keys that it sees by position.
  KeyRange common;          // The keys that all see, and that no mask covers.

  // All threads call it, and a barrier must follow. Each query has `heads` columns. Padding repeats
  // the last query or head, and that head's copies share its weight, as 0 would make NaN of inf.
  template <bool Widens>
  __device__ __forceinline__ void Stage(const gpu::Arguments& arguments, const float* all_weights,
                                        const gpu::ScoreItem& item, int heads) {
    const int quarter = threadIdx.x % 4;
    const int columns = RoundUp(InUniformRegister(item.queries) * heads, kPanelColumns);
    const int last_head = arguments.q_heads - 1;
    for (int start = cuda::Uniform(threadIdx.x / 2); start < columns; start += kThreads / 2) {
      const int first = start + cuda::LaneIndex() / 4 * 2;  // A quad has two columns.
      uint32_t words[kWords / 2][4];                        // Alternately of the two columns.
      float weight[2] = {};
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int head = min((first + side) % heads, last_head);
        const int query = item.first_query + min((first + side) / heads, item.queries - 1);
        const int64_t vector = int64_t{item.sequence.query_row + query} * arguments.q_heads + head;
        Load(arguments, vector, quarter, words, side);
        if (all_weights == nullptr) continue;
        weight[side] =
            all_weights[vector] / static_cast<float>(head < last_head ? 1 : heads - head);
      }
      if (Widens && arguments.dtype == DType::kBF16) ToF16(words, weight);
#pragma unroll
      for (int side = 0; side < 2; ++side) Store<Widens>(first + side, quarter, words, side);
      if (quarter == 0) {
        // Fragment's ColumnOf, taken backwards.
        const int place = first / 16 * 16 + first % 8 / 2 * 4 + first % 16 / 8 * 2;
        *reinterpret_cast<float2*>(&weights[place]) = {weight[0], weight[1]};
      }
    }
    FenceForCopies();
    FindVisible(arguments.visibility, item);
  }

 private:
  static constexpr int kWords = kDim / 4 / 2;  // In a quarter of a column.

  static __device__ __forceinline__ uint32_t& WordOf(uint32_t (&words)[kWords / 2][4], int side,
                                                     int word) {
    return words[word / 2][word % 2 * 2 + side];
  }

  static __device__ __forceinline__ void Load(const gpu::Arguments& arguments, int64_t vector,
                                              int quarter, uint32_t (&words)[kWords / 2][4],
                                              int side) {
    const int chunks = arguments.key_dim / 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int chunk = quarter * 4 + i;
      uint4 four{};
      if (chunk < chunks) four = static_cast<const uint4*>(arguments.q)[vector * chunks + chunk];
      WordOf(words, side, 4 * i) = four.x;
      WordOf(words, side, 4 * i + 1) = four.y;
      WordOf(words, side, 4 * i + 2) = four.z;
      WordOf(words, side, 4 * i + 3) = four.w;
    }
  }

  // Each column's factor goes into its weight. For blocks it changes no order.
  static __device__ __forceinline__ void ToF16(uint32_t (&words)[kWords / 2][4],
                                               float (&weight)[2]) {
    cuda::RowsToF16 rows;
#pragma unroll
    for (const auto& step : words) rows.Measure(step);
    weight[0] *= rows.Settle(0);
    weight[1] *= rows.Settle(1);
#pragma unroll
    for (auto& step : words) rows.Convert(step);
  }

  // With `Widens`, the elements take the order of Keys::steps.
  template <bool Widens>
  __device__ __forceinline__ void Store(int column, int quarter, uint32_t (&words)[kWords / 2][4],
                                        int side) {
    char* piece = panels[column / kPanelColumns][quarter / 2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto word = [&](int j) {
        return WordOf(words, side, Widens ? i / 2 * 8 + 2 * j + i % 2 : 4 * i + j);
      };
      const uint32_t offset = SwizzledOffset(column % kPanelColumns, quarter % 2 * 4 + i);
      *reinterpret_cast<uint4*>(piece + offset) = {word(0), word(1), word(2), word(3)};
    }
  }

  // Padding sees no key.
  __device__ __forceinline__ void FindVisible(const Visibility& visibility,
                                              const gpu::ScoreItem& item) {
    const int query = threadIdx.x;
    KeyRange keys;
    if (query < item.queries) keys = visibility.KeysOf(item.sequence, item.first_query + query);
    seen[query] = keys;
    if (query == 0) common.end = min(keys.end, FirstMaskedKey(item.sequence));
    if (query == item.queries - 1) common.begin = keys.begin;
  }
};

}  // namespace attnd::hopper::select
