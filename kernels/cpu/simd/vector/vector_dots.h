// Makes DotKernels from one instruction set's product, over the compiler's vector types.
//
// Beyond what vector_math.h asks, with kDotLanes lanes, `Form` gives:
//   kInt8                      Whether elements are int8, whose sums are Ints, or bf16.
//   kRows, kColumns, kGroups   DotKernels' tile.
//   kBiasedRight               Whether a signed left operand needs 128 added to the right one.
//   kUnsignedProbabilities     Whether probabilities may have codes up to 255.
//   Enter(), Leave()
//   Multiply<Probabilities>(product, finish)
//                              Calls finish(row, column, sums) once for each vector of sums. It
//                              finishes a panel before it reads the next. `Probabilities` says that
//                              the left operand is those, and not signed rows with `starts`.
//   Exp(x)                     For x <= 0: within 2e-4, exact at 0, 0 at -inf, and NaN for NaN.
//   Widen<Type>(from)          A vector of a float type's elements, from any address.
//   Round(x), StoreBytes<Unsigned>(a, b, c, d, to)   In int8. Codes in range lie in order.
//   StoreBf16(a, b, to)        In bf16.
#pragma once

#include <cstdint>

#include "kernels/cpu/simd/dot_kernels.h"
#include "kernels/cpu/simd/prefetch.h"
#include "kernels/cpu/simd/vector/dot_packing.h"
#include "kernels/cpu/simd/vector/dot_softmax.h"
#include "kernels/cpu/simd/vector/vector_dot_projection.h"

namespace attnd::cpu {

// How the attention driver cuts its work, as in DotKernels.
struct DotBlocking {
  int step_keys;
  int band_rows;
  int64_t item_bytes;
  int decode_rows = 0;
};

// Form::Multiply, for a form whose MultiplyTile<Probabilities>(product, first_row, first_column,
// finish) makes one tile in vector registers. A panel stays in L1 while the rows pass over it.
template <typename Form>
struct RegisterTiles {
  static constexpr int kGroups = 1;

  static void Enter() {}
  static void Leave() {}

  template <bool Probabilities, typename Finish>
  ATTND_SHARED static void Multiply(const DotProduct product, Finish finish) {
    const int tiles = product.columns / Form::kColumns * (product.rows / Form::kRows);
    Prefetcher prefetcher(product.ahead, tiles);
    int tile = 0;
    for (int column = 0; column < product.columns; column += Form::kColumns) {
      for (int first = 0; first < product.rows; first += Form::kRows, ++tile) {
        prefetcher.Turn();
        if (product.unpacked.count > 0) PrefetchShare(product.unpacked, tile, tile + 1, tiles);
        Form::template MultiplyTile<Probabilities>(product, first, column, finish);
      }
    }
  }

 private:
  friend Form;
  RegisterTiles() = default;
};

template <typename Form>
class VectorDots {
 public:
  static DotKernels Table(const char* name, DotBlocking blocking, DotProjectionKernels projection) {
    return {.name = name,
            .precision = Form::kInt8 ? Precision::kInt8 : Precision::kExact,
            .tile_rows = Form::kRows,
            .tile_columns = Form::kColumns,
            .tile_groups = Form::kGroups,
            .step_keys = blocking.step_keys,
            .band_rows = blocking.band_rows,
            .item_bytes = blocking.item_bytes,
            .decode_rows = blocking.decode_rows,
            .enter = Form::Enter,
            .leave = Form::Leave,
            .pack_row = DotPacking<Form>::PackRow,
            .pack_group = Form::kInt8 ? DotPacking<Form>::PackGroup : nullptr,
            .pack_pair = Form::kInt8 ? nullptr : DotPacking<Form>::PackPair,
            .transpose = DotPacking<Form>::Transpose,
            .score = Score,
            .modify = DotSoftmax<Form>::Modify,
            .hide = DotSoftmax<Form>::Hide,
            .softmax = DotSoftmax<Form>::Softmax,
            .accumulate = Accumulate,
            .projection = projection};
  }

  // With a projection that packs the weight.
  static DotKernels Table(const char* name, DotBlocking blocking) {
    return Table(name, blocking, VectorDotProjection<Form>::Table());
  }

 private:
  using Floats = typename Form::Floats;

  static Floats& At(float* floats) { return *reinterpret_cast<Floats*>(floats); }

  static void Score(const DotProduct& product, const Band& band, const KeyScales& scales) {
    if constexpr (!Form::kInt8) {
      if (scales.key == nullptr) return ScoreAs<false>(product, band, scales);
    }
    ScoreAs<true>(product, band, scales);
  }

  template <bool Scaled>
  ATTND_SHARED static void ScoreAs(const DotProduct& product, const Band& band,
                                   const KeyScales& scales) {
    Form::template Multiply<false>(product, [band, scales](int row, int key, auto sums) {
      Floats& score = At(band.panel.scores + row * band.score_pitch + key);
      if constexpr (Form::kInt8) {
        // The scales are multiplied together first, since either could overflow when multiplied by
        // the sum, even where the score fits.
        score =
            __builtin_convertvector(sums, Floats) * (At(scales.key + key) * band.query_scale[row]) +
            At(scales.centred + key) * band.centre_score[row];
      } else if constexpr (Scaled) {
        score = sums * (At(scales.key + key) * band.query_scale[row]);
      } else {
        score = sums * band.query_scale[row];
      }
    });
  }

  // A step's sum starts from zero, so rounding errors grow with the steps and not with the keys.
  static void Accumulate(const DotProduct& product, const Band& band) {
    Form::template Multiply<true>(product, [band](int row, int d, auto sums) {
      Floats& output = At(band.panel.output + row * band.output_pitch + d);
      if constexpr (Form::kInt8) {
        output = output * band.panel.decay[row] +
                 __builtin_convertvector(sums, Floats) * band.weight_scale[row];
      } else {
        output = output * band.panel.decay[row] + sums;
      }
    });
  }
};

}  // namespace attnd::cpu
