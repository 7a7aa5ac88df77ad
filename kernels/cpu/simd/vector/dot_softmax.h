// Turns a band's scores into packed probabilities. vector_dots.h says what `Form` gives.
#pragma once

#include <cstdint>

#include "kernels/api/rules/softmax.h"
#include "kernels/cpu/simd/vector/dot_packing.h"

namespace attnd::cpu {

template <typename Form>
class DotSoftmax {
 public:
  static void Modify(const Band& band, int32_t first_key, int count, float softcap) {
    for (int row = 0; row < band.rows; ++row) {
      Floats* const scores = ScoresOf(band, row);
      const Floats slope = Math::Splat(band.panel.slope[row]);
      Ints offset = KeysFrom(first_key - band.panel.alibi_origin[row]);
      for (int i = 0; i < count / kDotLanes; ++i, offset += kDotLanes) {
        const Floats distance = Math::Abs(__builtin_convertvector(offset, Floats));
        scores[i] = ModifyScore(scores[i], softcap, slope, distance, Math::Tanh);
      }
    }
  }

  static void Hide(const Band& band, int32_t first_key, int count) {
    for (int row = 0; row < band.rows; ++row) {
      Floats* const scores = ScoresOf(band, row);
      const int32_t begin = band.panel.key_begin[row] - first_key;
      const int32_t end = band.panel.key_end[row] - first_key;
      for (int at = 0; at < begin && at < count; at += kDotLanes) {
        Floats& score = scores[at / kDotLanes];
        score = KeysFrom(at) < begin ? Math::Splat(kNoScore) : score;
      }
      for (int at = count - kDotLanes; at + kDotLanes > end && at >= 0; at -= kDotLanes) {
        Floats& score = scores[at / kDotLanes];
        score = KeysFrom(at) < end ? score : Math::Splat(kNoScore);
      }
    }
  }

  // Takes a vector of rows at a time, so that one tree of shuffles reduces all of them.
  static void Softmax(const Band& band, int count, const KeyScales& scales) {
    const Panel& panel = band.panel;
    for (int first = 0; first < band.rows; first += kDotLanes) {
      const int rows = band.rows - first < kDotLanes ? band.rows - first : kDotLanes;
      Floats tops[kDotLanes];
      Floats sums[kDotLanes];
      Ints largest[kDotLanes];
      for (int row = rows; row < kDotLanes; ++row) {
        tops[row] = sums[row] = Floats{};
        largest[row] = Ints{};
      }
      for (int row = 0; row < rows; ++row) tops[row] = TopOf(ScoresOf(band, first + row), count);
      Floats& max = LineAt(panel.max, first);
      const Floats top = Math::Max(ByRow(tops, Math::Max), max);
      const Floats reference = top == kNoScore ? Floats{} : top;
      for (int row = 0; row < rows; ++row) {
        sums[row] =
            ToProbabilities(band, first + row, count, reference[row], scales.value, largest[row]);
      }
      // Form::Exp may be coarse, and its bias would compound over the steps of a rising maximum.
      const Floats decay = LineAt(panel.decay, first) = Math::Exp(max - reference);
      Floats& sum = LineAt(panel.sum, first);
      sum = sum * decay + ByRow(sums, [](Floats a, Floats b) { return a + b; });
      max = top;
      if constexpr (Form::kInt8) {
        Quantize(band, first, rows, count, Packing::RangeOf(ByRow(largest, Packing::Larger)));
      }
    }
  }

 private:
  using Floats = typename Form::Floats;
  using Ints = typename Form::Ints;
  using Math = VectorMath<Form>;
  using Packing = DotPacking<Form>;

  static Floats& LineAt(float* line, int row) { return *reinterpret_cast<Floats*>(line + row); }
  static Floats* ScoresOf(const Band& band, int row) {
    return reinterpret_cast<Floats*>(band.panel.scores + row * band.score_pitch);
  }
  static Ints KeysFrom(int32_t first) {
    return first + Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  }

  // Lane i of the result combines the lanes of rows[i].
  template <int Rows = kDotLanes, typename Vector, typename Combine>
  ATTND_SHARED static Vector ByRow(const Vector* rows, Combine combine) {
    if constexpr (Rows == 1) {
      return *rows;
    } else {
      const Vector a = ByRow<Rows / 2>(rows, combine);
      const Vector b = ByRow<Rows / 2>(rows + Rows / 2, combine);
      return combine(Math::Shuffle(a, b, [](int i) { return 2 * i; }),
                     Math::Shuffle(a, b, [](int i) { return 2 * i + 1; }));
    }
  }

  ATTND_SHARED static Floats TopOf(const Floats* scores, int count) {
    Floats top = Math::Splat(kNoScore);
    for (; count > 0; count -= kGranule, scores += 4) {
      top = Math::Max(Math::Max(Math::Max(scores[0], scores[1]), Math::Max(scores[2], scores[3])),
                      top);
    }
    return top;
  }

  // Returns the lanes' sums of a row's probabilities. In int8 the probabilities, times their
  // values' scales, replace the scores until the largest of the row is known.
  ATTND_SHARED static Floats ToProbabilities(const Band& band, int row, int count, float reference,
                                             const float* value_scales, Ints& largest_of_row) {
    Floats* const scores = ScoresOf(band, row);
    char* const probabilities = band.probabilities + row * band.probability_pitch;
    Floats sum = {};
    Ints largest = {};
#pragma GCC unroll 2
    for (int i = 0; i < count / kDotLanes; i += 2) {
      Floats a = Form::Exp(scores[i] - reference);
      Floats b = Form::Exp(scores[i + 1] - reference);
      sum += a + b;
      if (Form::kInt8 || value_scales != nullptr) {
        a *= reinterpret_cast<const Floats*>(value_scales)[i];
        b *= reinterpret_cast<const Floats*>(value_scales)[i + 1];
      }
      if constexpr (Form::kInt8) {
        scores[i] = a;
        scores[i + 1] = b;
        largest = Packing::Larger(
            largest, Packing::Larger(reinterpret_cast<Ints>(a), reinterpret_cast<Ints>(b)));
      } else {
        Form::StoreBf16(a, b, probabilities + i * sizeof(Floats) / 2);
      }
    }
    // A negative NaN would compare as the smallest value, but it still reaches the row's sum.
    largest_of_row = largest;
    return sum;
  }

  ATTND_SHARED static void Quantize(const Band& band, int first, int rows, int count,
                                    Floats range) {
    constexpr float kLevels = Form::kUnsignedProbabilities ? 255 : 127;
    LineAt(band.weight_scale, first) = range * (1 / kLevels);
    const Floats inverses = kLevels / range;
    for (int row = 0; row < rows; ++row) {
      const Floats* probabilities = ScoresOf(band, first + row);
      const float inverse = inverses[row];
      Packing::template StoreCodes<Form::kUnsignedProbabilities>(
          count, band.probabilities + (first + row) * band.probability_pitch,
          [=](int i) { return Form::Round(probabilities[i] * inverse); });
    }
  }
};

}  // namespace attnd::cpu
