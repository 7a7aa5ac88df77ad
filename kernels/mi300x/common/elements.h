// The element types on the device, and conversions between them.
//
// gfx942 converts neither to bf16 nor from OCP e4m3: its fp8 instructions are for FNUZ, which has
// another bias, another NaN and no -0. Both are done with integer arithmetic.
#pragma once

#include <cmath>
#include <type_traits>

#include "kernels/api/dtype.h"
#include "kernels/mi300x/common/wave.h"

namespace attnd::mi300x {

using Half = _Float16;
using Halves = Half __attribute__((vector_size(8)));

struct BFloat {
  BFloat() = default;
  // Rounds to nearest, ties to even.
  ATTND_DEVICE explicit BFloat(float value) {
    const auto wide = BitCast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16) % 2) >> 16;
  }
  ATTND_DEVICE explicit operator float() const { return BitCast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

// Returns body(a value of the type that `dtype` names).
template <typename Body>
auto WithHalfType(DType dtype, Body body) {
  return dtype == DType::kF16 ? body(Half()) : body(BFloat());
}

template <typename Body>
auto WithType(DType dtype, Body body) {
  return dtype == DType::kF32 ? body(float()) : WithHalfType(dtype, body);
}

// Four elements, which is what a lane gives to one matrix product.
template <typename T>
using Four = std::conditional_t<sizeof(T) == 4, Chunk, HalfChunk>;

// Rounds to nearest, except in bf16, where it adds `bias` to the bits that it then drops.
template <typename T>
ATTND_DEVICE Four<T> Narrow(Floats values, Chunk bias = Chunk{}) {
  if constexpr (std::is_same_v<T, BFloat>) {
    const Chunk bits = BitCast<Chunk>(values) + bias;
    return HalfChunk{PickBytes(bits[1], bits[0], 0x07060302),
                     PickBytes(bits[3], bits[2], 0x07060302)};
  } else {
    const T elements[4] = {T(values[0]), T(values[1]), T(values[2]), T(values[3])};
    return BitCast<Four<T>>(elements);
  }
}

// Rounds to nearest in 1.5 instructions an element. bf16's ties go up, and a NaN with every bit set
// is lost. Among probabilities, that still reaches the row's sum.
template <typename T>
ATTND_DEVICE Four<T> RoundQuickly(Floats values) {
  return Narrow<T>(values, Chunk{} + 0x8000);
}

// Rounds to nearest and saturates. NaN stays NaN in fp8, and is 0 in int8.
ATTND_DEVICE uint8_t Quantize(DType type, float value) {
  if (value != value) return type == DType::kFp8 ? 0x7f : 0;
  if (type == DType::kInt8) return static_cast<int>(rintf(fmaxf(fminf(value, 127), -128)));
  // Adding 2^20 times its leading bit leaves a number three bits of fraction.
  const float size = fminf(fabsf(value), 448);
  const float shift =
      BitCast<float>(BitCast<uint32_t>(fmaxf(size, 0x1p-6F)) & 0x7f800000) * 0x1p20F;
  const auto half = static_cast<Half>((size + shift - shift) / 256);
  return BitCast<uint16_t>(half) >> 7 | (BitCast<uint32_t>(value) >> 24 & 0x80);
}

// An e4m3 code under one more bit of exponent is the f16 of its value / 256, subnormals included.
// That bit is set for NaN alone.
ATTND_DEVICE Floats WidenFp8(uint32_t codes) {
  constexpr uint32_t kTopBits = 0x80808080;
  const uint32_t sizes = codes & ~kTopBits;
  const uint32_t fields = sizes | ((sizes + 0x01010101) & kTopBits);
  const uint32_t high = (codes & kTopBits) | (fields >> 1 & ~kTopBits);
  const uint32_t low = fields << 7 & kTopBits;
  const auto halves = BitCast<Halves>(
      HalfChunk{PickBytes(high, low, 0x05010400), PickBytes(high, low, 0x07030602)});
  return __builtin_convertvector(halves, Floats) * 256;
}

ATTND_DEVICE Floats WidenInt8(uint32_t codes) {
  const auto at = [&](int i) -> float { return static_cast<int8_t>(codes >> 8 * i); };
  return Floats{at(0), at(1), at(2), at(3)};
}

// The quantized elements that fill a chunk of T.
template <typename T>
using Codes = std::conditional_t<sizeof(T) == 4, uint32_t, HalfChunk>;

// Each four values pass through narrow(values), which gives a Four<T>.
template <typename T, typename ToFour>
ATTND_DEVICE Chunk WidenBy(DType stored, Codes<T> codes, ToFour narrow) {
  const auto all = [&](auto widen) {
    if constexpr (sizeof(T) == 4) {
      return narrow(widen(codes));
    } else {
      const HalfChunk halves[2] = {narrow(widen(codes[0])), narrow(widen(codes[1]))};
      return BitCast<Chunk>(halves);
    }
  };
  return stored == DType::kFp8 ? all(WidenFp8) : all(WidenInt8);
}

// Every type holds every code's value exactly.
template <typename T>
ATTND_DEVICE Chunk Widen(DType stored, Codes<T> codes) {
  return WidenBy<T>(stored, codes, [](Floats values) { return Narrow<T>(values); });
}

template <typename T>
ATTND_DEVICE Chunk Widen(DType stored, Codes<T> codes, float scale) {
  return WidenBy<T>(stored, codes, [=](Floats values) { return RoundQuickly<T>(values * scale); });
}

template <int Bytes>
using Bits =
    std::conditional_t<Bytes == 1, uint8_t, std::conditional_t<Bytes == 2, uint16_t, uint32_t>>;

// Loads as many elements as a Run holds from any address. Those from `count` on are zeros, and are
// not read.
template <typename Run, typename Element>
ATTND_DEVICE Run LoadPadded(const Element* from, int count) {
  constexpr int kCount = sizeof(Run) / sizeof(Element);
  if (count >= kCount && reinterpret_cast<uintptr_t>(from) % sizeof(Run) == 0) {
    return Load<Run>(from);
  }
  Bits<sizeof(Element)> elements[kCount] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < count) elements[i] = Load<Bits<sizeof(Element)>>(from + i);
  }
  return BitCast<Run>(elements);
}

// Rounds and stores four columns of a dense matrix's row, or those of them that are in its `width`.
// `column` is a multiple of 4. `Ragged` is for widths that may not be.
template <bool Ragged, typename T>
ATTND_DEVICE void StoreColumns(T* row, int column, int width, Floats values) {
  const T elements[4] = {T(values[0]), T(values[1]), T(values[2]), T(values[3])};
  if (!Ragged || width % 4 == 0) {
    if (column < width) Store(row + column, BitCast<Four<T>>(elements));
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i < width) Store(row + column + i, elements[i]);
  }
}

}  // namespace attnd::mi300x
