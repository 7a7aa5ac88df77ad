// Vectors of four floats, which every processor's baseline has.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "kernels/api/problem.h"
#include "kernels/base/host_device.h"

namespace attnd::cpu {

// Rows are transposed into a panel and out of it this many at a time.
constexpr int kQuad = 4;
using Quad = float __attribute__((vector_size(kQuad * sizeof(float))));
using QuadRows = std::array<float, size_t{kQuad} * kMaxHeadDim>;

ATTND_SHARED void TransposeQuad(const float* from, int64_t from_pitch, float* to,
                                int64_t to_pitch) {
  std::array<Quad, kQuad> rows;
  for (int i = 0; i < kQuad; ++i) std::memcpy(&rows[i], from + i * from_pitch, sizeof(Quad));
  for (int round = 0; round < 2; ++round) {
    rows = {__builtin_shufflevector(rows[0], rows[2], 0, 4, 1, 5),
            __builtin_shufflevector(rows[0], rows[2], 2, 6, 3, 7),
            __builtin_shufflevector(rows[1], rows[3], 0, 4, 1, 5),
            __builtin_shufflevector(rows[1], rows[3], 2, 6, 3, 7)};
  }
  for (int i = 0; i < kQuad; ++i) std::memcpy(to + i * to_pitch, &rows[i], sizeof(Quad));
}

}  // namespace attnd::cpu
