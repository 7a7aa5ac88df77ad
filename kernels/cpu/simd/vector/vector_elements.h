// Converts vectors between f32 and the stored types.
//
// Beyond what vector_math.h asks, `Isa` gives Halves (as many 16-bit lanes as Floats has), Shorts
// (twice as many, signed), FromF16, ToF16, and IntsAt and ShortsAt, which sign-extend bytes from
// memory.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "kernels/base/host_device.h"
#include "kernels/cpu/simd/micro_kernels.h"
#include "kernels/cpu/simd/vector/vector_math.h"
#include "kernels/cpu/simd/with_type.h"

namespace attnd::cpu {

template <typename Isa>
class VectorElements {
 public:
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kChunk = 2 * kLanes;

  struct Chunk {
    Floats first;
    Floats second;
  };

  // Reads a chunk in the form that StoredRows describes, which costs the fewest instructions.
  template <DType Type>
  ATTND_SHARED static Chunk Load(const char* from) {
    if constexpr (Type == DType::kF32) {
      return {Read<Floats>(from), Read<Floats>(from + sizeof(Floats))};
    } else if constexpr (Type == DType::kF16) {
      return {Isa::FromF16(Read<Halves>(from)), Isa::FromF16(Read<Halves>(from + sizeof(Halves)))};
    } else if constexpr (Type == DType::kBF16) {
      const Ints pairs = Read<Ints>(from);
      return {reinterpret_cast<Floats>(pairs << 16), reinterpret_cast<Floats>(pairs & ~0xffff)};
    } else if constexpr (Type == DType::kInt8) {
      return {__builtin_convertvector(Isa::IntsAt(from), Floats),
              __builtin_convertvector(Isa::IntsAt(from + kLanes), Floats)};
    } else {
      // Shifted, a code is an f16 whose top exponent bit is a copy of the sign. That bit must be 0,
      // or 1 for NaN, which is the only code from which adding 1 carries into it.
      const Shorts shifted = Isa::ShortsAt(from) << 7;
      const Shorts halves = shifted ^ ((shifted + 0x80) & 0x4000);
      const auto half = [&](auto lane) { return Math::Shuffle(halves, halves, lane); };
      return {Isa::FromF16(reinterpret_cast<Halves>(half([](int i) { return i; }))),
              Isa::FromF16(reinterpret_cast<Halves>(half([](int i) { return kLanes + i; })))};
    }
  }

  // Undoes Load's form, in a chunk or in a sum of multiples of chunks.
  template <DType Type>
  ATTND_SHARED static Chunk InOrder(Chunk chunk) {
    const auto [first, second] = chunk;
    if constexpr (Type == DType::kFp8) {
      return {first * kFp8Unit, second * kFp8Unit};
    } else if constexpr (Type == DType::kBF16) {
      return {
          Math::Shuffle(first, second, [](int i) { return i % 2 * kLanes + i / 2; }),
          Math::Shuffle(first, second, [](int i) { return i % 2 * kLanes + (kLanes + i) / 2; })};
    }
    return chunk;
  }

  // Stores a vector in a float type, rounded as StoreElement does.
  template <DType Type>
  ATTND_SHARED static void Store(Floats x, char* to) {
    if constexpr (Type == DType::kF32) {
      std::memcpy(to, &x, sizeof(x));
    } else if constexpr (Type == DType::kF16) {
      const Halves halves = Isa::ToF16(x);
      std::memcpy(to, &halves, sizeof(halves));
    } else {
      const Ints bits = IsNumber(x) ? reinterpret_cast<Ints>(x) : Ints{} + 0x7fc00000;
      const auto halves =
          __builtin_convertvector((bits + 0x7fff + ((bits >> 16) & 1)) >> 16, Halves);
      std::memcpy(to, &halves, sizeof(halves));
    }
  }

  static void Widen(DType type, const void* from, int count, float* to) {
    WithType(type, [=]<DType Type>() {
      ConvertRow<Type>(from, count, to, [](Chunk chunk) { return InOrder<Type>(chunk); });
    });
  }

  static void Dequantize(DType type, const void* from, int count, float scale, float* to) {
    DequantizeRow(type, from, count, scale, to, [](Chunk chunk) { return chunk; });
  }

  // Ties round away from zero. No carry leaves a NaN, unless the scale's payload is in it.
  static void DequantizeBf16(DType type, const void* from, int count, float scale, void* to) {
    DequantizeRow(type, from, count, __builtin_isnan(scale) ? __builtin_nanf("") : scale, to,
                  [](Chunk chunk) {
                    const auto rounded = [](Floats x) {
                      return reinterpret_cast<Shorts>(reinterpret_cast<Ints>(x) + 0x8000);
                    };
                    return UpperHalves(rounded(chunk.first), rounded(chunk.second),
                                       std::make_integer_sequence<int, kChunk>());
                  });
  }

