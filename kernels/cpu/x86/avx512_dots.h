// The VNNI and AVX-512 BF16 forms of cpu::VectorDots, whose sums stay in vector registers.
//
// `Dots` gives the instruction, as Add(sums, a, b), and the type of its Sums. In int8, a's bytes
// are unsigned and b's signed. The tests give a model of it.
#pragma once

#include <cstring>
#include <type_traits>

#include "kernels/cpu/simd/vector/stored_pairs.h"
#include "kernels/cpu/simd/vector/vector_dots.h"
#include "kernels/cpu/x86/dot_vectors.h"

namespace attnd::x86 {

// 24 dot products for 10 loads.
template <typename Dots>
struct Avx512Dots : Dots, DotVectors<Avx512Dots<Dots>>, cpu::RegisterTiles<Avx512Dots<Dots>> {
  using Ints = typename DotVectors<Avx512Dots>::Ints;
  using Sums = typename Dots::Sums;
  static constexpr bool kInt8 = std::is_same_v<Sums, Ints>;
  static constexpr bool kBiasedRight = kInt8;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;
  static constexpr int kColumns = kVectors * cpu::kDotLanes;

  template <bool Probabilities, typename Finish>
  ATTND_SHARED static void MultiplyTile(const cpu::DotProduct& product, int first, int column,
                                        Finish& finish) {
    const char* left = product.left + first * product.left_pitch;
    const auto* right =
        reinterpret_cast<const Ints*>(product.right + column / kColumns * product.panel_pitch);
    Sums sums[kRows * kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = Sums{};
      if constexpr (kBiasedRight && !Probabilities) sums[i] += product.starts[first + i / kVectors];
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
  return cpu::VectorDots<Avx512Dots<Dots>>::Table(
      name, {.step_keys = 128, .band_rows = 48, .item_bytes = 512 << 10});
}

template <typename Dots>
cpu::DotKernels Avx512Bf16Table(const char* name) {
  using Form = Avx512Dots<Dots>;
  return cpu::VectorDots<Form>::Table(
      name, {.step_keys = 128, .band_rows = 48, .item_bytes = 512 << 10, .decode_rows = 64},
      {.add_stored = cpu::StoredPairs<Form>::AddProduct});
}

}  // namespace attnd::x86
