// The exponential and tanh on SVE vectors. Neither divides: A64FX's FDIV is not pipelined.
#pragma once

#include "kernels/cpu/a64fx/sve_vectors.h"

namespace attnd::a64fx::sve {

// Replaces each x <= 0 by e^x. Within f32's normal range the relative error is under 5e-7. Results
// below it are too small, and 0 from -88.03 down. NaN stays NaN.
//
// With x = (n / 64) ln 2 + r, FEXPA looks 2^(n / 64) up. Then |r| <= ln 2 / 128, and three terms of
// e^r's series are enough. That is a chain of about 60 cycles on A64FX, whose out-of-order window
// is too short to overlap it with the next chain, so each stage is written for all of the vectors.
template <int Count>
ATTND_SHARED void Exp(Registers<Count> x) {
  constexpr float kLog2E = 1.442695041F;
  constexpr float kLn2 = 0.6931471806F;
  // Here n / 64 is -127, for which FEXPA gives 0.
  constexpr float kLeastExponent = -127 * kLn2;
  // Adding this rounds to 64ths, and leaves FEXPA's biased exponent and index in the low 14 bits.
  constexpr float kRounder = 0x1.8p17F + 127;
  Registers<2 * Count>::Zeroed([&](auto more) {
    const auto power = [&](int i) -> Floats& { return more[i]; };
    const auto term = [&](int i) -> Floats& { return more[Count + i]; };
    x.Each([&](int i) { x[i] = svmax_x(All(), x[i], kLeastExponent); });
    x.Each([&](int i) { power(i) = svmla_x(All(), Splat(kRounder), x[i], kLog2E); });
    x.Each([&](int i) { term(i) = svsub_x(All(), power(i), kRounder); });
    x.Each([&](int i) { power(i) = svexpa(svreinterpret_u32(power(i))); });
    x.Each([&](int i) { x[i] = svmls_x(All(), x[i], term(i), kLn2); });
    x.Each([&](int i) { term(i) = svmad_x(All(), x[i], Splat(0.5F), 1); });
    x.Each([&](int i) { x[i] = svmad_x(All(), x[i], term(i), 1); });
    x.Each([&](int i) { x[i] = svmul_x(All(), x[i], power(i)); });
  });
}

ATTND_SHARED Floats Exp(Floats x) {
  Exp(Registers<1>(&x));
  return x;
}

// Each of Newton's steps doubles the estimate's 8 bits.
ATTND_SHARED Floats Reciprocal(Floats x) {
  const Floats first = svrecpe(x);
  const Floats second = svmul_x(All(), first, svrecps(x, first));
  return svmul_x(All(), second, svrecps(x, second));
}

// cap tanh(score / cap), given 1 / cap. Near 0, where the quotient mostly lies, 1 - e^-2x would
// lose its relative precision, so the series of tanh(x) / x serves there.
ATTND_SHARED Floats Softcap(Floats score, float cap, float inverse) {
  constexpr float kSeriesEnd = 0.3F;
  const Floats x = svmul_x(All(), svabs_x(All(), score), inverse);
  const Floats square = svmul_x(All(), x, x);
  Floats series = svmad_x(All(), square, Splat(62.0F / 2835), -17.0F / 315);
  series = svmad_x(All(), series, square, 2.0F / 15);
  series = svmad_x(All(), series, square, -1.0F / 3);
  series = svmad_x(All(), series, square, 1);
  const Floats power = Exp(svmul_x(All(), x, -2));
  const Floats tanh =
      svmul_x(All(), svsubr_x(All(), power, 1), Reciprocal(svadd_x(All(), power, 1)));
  const Floats far = svmul_x(All(), tanh, svsel(svcmplt(All(), score, 0), Splat(-cap), Splat(cap)));
  return svsel(svcmplt(All(), x, kSeriesEnd), svmul_x(All(), score, series), far);
}

}  // namespace attnd::a64fx::sve
