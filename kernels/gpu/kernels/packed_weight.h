// How a weight lies in a GPU's memory.
#pragma once

#include <cstdint>

#include "kernels/api/dtype.h"
#include "kernels/api/plan.h"
#include "kernels/base/host_device.h"

namespace attnd::gpu {

// A slab holds 128 bytes of each output's inputs, so a tile of any width reads one run of bytes a
// step, and the tiles together read the weight from front to back. Within those 128 bytes the
// 16-byte chunks are swizzled, so a plain copy into shared memory is free of bank conflicts. Both
// sizes are padded with zeros.
struct PackedWeight {
  static constexpr int kRowBytes = 128;
  static constexpr int kChunkBytes = 16;
  static constexpr int kOutputStep = 64;

  const char* data;   // [slabs, rows, kRowBytes]
  const float* bias;  // [rows], or null.
  int32_t slabs;
  int32_t rows;  // The outputs, rounded up to kOutputStep.

  ATTND_SHARED int64_t RowOffset(int32_t slab, int32_t output) const {
    return (int64_t{slab} * rows + output) * kRowBytes;
  }
  // Where in an output's row its chunk `chunk` lies.
  static ATTND_SHARED int ChunkOffset(int32_t output, int chunk) {
    return (chunk ^ (output % 8)) * kChunkBytes;
  }
};

}  // namespace attnd::gpu
