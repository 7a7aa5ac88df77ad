// Prefill's two products. A step is 24 multiply-adds for 11 loads, so on A64FX the arithmetic takes
// 12 cycles and the two load pipes half of that. A panel's Q is 24 KiB at D = 128, and stays in L1.
#include "kernels/cpu/a64fx/sve_kernels.h"
#include "kernels/cpu/a64fx/sve_vectors.h"
#include "kernels/cpu/simd/prefetch.h"
#include "kernels/cpu/simd/with_type.h"

namespace attnd::a64fx::sve {
namespace {

// Adds scalar(line) * the `step`th line from `lines` on to each line of sums.
template <int Width, typename Scalar>
void AddStep(Registers<kStrip * Width> sums, Scalar scalar, const float* lines, int step) {
  sums.Each([&](int at) {
    AddProduct(sums[at], Splat(scalar(at / Width)), Load(lines, step * Width + at % Width));
  });
}

// LD1RW has no index register, so each key has a pointer, which moves once in a round of steps.
template <int Width>
void ScoreStrip(const float* first_key, cpu::FloatRows shape, const float* queries, float scale,
                float* scores) {
  constexpr int kRound = 2;
  const float* keys[kStrip];
#pragma GCC unroll 8
  for (int key = 0; key < kStrip; ++key) keys[key] = first_key + key * shape.pitch;
  Registers<kStrip * Width>::Zeroed([&](auto sums) {
    const auto add = [&](int step) {
      AddStep<Width>(sums, [&](int key) { return keys[key][step]; }, queries, step);
    };
    for (int rounds = shape.dim / kRound; rounds > 0; --rounds) {
      add(0);
      add(1);
      queries += kRound * Width * Lanes();
#pragma GCC unroll 8
      for (const float*& key : keys) key = Opaque(key + kRound);
    }
    if (shape.dim % kRound != 0) add(0);
    sums.Each([&](int at) { Store(scores, at, svmul_x(All(), sums[at], scale)); });
  });
}

// A tile's sum starts from zero, so rounding errors grow with the tiles and not with the keys.
template <int Width>
void AccumulateStrip(const cpu::Panel& panel, cpu::FloatRows values, int d) {
  Registers<kStrip * Width>::Zeroed([&](auto sums) {
    const float* value = values.data + d;
    const float* probabilities = panel.scores;
    for (int key = 0; key < values.count; ++key) {
      AddStep<Width>(sums, [&](int line) { return value[line]; }, probabilities, 0);
      value += values.pitch;
      probabilities += Width * Lanes();
    }
    float* output = panel.output + d * Width * Lanes();
    Registers<Width>::Zeroed([&](auto decay) {
      decay.Each([&](int i) { decay[i] = Load(panel.decay, i); });
      sums.Each([&](int at) {
        Store(output, at, svmla_x(All(), sums[at], Load(output, at), decay[at % Width]));
      });
    });
  });
}

}  // namespace

[[gnu::flatten]] void Score(const cpu::Panel& panel, cpu::FloatRows keys, float scale) {
  cpu::WithCount<kPanelVectors>(panel.vectors, [&]<int Width>() {
    for (int key = 0; key < keys.count; key += kStrip) {
      cpu::PrefetchShare(keys.ahead, key, key + kStrip, keys.count);
      ScoreStrip<Width>(keys.data + key * keys.pitch, keys, panel.queries, scale,
                        panel.scores + key * Width * Lanes());
    }
  });
}

[[gnu::flatten]] void Accumulate(const cpu::Panel& panel, cpu::FloatRows values) {
  cpu::WithCount<kPanelVectors>(panel.vectors, [&]<int Width>() {
    for (int d = 0; d < values.dim; d += kStrip) {
      cpu::PrefetchShare(values.ahead, d, d + kStrip, values.dim);
      AccumulateStrip<Width>(panel, values, d);
    }
  });
}

}  // namespace attnd::a64fx::sve
