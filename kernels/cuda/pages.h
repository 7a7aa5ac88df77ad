// The kernels that write and move pages.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.h"

namespace attnd::cuda {

// Rows of K and V in Arguments::dtype. `v` is null when V lies in K.
struct NewTokens {
  const void* k;
  const void* v;
  const Slot* slots;
  int64_t count;
};

// Stores at least one token in the caches that `arguments` describes.
cudaError_t LaunchAppend(const Arguments& arguments, const NewTokens& tokens, cudaStream_t stream);

// Block i is at list[i], or with no list at first + i * bytes.
struct Blocks {
  void* const* list = nullptr;
  void* first = nullptr;
};

// Copies at least one block, of any size and alignment.
cudaError_t LaunchCopy(Blocks targets, Blocks sources, int64_t count, int64_t bytes,
                       cudaStream_t stream);

}  // namespace attnd::cuda
