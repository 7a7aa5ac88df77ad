// The VNNI form of cpu::VectorDots.
//
// `Dots` gives the instruction, as Add(sums, unsigned_bytes, signed_bytes). The tests give a model
// of it.
#pragma once

#include <cstring>

#include "kernels/cpu/simd/vector/vector_dots.h"
#include "kernels/cpu/x86/dot_vectors.h"

namespace attnd::x86 {

// 24 dot products for 10 loads. One operand of each must be unsigned.
template <typename Dots>
struct Vnni : DotVectors<Vnni<Dots>>, cpu::RegisterTiles<Vnni<Dots>> {
  using Ints = typename DotVectors<Vnni>::Ints;
  static constexpr bool kInt8 = true;
  static constexpr bool kBiasedRight = true;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;
  static constexpr int kColumns = kVectors * cpu::kDotLanes;

  template <bool Probabilities, typename Finish>
  ATTND_SHARED static void MultiplyTile(const cpu::DotProduct& product, int first, int column,
                                        Finish& finish) {
    const char* left = product.left + first * product.left_pitch;
    const auto* right =
        reinterpret_cast<const Ints*>(product.right + column / kColumns * product.panel_pitch);
    Ints sums[kRows * kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = Ints{} + (Probabilities ? 0 : product.starts[first + i / kVectors]);
    }
    int groups = product.groups;
    do {
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kVectors; ++i) {
        int32_t group = 0;
        std::memcpy(&group, left + i / kVectors * product.left_pitch, sizeof(group));
        const Ints row = Ints{} + group;
        Probabilities ? Dots::Add(sums[i], row, right[i % kVectors])
                      : Dots::Add(sums[i], right[i % kVectors], row);
      }
      left += cpu::kGroupBytes;
      right += kVectors;
    } while (--groups > 0);
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      finish(first + i / kVectors, column + i % kVectors * cpu::kDotLanes, sums[i]);
    }
  }
};

template <typename Dots>
cpu::DotKernels VnniTable(const char* name) {
  return cpu::VectorDots<Vnni<Dots>>::Table(
      name, {.step_keys = 128, .band_rows = 48, .item_bytes = 512 << 10});
}

}  // namespace attnd::x86
