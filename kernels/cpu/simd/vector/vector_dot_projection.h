// Makes DotProjectionKernels from one instruction set's product. vector_dots.h says what `Form`
// gives.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/cpu/simd/prefetch.h"
#include "kernels/cpu/simd/vector/dot_packing.h"

namespace attnd::cpu {

template <typename Form>
class VectorDotProjection {
 public:
  static DotProjectionKernels Table() {
    return {.pack_columns = PackColumns, .add_product = AddProduct};
  }

 private:
  using Floats = typename Form::Floats;
  using Ints = typename Form::Ints;
  using Shorts = int16_t __attribute__((vector_size(kDotLanes * kGroupBytes)));
  using Packing = DotPacking<Form>;
  static constexpr int kVectors = kPackedOutputs / kDotLanes;
  static constexpr int kGroupInputs = Form::kInt8 ? 4 : 2;
  static constexpr float kLevels = 127;
  // Adding this rounds a code, and leaves it plus 128 in the low byte. The next two bytes are 0.
  static constexpr float kRounder = 0x1p23F + 128;
  // Takes away the rounder's exponent, and the 128s where the product has no use for them.
  static constexpr auto kExcess =
      static_cast<int32_t>(0x4b000000U ^ (Form::kBiasedRight ? 0 : 0x80808080U));

  static void PackColumns(const StoredColumns& from, int groups, char* to, float* scales) {
    if constexpr (Form::kInt8) {
      if (from.type == DType::kF32) return Pack<DType::kF32>(from, groups, to, scales);
      if (from.type == DType::kF16) return Pack<DType::kF16>(from, groups, to, scales);
    }
    Pack<DType::kBF16>(from, groups, to, scales);
  }

  ATTND_SHARED static const char* InputAt(const StoredColumns& from, unsigned input) {
    return from.blocks[input / kBlockInputs] + input % kBlockInputs * from.pitch;
  }

  // Gives each output's scale and its inverse. The magnitudes are compared as they are stored.
  template <DType Type>
  ATTND_SHARED static void FindScales(const StoredColumns& from, float* scales,
                                      Floats (&inverses)[kVectors]) {
    using Bits = std::conditional_t<Type == DType::kF32, Ints, Shorts>;
    constexpr int kStored = Type == DType::kF32 ? kVectors : kVectors / 2;
    constexpr int kMagnitude = Type == DType::kF32 ? 0x7fffffff : 0x7fff;
    Bits largest[kStored] = {};
    for (int first = 0; first < from.depth; first += kBlockInputs) {
      const char* line = InputAt(from, first);
      const int count = from.depth - first < kBlockInputs ? from.depth - first : kBlockInputs;
#pragma GCC unroll 4
      for (int input = 0; input < count; ++input, line += from.pitch) {
        for (int i = 0; i < kStored; ++i) {
          Bits bits;
          std::memcpy(&bits, line + i * sizeof(bits), sizeof(bits));
          bits &= kMagnitude;
          largest[i] = bits > largest[i] ? bits : largest[i];
        }
      }
    }
    for (int i = 0; i < kVectors; ++i) {
      const Floats top = VectorOf<Type>(reinterpret_cast<const char*>(largest), i);
      const Floats range = Packing::RangeOf(Packing::MagnitudeOf(top));
      inverses[i] = kLevels / range;
      // The least range would make the scaled sums of padding denormal, which is slow.
      reinterpret_cast<Floats*>(scales)[i] = top == 0 ? top : range * (1 / kLevels);
    }
  }

  template <DType Type>
  ATTND_SHARED static Floats VectorOf(const char* line, int index) {
    return Form::template Widen<Type>(line + index * kDotLanes * SizeOf(Type));
  }

  // Only the first `count` inputs are read.
  template <DType Type>
  ATTND_SHARED static void PackGroup(const char* line, int64_t pitch, int count,
                                     const Floats (&inverses)[kVectors], Ints* to) {
#pragma GCC unroll 2
    for (int i = 0; i < kVectors; ++i) {
      Ints group = Ints{} + (Form::kInt8 ? kExcess : 0);
#pragma GCC unroll 4
      for (int input = 0; input < kGroupInputs; ++input) {
        const Floats x = input < count ? VectorOf<Type>(line + input * pitch, i) : Floats{};
        if constexpr (Form::kInt8) {
          group ^= reinterpret_cast<Ints>(x * inverses[i] + kRounder) << 8 * input;
        } else {
          const auto bits = reinterpret_cast<Ints>(x);
          group |= input == 0 ? (bits >> 16) & 0xffff : bits;
        }
      }
      to[i] = group;
    }
  }

  template <DType Type>
  static void Pack(const StoredColumns from, int groups, char* to, float* scales) {
    constexpr int kPitch = Form::kColumns / kDotLanes;
    constexpr int kTurnGroups = 4;
    Floats inverses[kVectors] = {};
    if constexpr (Form::kInt8) FindScales<Type>(from, scales, inverses);
    auto* const packed = reinterpret_cast<Ints*>(to);
    const int whole = from.depth / kGroupInputs;
    Prefetcher prefetcher(from.ahead, whole / kTurnGroups + 1);
    for (int group = 0; group < whole; ++group) {
      if (group % kTurnGroups == 0) prefetcher.Turn();
      PackGroup<Type>(InputAt(from, group * kGroupInputs), from.pitch, kGroupInputs, inverses,
                      packed + group * kPitch);
    }
    for (int group = whole; group < groups; ++group) {
      PackGroup<Type>(InputAt(from, whole * kGroupInputs), from.pitch,
                      from.depth - group * kGroupInputs, inverses, packed + group * kPitch);
    }
  }

  // Each vector of sums prefetches its share of the same row of the next left operand.
  static void AddProduct(const DotProduct& product, const ScaledSums& to) {
    const int64_t left_pitch = product.left_pitch;
    const int64_t share = left_pitch / product.columns;
    Form::template Multiply<false>(product, [=](int token, int output, auto sums) {
      __builtin_prefetch(to.next_left + token * left_pitch + output * share, 0, kIntoL2);
      Floats& total = *reinterpret_cast<Floats*>(to.sums + token * to.pitch + output);
      if constexpr (Form::kInt8) {
        // The scales are multiplied together first, since either could overflow when multiplied by
        // the sum, even where the result fits.
        const Floats scales = *reinterpret_cast<const Floats*>(to.output_scales + output);
        total += __builtin_convertvector(sums, Floats) * (scales * to.token_scales[token]);
      } else {
        total += sums;
      }
    });
  }
};

}  // namespace attnd::cpu
