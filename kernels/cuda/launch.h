// What a CUDA kernel is given, and how it describes itself to the runtime in device.h.
#pragma once

#include <cstdint>

#include <cuda_runtime_api.h>

#include "kernels/api/plan.h"
#include "kernels/api/problem.h"
#include "kernels/api/visibility.h"

namespace attnd::cuda {

// A problem, its tensors and its plan, passed by value. All pointers are to device memory.
struct Arguments {
  const void* q;
  const void* k;
  const void* v;
  void* out;
  float* lse;
  const uint8_t* masks;
  const float* sinks;         // May be null.
  const float* alibi_slopes;  // May be null.
  const Sequence* sequences;
  const WorkItem* items;
  // Grids are persistent. Block b starts with item b, and then takes item gridDim.x + tickets++.
  // The host cancels a launch by raising the count past the end of the plan.
  uint32_t* tickets;
  uint32_t item_count;
  int32_t q_heads;
  int32_t kv_heads;
  int32_t key_dim;
  int32_t value_dim;
  int32_t value_stride;
  float scale;
  float softcap;  // 0 when off.
  Visibility visibility;
};

struct KernelSpec {
  const char* name;
  bool (*runs_on)(const cudaDeviceProp& device);
  bool (*supports)(const Problem& problem);
  Tiling (*tiling)(const Problem& problem);
  // Enqueues the kernel. The plan has at least one item.
  cudaError_t (*launch)(const Problem& problem, const Arguments& arguments, int multiprocessors,
                        cudaStream_t stream);
};

}  // namespace attnd::cuda
