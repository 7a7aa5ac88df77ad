// The tile sizes of the prefill kernels, and the shared memory through which their warps talk.
#pragma once

#include <cstdint>

#include "kernels/nvidia/common/launch.h"
#include "kernels/nvidia/common/tma.cuh"
#include "kernels/nvidia/hopper/softmax/polynomial_softcap.cuh"
#include "kernels/nvidia/hopper/warpgroup.h"

namespace attnd::hopper {

// A head is padded with zeros to the shape's size. `Modified` scores have softcap, ALiBi, or a
// scale for each item. A step takes `Keys`.
template <typename Element, int KeyDim, int ValueDim, int Keys, bool Modified, int Consumers = 2>
struct Shape {
  using T = Element;
  static constexpr int kKeyDim = KeyDim;
  static constexpr int kValueDim = ValueDim;
  static constexpr int kKeys = Keys;
  static constexpr bool kModified = Modified;
  static constexpr bool kFp8 = false;
  static constexpr bool kBiased = false;
  // The elements of a row in shared memory. In e4m3, any columns after V hold ones.
  static constexpr int kKeyStageDim = RoundUp(KeyDim, kSwizzleElements);
  static constexpr int kValueStageDim = RoundUp(ValueDim, kSwizzleElements);
  static constexpr int kOutputDim = kValueStageDim;
  static constexpr int kConsumers = Consumers;
  static constexpr int kRows = kConsumers * kGroupRows;
  // Whether shared memory has room for the next job's Q, and for the output on its way out.
  static constexpr bool kDoubleBufferedQ = KeyDim <= 128;
  static constexpr int kStages = KeyDim == 64 ? 4 : 2;
};

// The loads of a bias would cost the other shapes their registers.
template <typename Element, int Dim>
struct BiasedShape : Shape<Element, Dim, Dim, 128, true> {
  static constexpr bool kBiased = true;
};

// K or V. If they are pages, these describe the first cache.
struct KeyMaps {
  CUtensorMap whole;  // For a tile that lies within its item's keys: a row map, or a page map.
  // For any other: a row map with boxes of kPageBoxRows. In pages its rows count from the second
  // box, so that its base address is mapped.
  CUtensorMap clipped;
};

// How a launch's rows divide into queries and heads. An item has all those heads, or one query.
struct Folding {
  Folding() = default;
  Folding(int32_t heads, int32_t q_heads)
      : heads(heads), per_head(CeilDiv(1 << 16, heads)), other_heads(q_heads - heads) {}

  // These count from the item's first, and need no division.
  __device__ __forceinline__ int32_t QueryOf(int row) const { return row * per_head >> 16; }
  __device__ __forceinline__ int32_t HeadOf(int row) const { return row - QueryOf(row) * heads; }
  __device__ __forceinline__ uint32_t VectorOf(int row) const {
    return row + QueryOf(row) * other_heads;
  }

  int32_t heads;
  int32_t per_head;
  int32_t other_heads;
};

struct TensorMaps {
  CUtensorMap q;
  KeyMaps k;
  KeyMaps v;
  Folding folding;   // Of a box of q.
  bool boxed_pages;  // Whether a box of kPageBoxRows lies within a page.
};

// A work item with all that the other warps need to know of it.
struct Job {
  // Rows past the item's end repeat its last query.
  __device__ __forceinline__ int32_t QueryOf(int row, const Folding& folding) const {
    return item.first_query + min(folding.QueryOf(row), item.queries - 1);
  }

  WorkItem item;
  Sequence sequence;
  int32_t tiles;  // 0 when the plan has ended. An item with no keys has one tile, wholly hidden.
  int32_t first_key;  // The first tile's first key. It may lie before the item's keys.
  int32_t key_row;    // Where the sequence's keys start: in k and v, or among the packed ones.
  int32_t rows;
  int64_t first_vector;  // Of its first row, in q, out and lse.
  // For each consumer, the keys of the last tile as far as the last that it sees. The rest of that
  // tile's stages may hold anything.
  int32_t last_keys[3];
  float scale;
  PolynomialSoftcap cap;
  float value_scale;
};

// An item takes some 3 us to describe and load, which is longer than a job of one tile runs. So
// there is room to describe several ahead.
inline constexpr int kJobs = 4;

template <typename S>
struct Pipeline {
  using T = typename S::T;
  static constexpr int kElementBytes = S::kFp8 ? 1 : 2;
  static constexpr int kQueryStages = S::kDoubleBufferedQ ? 2 : 1;

  alignas(1024) char queries[kQueryStages][S::kRows * S::kKeyStageDim * 2];
  char keys[S::kStages][S::kKeys * S::kKeyStageDim * kElementBytes];
  char values[S::kStages][S::kKeys * S::kValueStageDim * kElementBytes];
  char output[S::kRows / kWarpRows][S::kDoubleBufferedQ ? kWarpRows * S::kOutputDim * 2 : 2];
  // What each row of an even or odd job sees by position. It comes with Q, and with two buffers of
  // Q is released with it.
  KeyRange row_keys[2][S::kRows];
  Job jobs[kJobs];
  float4 tile_scales[S::kStages];  // The scales of fp8 tiles. A copy has 16 bytes.
  Ring<kJobs> job_ring;
  Ring<kQueryStages> query_ring;
  Barrier job_wanted;
  Ring<S::kStages> key_ring;
  Ring<S::kStages> value_ring;
  uint32_t first_ticket;

  __device__ __forceinline__ void Init() {
    constexpr int kWarps = S::kRows / kWarpRows;
    job_ring.Init(32, S::kConsumers * kGroupThreads + 3);
    query_ring.Init(32 + 1, S::kConsumers * kGroupThreads);
    job_wanted.Init(1);
    key_ring.Init(1, kWarps);
    value_ring.Init(1, kWarps);
    if constexpr (S::kFp8) {
      for (auto& stage : values) {
        constexpr uint32_t kOnes = 0x38383838;
        for (int byte = S::kKeys * S::kValueDim; byte < sizeof(stage); byte += 16) {
          reinterpret_cast<uint4&>(stage[byte]) = {kOnes, kOnes, kOnes, kOnes};
        }
      }
    }
    FenceForCopies();
  }

  __device__ __forceinline__ const Job& JobAt(uint32_t index) const { return jobs[index % kJobs]; }

  __device__ __forceinline__ const Job& AwaitJob(uint32_t index) {
    job_ring.AwaitFull(index);
    return JobAt(index);
  }

  // Eight elements of a row of Q.
  __device__ __forceinline__ char* QueryChunk(uint32_t job, int row, int chunk) {
    return queries[job % kQueryStages] + chunk / 8 * S::kRows * kPieceRowBytes +
           SwizzledOffset(row, chunk % 8);
  }
};

}  // namespace attnd::hopper