  static void Narrow(DType type, const float* from, int count, void* to) {
    WithFloatType(type, [=]<DType Type>() {
      constexpr int kSize = SizeOf(Type);
      auto* bytes = static_cast<char*>(to);
      Floats x = {};
      int first = 0;
      for (; first + kLanes <= count; first += kLanes) {
        std::memcpy(&x, from + first, sizeof(x));
        Store<Type>(x, bytes + first * kSize);
      }
      if (first == count) return;
      char tail[kLanes * kSize];
      std::memcpy(&x, from + first, (count - first) * sizeof(float));
      Store<Type>(x, tail);
      std::memcpy(bytes + first * kSize, tail, (count - first) * kSize);
    });
  }

  static void Quantize(DType type, const float* from, int count, float scale, void* to) {
    const auto quantize = [&](int first, int lanes) {
      Floats x = {};
      std::memcpy(&x, from + first, lanes * sizeof(float));
      const Ints codes = type == DType::kFp8 ? Fp8Codes(x / scale) : Int8Codes(x / scale);
      for (int i = 0; i < lanes; ++i) static_cast<uint8_t*>(to)[first + i] = codes[i];
    };
    int first = 0;
    for (; first + kLanes <= count; first += kLanes) quantize(first, kLanes);
    if (first < count) quantize(first, count - first);
  }

 private:
  using Ints = typename Isa::Ints;
  using Halves = typename Isa::Halves;
  using Shorts = typename Isa::Shorts;
  using Math = VectorMath<Isa>;

  template <typename Vector>
  ATTND_SHARED static Vector Read(const char* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof(vector));
    return vector;
  }

  template <int... Lane>
  ATTND_SHARED static Shorts UpperHalves(Shorts a, Shorts b, std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(a, b, (2 * Lane + 1)...);
  }

  // Stores convert(chunk) for each chunk of the row, as Load gives it.
  template <DType Type, typename Convert>
  ATTND_SHARED static void ConvertRow(const void* row, int count, void* target, Convert convert) {
    constexpr int kBytes = kChunk * SizeOf(Type);
    using Converted = decltype(convert(Chunk()));
    const auto* from = static_cast<const char*>(row);
    auto* to = static_cast<char*>(target);
    for (; count >= kChunk; count -= kChunk, from += kBytes, to += sizeof(Converted)) {
      Write(convert(Load<Type>(from)), to);
    }
    if (count == 0) return;
    char tail[kBytes] = {};
    std::memcpy(tail, from, count * SizeOf(Type));
    const Converted converted = convert(Load<Type>(tail));
    std::memcpy(to, &converted, count * sizeof(Converted) / kChunk);
  }

  ATTND_SHARED static void Write(Shorts shorts, char* to) {
    std::memcpy(to, &shorts, sizeof(shorts));
  }
  ATTND_SHARED static void Write(Chunk chunk, char* to) {
    Store<DType::kF32>(chunk.first, to);
    Store<DType::kF32>(chunk.second, to + sizeof(Floats));
  }

  template <typename Finish>
  ATTND_SHARED static void DequantizeRow(DType type, const void* from, int count, float scale,
                                         void* to, Finish finish) {
    // This cannot overflow, since the scale times 448 is an element.
    const float factor = type == DType::kFp8 ? scale * kFp8Unit : scale;
    const auto convert = [=](Chunk chunk) {
      return finish(Chunk{chunk.first * factor, chunk.second * factor});
    };
    if (type == DType::kFp8) return ConvertRow<DType::kFp8>(from, count, to, convert);
    ConvertRow<DType::kInt8>(from, count, to, convert);
  }

  // In these two, adding a power of two rounds to the step wanted, and leaves the code in the low
  // bits.
  static Ints Fp8Codes(Floats x) {
    const Floats magnitude = Math::Abs(x) < 448 ? Math::Abs(x) : Math::Splat(448);
    const auto bits = reinterpret_cast<Ints>(magnitude);
    const Ints normal = ((bits + 0x7ffff + ((bits >> 20) & 1)) >> 20) - (120 << 3);
    const Ints code = magnitude < 0x1p-6F ? reinterpret_cast<Ints>(magnitude + 0x1p14F) : normal;
    return IsNumber(x) ? code | ((reinterpret_cast<Ints>(x) >> 24) & 0x80) : Ints{} + 0x7f;
  }

  static Ints Int8Codes(Floats x) {
    const Floats bounded = Math::Max(x < 127 ? x : Math::Splat(127), Math::Splat(-128));
    return IsNumber(x) & reinterpret_cast<Ints>(bounded + 0x1.8p23F);
  }

  static Ints IsNumber(Floats x) { return (reinterpret_cast<Ints>(x) & 0x7fffffff) <= 0x7f800000; }
};

}  // namespace attnd::cpu
