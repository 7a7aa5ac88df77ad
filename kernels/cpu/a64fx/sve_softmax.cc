// The score modifiers and the online softmax in SVE, for prefill and decode, and Select's sum.
#include <cfloat>

#include "kernels/api/rules/softmax.h"
#include "kernels/cpu/a64fx/sve_kernels.h"
#include "kernels/cpu/a64fx/sve_math.h"
#include "kernels/cpu/simd/with_type.h"

namespace attnd::a64fx::sve {
namespace {

// The exponentials that are in flight together: a whole number of lines of any width.
constexpr int kChains = 6;

// Gives each lane the maximum over its row's lanes, in a line that holds `keys` keys. Rotating,
// unlike swapping halves, works for any count.
Floats MaxOverKeys(Floats x, int keys) {
  for (int64_t distance = Lanes() / keys; distance < Lanes(); distance *= 2) {
    x = svmaxnm_x(All(), x, svsplice(svnot_z(All(), Within(0, distance)), x, x));
  }
  return x;
}

// Turns Count vectors of scores into probabilities, and adds each to the sum for its position in
// the line.
template <int Count, int Width>
ATTND_SHARED void Exponentiate(float* scores, Registers<Width> references, Registers<Width> sums) {
  Registers<Count>::Zeroed([&](auto probabilities) {
    probabilities.Each(
        [&](int i) { probabilities[i] = svsub_x(All(), Load(scores, i), references[i % Width]); });
    Exp(probabilities);
    probabilities.Each([&](int i) {
      Store(scores, i, probabilities[i]);
      sums[i % Width] = svadd_x(All(), sums[i % Width], probabilities[i]);
    });
  });
}

// Raises the panel's maxima to those of its scores, and sets its decay and the references that are
// subtracted before exponentiating.
template <int Width>
ATTND_SHARED void RaiseMaxima(const cpu::Panel& panel, int count, Registers<Width> references) {
  const Registers<Width>& tops = references;
  references.Each([&](int i) { tops[i] = Load(panel.max, i); });
  for (const float* line = panel.scores; count > 0; --count, line += Width * Lanes()) {
    references.Each([&](int i) { tops[i] = svmaxnm_x(All(), tops[i], Load(line, i)); });
  }
  references.Each([&](int i) {
    const Floats top = MaxOverKeys(tops[i], panel.line_keys);
    references[i] = svsel(svcmpeq(All(), top, kNoScore), Splat(0), top);
    Store(panel.decay, i, Exp(svsub_x(All(), Load(panel.max, i), references[i])));
    Store(panel.max, i, top);
  });
}

// Replaces each vector of scores by change(it, its index in the line, the line's first key).
template <typename Change>
ATTND_SHARED void ChangeScores(const cpu::Panel& panel, int32_t key, int count, Change change) {
  for (float* line = panel.scores; count > 0; --count, key += panel.line_keys) {
    for (int i = 0; i < panel.vectors; ++i, line += Lanes()) {
      Store(line, 0, change(Load(line), i, key));
    }
  }
}

}  // namespace

// The same as ModifyScore, which cannot be called because SVE's types lack its operators.
[[gnu::flatten]] void Modify(const cpu::Panel& panel, int32_t first_key, int count, float softcap) {
  const float inverse = softcap < FLT_MIN ? 1 / FLT_MIN : 1 / softcap;
  ChangeScores(panel, first_key, count, [&](Floats score, int i, int32_t key) {
    if (softcap != 0) score = Softcap(score, softcap, inverse);
    const Floats distance = svcvt_f32_x(All(), svabd_x(All(), Load(panel.alibi_origin, i), key));
    return svmls_x(All(), score, Load(panel.slope, i), distance);
  });
}

void Hide(const cpu::Panel& panel, int32_t first_key, int count) {
  ChangeScores(panel, first_key, count, [&](Floats score, int i, int32_t key) {
    const svbool_t begun = svcmple(All(), Load(panel.key_begin, i), key);
    return svsel(svcmpgt(begun, Load(panel.key_end, i), key), score, Splat(kNoScore));
  });
}

[[gnu::flatten]] void Softmax(const cpu::Panel& panel, int count) {
  cpu::WithCount<kPanelVectors>(panel.vectors, [&]<int Width>() {
    Registers<Width>::Zeroed([&](auto references) {
      RaiseMaxima(panel, count, references);
      Registers<Width>::Zeroed([&](auto sums) {
        float* scores = panel.scores;
        int left = count * Width;
        for (; left >= kChains; left -= kChains, scores += kChains * Lanes()) {
          Exponentiate<kChains>(scores, references, sums);
        }
        for (; left > 0; left -= Width, scores += Width * Lanes()) {
          Exponentiate<Width>(scores, references, sums);
        }
        sums.Each([&](int i) {
          Store(panel.sum, i, svmla_x(All(), sums[i], Load(panel.sum, i), Load(panel.decay, i)));
        });
      });
    });
  });
}

void AddRectified(cpu::FloatRows products, const float* weights, float* totals) {
  for (int row = 0; row < products.count; ++row) {
    for (int i = 0; i * Lanes() < products.dim; ++i) {
      const Floats rectified = svmax_x(All(), Load(products.data + row * products.pitch, i), 0.0F);
      Store(totals, i, svmla_x(All(), Load(totals, i), rectified, weights[row]));
    }
  }
}

}  // namespace attnd::a64fx::sve
