// Where an item's K and V lie.
#pragma once

#include "kernels/nvidia/hopper/wide/block.cuh"

namespace attnd::hopper::wide {

struct Source {
  __device__ Source(const cuda::Arguments& arguments, const Job& job)
      : arguments(arguments), job(job), cache(cuda::Uniform(job.sequence.cache)) {}

  __device__ const char* Vectors(bool values) const {
    return static_cast<const char*>(values ? arguments.caches[cache].v : arguments.caches[cache].k);
  }
  __device__ uint32_t Dim(bool values) const {
    return values ? arguments.value_dim : arguments.key_dim;
  }

  __device__ const float* Scales(bool values) const {
    return values ? arguments.caches[cache].v_scales : arguments.caches[cache].k_scales;
  }

  // `place` counts from the item's first. Those past its end, which no row sees, repeat its last.
  __device__ int32_t KeyAt(int32_t place) const {
    place = min(job.item.keys.begin + place, job.item.keys.end - 1);
    return arguments.lists.keys == nullptr ? place : __ldcg(job.list + place);
  }
  __device__ uint32_t VectorOf(int32_t key) const {
    return arguments.layout.VectorOf(job.sequence, key, job.item.kv_head);
  }

  // Whether L2 need not keep the keys. Two blocks that read the same ones stay in step.
  __device__ bool IsReadOnce() const {
    return int64_t{job.sequence.queries} * arguments.q_heads <=
           2 * kRows * arguments.layout.kv_heads;
  }

  const cuda::Arguments& arguments;
  const Job& job;
  const int cache;
};

// Whether that many vectors follow one another. Lane i has the number of vector i % Count.
template <int Count>
__device__ __forceinline__ bool LieTogether(uint32_t own) {
  return __all_sync(cuda::kWholeWarp, own == cuda::Uniform(own) + cuda::LaneIndex() % Count);
}

}  // namespace attnd::hopper::wide
