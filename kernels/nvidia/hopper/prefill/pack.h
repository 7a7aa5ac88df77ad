// The pass that fills Arguments::packed before the fp8 kernel runs.
#pragma once

#include <cstdint>

#include "kernels/nvidia/common/launch.h"

namespace attnd::hopper {

// 128 keys of one head in e4m3, swizzled as shared memory needs them. Keys that no query sees are
// 0.
struct alignas(128) Fp8Tile {
  static constexpr int kDim = 128;
  uint8_t keys[cuda::Packed::kKeys * kDim];
  // Transposed, since fp8 products cannot transpose. Within each 16, the keys are in the order in
  // which a quad holds their probabilities: 0 1 8 9, 2 3 10 11, and so on.
  uint8_t values[kDim * cuda::Packed::kKeys];
  float2 scales;  // An element of K or V is what is stored times this.
};

ATTND_SHARED Fp8Tile& Fp8TileOf(const cuda::Arguments& arguments, int32_t tile, int32_t head) {
  return reinterpret_cast<Fp8Tile*>(
      arguments.packed.data)[int64_t{head} * arguments.packed.count + tile];
}

cudaError_t LaunchPackFp8(const cuda::Arguments& arguments, cudaStream_t stream);

}  // namespace attnd::hopper
