// The tile sizes of the prefill kernel, and the shared memory through which its warps talk.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.h"
#include "kernels/hopper/async.cuh"

namespace attnd::hopper {

inline constexpr int kGroupThreads = 128;
inline constexpr int kGroupRows = 64;
inline constexpr int kWarpRows = 16;
inline constexpr int kTileKeys = 128;

// At D = 64 a tile's softmax takes as long as its two products, so a third warpgroup is needed to
// keep the tensor cores fed. The smaller output leaves registers for it.
constexpr int ConsumersFor(int dim) { return dim == 64 ? 3 : 2; }

template <typename Element, int Dim>
struct Shape {
  using T = Element;
  static constexpr int kDim = Dim;
  static constexpr int kConsumers = ConsumersFor(Dim);
  static constexpr int kRows = kConsumers * kGroupRows;
  static constexpr int kThreads = (kConsumers + 1) * kGroupThreads;
  static constexpr int kStages = Dim == 64 ? 4 : 2;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40;
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : 232;
};

struct TensorMaps {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap out;
};

// A work item with all that the other warps need to know of it.
template <int Rows>
struct Job {
  WorkItem item;
  Sequence sequence;
  int32_t tiles;  // 0 when the plan has ended. An item with no keys has one tile, wholly hidden.
  float sink;
  KeyRange row_keys[Rows];  // Rows past the item's end repeat its last one.
};

template <typename S>
struct Pipeline {
  using T = typename S::T;

  // Two jobs are in flight, so that one's first product overlaps the other's last.
  alignas(1024) T queries[2][S::kRows * S::kDim];
  T keys[S::kStages][kTileKeys * S::kDim];
  T values[S::kStages][kTileKeys * S::kDim];
  T output[S::kRows / kWarpRows][kWarpRows * S::kDim];
  Job<S::kRows> jobs[2];
  Ring<2> job_ring;
  Barrier queries_loaded[2];
  Barrier job_wanted;
  Ring<S::kStages> key_ring;
  Ring<S::kStages> value_ring;
  uint32_t first_ticket;

  __device__ __forceinline__ void Init() {
    job_ring.Init(32, S::kConsumers * kGroupThreads + 2);
    for (Barrier& barrier : queries_loaded) barrier.Init(1);
    job_wanted.Init(1);
    key_ring.Init(1, S::kRows / kWarpRows);
    value_ring.Init(1, S::kRows / kWarpRows);
    FenceForCopies();
  }

  __device__ __forceinline__ const Job<S::kRows>& AwaitJob(uint32_t index) {
    job_ring.AwaitFull(index);
    return jobs[index % 2];
  }
};

}  // namespace attnd::hopper
