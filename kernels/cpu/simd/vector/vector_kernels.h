// The micro-kernels, written once over the compiler's vector types.
//
// Beyond what vector_elements.h asks, `Isa` gives kStrip. A register tile is kStrip lines of three
// vectors, and needs four more registers for its operands.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/api/rules/softmax.h"
#include "kernels/cpu/simd/micro_kernels.h"
#include "kernels/cpu/simd/prefetch.h"
#include "kernels/cpu/simd/vector/vector_decode.h"
#include "kernels/cpu/simd/vector/vector_elements.h"
#include "kernels/cpu/simd/vector/vector_math.h"
#include "kernels/cpu/simd/vector/vector_products.h"
#include "kernels/cpu/simd/vector/widened_products.h"

namespace attnd::cpu {

template <typename Isa>
class VectorKernels {
 public:
  static MicroKernels Table(const char* name) {
    return {.name = name,
            .lanes = kLanes,
            .panel_vectors = 3,
            .strip = kStrip,
            .widen = VectorElements<Isa>::Widen,
            .dequantize = VectorElements<Isa>::Dequantize,
            .dequantize_bf16 = VectorElements<Isa>::DequantizeBf16,
            .narrow = VectorElements<Isa>::Narrow,
            .quantize = VectorElements<Isa>::Quantize,
            .score = Score,
            .modify = Modify,
            .hide = Hide,
            .softmax = Softmax,
            .accumulate = Accumulate,
            .score_stored = Decode::Score,
            .accumulate_stored = Decode::Accumulate,
            .scale_keys = ScaleKeys,
            .list_pieces = Decode::ListPieces,
            .add_rectified = AddRectified,
            .product = VectorProducts<Isa>::Table()};
  }

 private:
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Decode = VectorDecode<Isa, WidenedProducts<Isa>>;
  using Math = VectorMath<Isa>;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kStrip = Isa::kStrip;

  static Floats* Vectors(float* line) { return reinterpret_cast<Floats*>(line); }
  static Ints* Vectors(int32_t* line) { return reinterpret_cast<Ints*>(line); }

  // Hands each line's sum over k < depth of scalars[line * line_step + k * depth_step] * lines[k]
  // to finish(index of the vector in the strip, its index in the line, the sum).
  template <int Width, typename Finish>
  ATTND_SHARED static void MultiplyStrip(const float* scalars, int64_t line_step,
                                         int64_t depth_step, const Floats* lines, int depth,
                                         Finish finish) {
    Floats sums[kStrip][Width] = {};
#pragma GCC unroll 2
    for (int k = 0; k < depth; ++k, scalars += depth_step, lines += Width) {
#pragma GCC unroll 8
      for (int line = 0; line < kStrip; ++line) {
        const float scalar = scalars[line * line_step];
#pragma GCC unroll 3
        for (int i = 0; i < Width; ++i) sums[line][i] += scalar * lines[i];
      }
    }
#pragma GCC unroll 8
    for (int line = 0; line < kStrip; ++line) {
#pragma GCC unroll 3
      for (int i = 0; i < Width; ++i) finish(line * Width + i, i, sums[line][i]);
    }
  }

  static void Score(const Panel& panel, FloatRows keys, float scale) {
    WithCount<3>(panel.vectors, [=]<int Width>() {
      Floats* scores = Vectors(panel.scores);
      for (int key = 0; key < keys.count; key += kStrip, scores += kStrip * Width) {
        PrefetchShare(keys.ahead, key, key + kStrip, keys.count);
        MultiplyStrip<Width>(keys.data + key * keys.pitch, keys.pitch, 1, Vectors(panel.queries),
                             keys.dim, [=](int at, int, Floats sum) { scores[at] = sum * scale; });
      }
    });
  }

