// Arithmetic on the compiler's vector types.
//
// `Isa` names the types Floats and Ints, and their kLanes. It must be private to its source file,
// so that code built for one instruction set is never linked in place of another's.
#pragma once

#include <cstdint>
#include <utility>

#include "kernels/base/host_device.h"

namespace attnd::cpu {

template <typename Isa>
struct VectorMath {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;

  static Floats Splat(float x) { return x - Floats{}; }
  static Floats Max(Floats a, Floats b) { return a > b ? a : b; }
  static Floats Abs(Floats x) { return x < 0 ? -x : x; }

  // Makes kLanes lanes. Lane i is lane Source()(i) of a and b laid end to end.
  template <typename Vector, typename Source>
  ATTND_SHARED static auto Shuffle(Vector a, Vector b, Source /*source*/) {
    return ShuffleLanes<Source>(a, b, std::make_integer_sequence<int, Isa::kLanes>());
  }

  // e^x for x <= 0. The relative error is under 3e-7 + 1e-7 |x|. Results below f32's normal range
  // are 0, and NaN stays NaN.
  static Floats Exp(Floats x) {
    const Power power = PowerOf(x);
    return x < kLeastExponent ? Floats{} : power.whole * power.rest + power.whole;
  }

  // Keeps its relative precision near 0, where softcap's arguments mostly lie.
  static Floats Tanh(Floats x) {
    const Floats exponent = -2 * Abs(x);
    const Power power = PowerOf(exponent < kLeastExponent ? Splat(kLeastExponent) : exponent);
    const Floats expm1 = power.whole * power.rest + (power.whole - 1);
    const Floats magnitude = -expm1 / (expm1 + 2);
    return x < 0 ? -magnitude : magnitude;
  }

 private:
  static constexpr float kLeastExponent = -87;

  template <typename Source, typename Vector, int... Lane>
  ATTND_SHARED static auto ShuffleLanes(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(a, b, Source()(Lane)...);
  }

  // e^x = whole (1 + rest), where `whole` is a power of two.
  struct Power {
    Floats whole;
    Floats rest;
  };

  static Power PowerOf(Floats x) {
    constexpr float kLog2E = 1.442695041F;
    // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
    constexpr float kRounder = 0x1.8p23F + 127;
    const Floats rounded = x * kLog2E + kRounder;
    const Floats fraction = x * kLog2E - (rounded - kRounder);
    // The series of 2^f - 1, whose terms are (f ln 2)^n / n!.
    Floats series = fraction * 1.540353039e-4F + 1.333355815e-3F;
    series = series * fraction + 9.618129108e-3F;
    series = series * fraction + 5.550410866e-2F;
    series = series * fraction + 2.402265070e-1F;
    series = series * fraction + 6.931471806e-1F;
    return {reinterpret_cast<Floats>(reinterpret_cast<Ints>(rounded) << 23), series * fraction};
  }
};

}  // namespace attnd::cpu
