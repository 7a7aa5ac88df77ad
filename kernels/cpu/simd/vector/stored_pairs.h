// A bf16 projection's product that reads the weight where it is stored, for instructions that work
// in vector registers. Two inputs' lines are interleaved as they are loaded. The shuffles run
// beside the products, so they cost nothing, while packing would cost a pass over the weight.
//
// Beyond what vector_math.h asks, with kDotLanes lanes, `Form` gives Add(sums, pairs, pairs),
// and StoreBf16 as in vector_dots.h.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "kernels/cpu/simd/dot_kernels.h"
#include "kernels/cpu/simd/prefetch.h"
#include "kernels/cpu/simd/vector/vector_math.h"
#include "kernels/cpu/simd/with_type.h"

namespace attnd::cpu {

template <typename Form>
class StoredPairs {
 public:
  // The strips are evened out, since a short one has too few sums to hide the product's latency.
  static void AddProduct(const StoredProduct& product) {
    const int strips = (product.tokens + kTokens - 1) / kTokens;
    Prefetcher inputs(product.next_inputs, strips);
    const int pairs = strips * ((product.depth + 1) / 2);
    WeightPrefetcher weights{.blocks = {product.next_blocks[0], product.next_blocks[1]},
                             .step = (kBlockBytes + pairs - 1) / pairs};
    for (int strip = 0, first = 0; strip < strips; ++strip) {
      const int tokens = (product.tokens - first) / (strips - strip);
      inputs.Turn();
      WithCount<kTokens>(tokens, [&]<int Tokens>() { AddStrip<Tokens>(product, first, weights); });
      if (product.y != nullptr) StoreRows(product, first, tokens);
      first += tokens;
    }
  }

 private:
  using Floats = typename Form::Floats;
  using Ints = typename Form::Ints;
  using Line = int16_t __attribute__((vector_size(kPackedOutputs * sizeof(int16_t))));
  using Math = VectorMath<Form>;
  static constexpr int kBlockBytes = kBlockInputs * sizeof(Line);
  // 24 products for 14 loads.
  static constexpr int kTokens = 12;
  // The rows of x that are addressed from one pointer. The compiler would otherwise keep an offset
  // for each, and run out of registers.
  static constexpr int kNearRows = 3;

  ATTND_SHARED static const char* Opaque(const char* pointer) {
    asm("" : "+r"(pointer));
    return pointer;
  }

  // Takes a step at each pair of inputs. A burst of requests would stall the products.
  struct WeightPrefetcher {
    const char* blocks[kStepBlocks];
    int64_t step;

    ATTND_SHARED void Step() {
#pragma GCC unroll 2
      for (const char*& line : blocks) {
        __builtin_prefetch(line, 0, kIntoL2);
        line += step;
      }
    }
  };

  // Pairs up the first or the second four of every eight outputs, which is the cheapest shuffle.
  template <int Half, int... Lane>
  ATTND_SHARED static Ints Interleave(Line a, Line b, std::integer_sequence<int, Lane...>) {
    return reinterpret_cast<Ints>(__builtin_shufflevector(
        a, b, (Lane % 2 * kPackedOutputs + Lane / 8 * 8 + Half * 4 + Lane % 8 / 2)...));
  }

  // Undoes that order, for the outputs from First on.
  template <int First>
  ATTND_SHARED static Floats InOrder(const Floats (&sums)[2]) {
    return Math::Shuffle(sums[0], sums[1],
                         [](int i) { return i / 4 % 2 * kDotLanes + (First + i) / 8 * 4 + i % 4; });
  }

  template <int Tokens>
  ATTND_SHARED static void AddPair(const char* x, int64_t pitch, Line even, Line odd,
                                   Floats (&tile)[Tokens][2]) {
    constexpr auto kLanes = std::make_integer_sequence<int, kPackedOutputs>();
    const Ints first = Interleave<0>(even, odd, kLanes);
    const Ints second = Interleave<1>(even, odd, kLanes);
#pragma GCC unroll 12
    for (int token = 0; token < Tokens; ++token) {
      if (token > 0 && token % kNearRows == 0) x = Opaque(x) + kNearRows * pitch;
      int32_t pair = 0;
      std::memcpy(&pair, x + token % kNearRows * pitch, sizeof(pair));
      Form::Add(tile[token][0], first, Ints{} + pair);
      Form::Add(tile[token][1], second, Ints{} + pair);
    }
  }

  template <int Tokens>
  [[gnu::noinline]] static void AddStrip(const StoredProduct& product, int first,
                                         WeightPrefetcher& weights) {
    const int64_t pitch = product.input_pitch;
    const char* x = product.inputs + first * pitch;
    WeightPrefetcher ahead = weights;
    Floats tile[Tokens][2] = {};
    const Line* line = nullptr;
    for (int input = 0; input < product.depth; input += kBlockInputs) {
      line = reinterpret_cast<const Line*>(product.blocks[input / kBlockInputs]);
      const int depth = product.depth - input < kBlockInputs ? product.depth - input : kBlockInputs;
      for (const Line* end = line + depth / 2 * 2; line != end; line += 2, x += kGroupBytes) {
        ahead.Step();
        AddPair(x, pitch, line[0], line[1], tile);
      }
    }
    if (product.depth % 2 != 0) AddPair(x, pitch, line[0], Line{}, tile);
    weights = ahead;
    AddToSums(product, first, tile);
  }

  template <int Tokens>
  ATTND_SHARED static void AddToSums(const StoredProduct& product, int first,
                                     const Floats (&tile)[Tokens][2]) {
    auto* const sums = reinterpret_cast<Floats*>(product.sums + first * kPackedOutputs);
    const auto* const bias = reinterpret_cast<const Floats*>(product.bias);
    const Floats* earlier = bias != nullptr ? bias : sums;
#pragma GCC unroll 12
    for (int token = 0; token < Tokens; ++token, earlier += bias != nullptr ? 0 : 2) {
      sums[2 * token] = earlier[0] + InOrder<0>(tile[token]);
      sums[2 * token + 1] = earlier[1] + InOrder<kDotLanes>(tile[token]);
    }
  }

  // These stores drain while the next strip is multiplied.
  ATTND_SHARED static void StoreRows(const StoredProduct& product, int first, int tokens) {
    const auto* const sums = reinterpret_cast<const Floats*>(product.sums);
    for (int token = first; token < first + tokens; ++token) {
      alignas(sizeof(Line)) Line line;
      Form::StoreBf16(sums[2 * token], sums[2 * token + 1], reinterpret_cast<char*>(&line));
      char* const to = product.y[token] + product.first_output * sizeof(line[0]);
      if (product.outputs == kPackedOutputs) {
        std::memcpy(to, &line, sizeof(line));
      } else {
        std::memcpy(to, &line, product.outputs * sizeof(line[0]));
      }
    }
  }
};

}  // namespace attnd::cpu