  // A tile's sum starts from zero, so rounding errors grow with the tiles and not with the keys.
  static void Accumulate(const Panel& panel, FloatRows values) {
    WithCount<3>(panel.vectors, [=]<int Width>() {
      const Floats* decay = Vectors(panel.decay);
      Floats* output = Vectors(panel.output);
      for (int d = 0; d < values.dim; d += kStrip, output += kStrip * Width) {
        PrefetchShare(values.ahead, d, d + kStrip, values.dim);
        MultiplyStrip<Width>(
            values.data + d, 1, values.pitch, Vectors(panel.scores), values.count,
            [=](int at, int i, Floats sum) { output[at] = output[at] * decay[i] + sum; });
      }
    });
  }

  static void ScaleKeys(const Panel& panel, const float* factors, int count) {
    WithRows(panel, kLanes, [&]<int Rows>() {
      Floats* const scores = Vectors(panel.scores);
      for (int line = 0; line < count; ++line, factors += kLanes / Rows) {
        Floats next;
        std::memcpy(&next, factors, sizeof(next));
        scores[line] *= Math::Shuffle(next, next, [](int i) { return i / Rows; });
      }
    });
  }

  static void AddRectified(FloatRows products, const float* weights, float* totals) {
    Floats* const sums = Vectors(totals);
    for (int row = 0; row < products.count; ++row) {
      const auto* line = reinterpret_cast<const Floats*>(products.data + row * products.pitch);
      const float weight = weights[row];
#pragma GCC unroll 4
      for (int i = 0; i < products.dim / kLanes; ++i)
        sums[i] += weight * Math::Max(Floats{}, line[i]);
    }
  }

  static void Modify(const Panel& panel, int32_t first_key, int count, float softcap) {
    Floats* score = Vectors(panel.scores);
    for (int32_t key = first_key; count > 0; --count, key += panel.line_keys) {
      for (int i = 0; i < panel.vectors; ++i, ++score) {
        const Floats distance =
            Math::Abs(__builtin_convertvector(key - Vectors(panel.alibi_origin)[i], Floats));
        *score = ModifyScore(*score, softcap, Vectors(panel.slope)[i], distance, Math::Tanh);
      }
    }
  }

  static void Hide(const Panel& panel, int32_t first_key, int count) {
    Floats* score = Vectors(panel.scores);
    for (int32_t key = first_key; count > 0; --count, key += panel.line_keys) {
      for (int i = 0; i < panel.vectors; ++i, ++score) {
        *score = key < Vectors(panel.key_begin)[i] ? Math::Splat(kNoScore) : *score;
        *score = key < Vectors(panel.key_end)[i] ? *score : Math::Splat(kNoScore);
      }
    }
  }

  // Gives each lane the maximum over its row's lanes, in a line that holds `keys` keys.
  template <int Distance>
  ATTND_SHARED static Floats MaxOverKeys(Floats x, int keys) {
    if constexpr (Distance > 0) {
      if (keys == 1) return x;
      const Floats other = Math::Shuffle(x, x, [](int i) { return i ^ Distance; });
      return MaxOverKeys<Distance / 2>(Math::Max(x, other), keys / 2);
    }
    return x;
  }

  static void Softmax(const Panel& panel, int count) {
    WithCount<3>(panel.vectors, [=]<int Width>() {
      Floats* const scores = Vectors(panel.scores);
      Floats* const max = Vectors(panel.max);
      Floats top[Width];
      for (int i = 0; i < Width; ++i) top[i] = max[i];
      for (int at = 0; at < count * Width; at += Width) {
        for (int i = 0; i < Width; ++i) top[i] = Math::Max(scores[at + i], top[i]);
      }
      for (int i = 0; i < Width; ++i) {
        top[i] = MaxOverKeys<kLanes / 2>(top[i], panel.line_keys);
        const Floats reference = top[i] == kNoScore ? Floats{} : top[i];
        Floats sum = {};
        for (int at = i; at < count * Width; at += Width) {
          scores[at] = Math::Exp(scores[at] - reference);
          sum += scores[at];
        }
        const Floats decay = Math::Exp(max[i] - reference);
        Vectors(panel.decay)[i] = decay;
        Vectors(panel.sum)[i] = Vectors(panel.sum)[i] * decay + sum;
        max[i] = top[i];
      }
    });
  }
};

}  // namespace attnd::cpu
