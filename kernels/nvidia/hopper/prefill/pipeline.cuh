// The tile sizes of the prefill kernels, and the shared memory through which their warps talk.
#pragma once

#include <cstdint>

#include "kernels/nvidia/common/launch.h"
#include "kernels/nvidia/common/tma.cuh"
#include "kernels/nvidia/hopper/prefill/polynomial_softcap.cuh"

namespace attnd::hopper {

inline constexpr int kGroupThreads = 128;
inline constexpr int kGroupRows = 64;
inline constexpr int kWarpRows = 16;

// A head is padded with zeros to the next multiple of 64. `Modified` scores have softcap, ALiBi,
// or the scales of a quantized cache.
template <typename Element, int KeyDim, int ValueDim, bool Modified>
struct Shape {
  using T = Element;
  static constexpr int kKeyDim = KeyDim;
  static constexpr int kValueDim = ValueDim;
  static constexpr bool kModified = Modified;
  static constexpr bool kFp8 = false;
  static constexpr int kValueStageDim = ValueDim;  // Any columns after V hold ones, in e4m3.
  // At D = 64 a tile's softmax takes as long as its two products, so a third warpgroup is needed to
  // keep the tensor cores fed. The smaller output leaves registers for it.
  static constexpr int kConsumers = KeyDim == 64 ? 3 : 2;
  static constexpr int kRows = kConsumers * kGroupRows;
  static constexpr int kKeys = ValueDim == 256 ? 80 : 128;
  // Whether shared memory has room for the next job's Q, and for the output on its way out.
  static constexpr bool kDoubleBufferedQ = KeyDim <= 128;
  static constexpr int kStages = KeyDim == 64 ? 4 : 2;
};

struct TensorMaps {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap out;
  bool boxed_pages;  // k and v are page maps of the first cache.
};

// A work item with all that the other warps need to know of it.
template <int Rows>
struct Job {
  WorkItem item;
  Sequence sequence;
  int32_t tiles;  // 0 when the plan has ended. An item with no keys has one tile, wholly hidden.
  int32_t first_key;  // The first tile's first key. It may lie before the item's keys.
  int32_t key_row;    // Where the sequence's keys start: in k and v, or among the packed ones.
  float sink;
  float scale;
  PolynomialSoftcap cap;
  float slope;
  float value_scale;
  KeyRange row_keys[Rows];  // Rows past the item's end repeat its last one.
};

template <typename S>
struct Pipeline {
  using T = typename S::T;
  static constexpr int kElementBytes = S::kFp8 ? 1 : 2;
  static constexpr int kQueryStages = S::kDoubleBufferedQ ? 2 : 1;

  alignas(1024) char queries[kQueryStages][S::kRows * S::kKeyDim * 2];
  char keys[S::kStages][S::kKeys * S::kKeyDim * kElementBytes];
  char values[S::kStages][S::kKeys * S::kValueStageDim * kElementBytes];
  char output[S::kRows / kWarpRows][S::kDoubleBufferedQ ? kWarpRows * S::kValueDim * 2 : 2];
  Job<S::kRows> jobs[2];
  float4 tile_scales[S::kStages];  // The scales of fp8 tiles. A copy has 16 bytes.
  Ring<2> job_ring;
  Ring<kQueryStages> query_ring;
  Barrier job_wanted;
  Ring<S::kStages> key_ring;
  Ring<S::kStages> value_ring;
  uint32_t first_ticket;

  __device__ __forceinline__ void Init() {
    constexpr int kWarps = S::kRows / kWarpRows;
    job_ring.Init(32, S::kConsumers * kGroupThreads + 2);
    query_ring.Init(1, kWarps);
    job_wanted.Init(1);
    key_ring.Init(1, kWarps);
    value_ring.Init(1, kWarps);
    for (auto& stage : values) {
      constexpr uint32_t kOnes = 0x38383838;
      for (int byte = S::kKeys * S::kValueDim * kElementBytes; byte < sizeof(stage); byte += 16) {
        reinterpret_cast<uint4&>(stage[byte]) = {kOnes, kOnes, kOnes, kOnes};
      }
    }
    FenceForCopies();
  }

  __device__ __forceinline__ const Job<S::kRows>& AwaitJob(uint32_t index) {
    job_ring.AwaitFull(index);
    return jobs[index % 2];
  }

  // Eight elements of a row of Q.
  __device__ __forceinline__ char* QueryChunk(uint32_t job, int row, int chunk) {
    return queries[job % kQueryStages] + chunk / 8 * S::kRows * kPieceRowBytes +
           SwizzledOffset(row, chunk % 8);
  }
};

}  // namespace attnd::hopper
