// The projection's micro-kernels, written once over the compiler's vector types.
//
// A register tile is kTokens chunks of sums, as many vectors as attention's, and needs three more
// registers for its operands.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cpu/simd/product_kernels.h"
#include "kernels/cpu/simd/vector/vector_elements.h"

namespace attnd::cpu {

template <typename Isa>
class VectorProducts {
 public:
  static ProductKernels Table() {
    return {.strip_tokens = kTokens,
            .column_outputs = kChunk,
            .multiply = Multiply,
            .multiply_stored = MultiplyStored,
            .finish = Finish};
  }

 private:
  using Floats = typename Isa::Floats;
  using Elements = VectorElements<Isa>;
  using Chunk = typename Elements::Chunk;
  static constexpr int kChunk = Elements::kChunk;
  static constexpr int kTokens = Isa::kStrip * 3 / 2;
  // How far a stream's prefetches run ahead. All streams together then cover memory's latency.
  static constexpr int kAheadBytes = 4096;

  template <DType Type, int Tokens>
  ATTND_SHARED static void AddInput(const float* x, const char* weights,
                                    Floats (&tile)[Tokens][2]) {
    const Chunk chunk = Elements::template Load<Type>(weights);
    const Floats first = Isa::InRegister(chunk.first);
    const Floats second = Isa::InRegister(chunk.second);
#pragma GCC unroll 16
    for (int token = 0; token < Tokens; ++token) {
      tile[token][0] += x[token] * first;
      tile[token][1] += x[token] * second;
    }
  }

  template <DType Type, int Tokens>
  ATTND_SHARED static void AddTile(const Floats (&tile)[Tokens][2], float* sums) {
    auto* vectors = reinterpret_cast<Floats*>(sums);
#pragma GCC unroll 16
    for (int token = 0; token < Tokens; ++token) {
      const Chunk chunk = Elements::template InOrder<Type>({tile[token][0], tile[token][1]});
      vectors[2 * token] += chunk.first;
      vectors[2 * token + 1] += chunk.second;
    }
  }

  // A column has few strips to cover the fetch of the next column, and a block of x has many. So
  // weights get a prefetch at each input, and x one at each round.
  template <int Tokens>
  static void MultiplyTokens(Strip strip, const float* weights, float* sums, Ahead next_weights,
                             Ahead next_inputs) {
    constexpr int kRound = 4;
    const int64_t weight_step = (next_weights.bytes + kBlockInputs - 1) / kBlockInputs;
    const int64_t input_step = (next_inputs.bytes * kRound + kBlockInputs - 1) / kBlockInputs;
    Floats tile[Tokens][2] = {};
    const float* x = strip.x;
    const auto* line = reinterpret_cast<const char*>(weights);
    for (int rounds = strip.depth / kRound; rounds > 0; --rounds) {
      __builtin_prefetch(next_inputs.start, 0, kIntoL2);
      next_inputs.start += input_step;
#pragma GCC unroll 4
      for (int i = 0; i < kRound; ++i, x += Tokens, line += sizeof(Chunk)) {
        __builtin_prefetch(next_weights.start, 0, kIntoL2);
        next_weights.start += weight_step;
        AddInput<DType::kF32>(x, line, tile);
      }
    }
#pragma GCC unroll 1
    for (; x < strip.x + strip.depth * Tokens; x += Tokens, line += sizeof(Chunk)) {
      AddInput<DType::kF32>(x, line, tile);
    }
    AddTile<DType::kF32>(tile, sums);
  }

  static void Multiply(Strip strip, const float* weights, float* sums, Ahead next_weights,
                       Ahead next_inputs) {
    WithCount<kTokens>(strip.tokens, [&]<int Tokens>() {
      MultiplyTokens<Tokens>(strip, weights, sums, next_weights, next_inputs);
    });
  }

  template <DType Type, int Tokens, int Columns>
  static void Stream(Strip strip, const char* const* columns, int64_t pitch, float* sums) {
    Floats tiles[Columns][Tokens][2] = {};
    const float* x = strip.x;
    for (int64_t at = 0; at < strip.depth * pitch; at += pitch, x += Tokens) {
#pragma GCC unroll 4
      for (int column = 0; column < Columns; ++column) {
        const char* line = columns[column] + at;
        __builtin_prefetch(line + kAheadBytes, 0, kIntoL2);
        if constexpr (kChunk * SizeOf(Type) > kCacheLine) {
          __builtin_prefetch(line + kAheadBytes + kCacheLine, 0, kIntoL2);
        }
        AddInput<Type>(x, line, tiles[column]);
      }
    }
#pragma GCC unroll 4
    for (int column = 0; column < Columns; ++column) {
      AddTile<Type>(tiles[column], sums + column * Tokens * kChunk);
    }
  }

  static void MultiplyStored(Strip strip, DType type, const char* const* columns, int count,
                             int64_t pitch, float* sums) {
    WithFloatType(type, [&]<DType Type>() {
      WithCount<kTokens>(strip.tokens, [&]<int Tokens>() {
        // As many columns as leave registers for the broadcast inputs.
        constexpr int kFitting = kTokens * 2 / 3 / Tokens;
        constexpr int kColumns = kFitting >= kStreams ? kStreams : (kFitting >= 2 ? 2 : 1);
        for (int first = 0; first < count; first += kColumns) {
          Stream<Type, Tokens, kColumns>(strip, columns + first, pitch,
                                         sums + first * Tokens * kChunk);
        }
      });
    });
  }

  static void Finish(DType type, const float* sums, const float* bias, int tokens,
                     char* const* rows, int64_t first, int outputs) {
    WithFloatType(type, [=]<DType Type>() {
      constexpr int kSize = SizeOf(Type);
      const Chunk offset =
          Elements::template Load<DType::kF32>(reinterpret_cast<const char*>(bias));
      const auto* vectors = reinterpret_cast<const Floats*>(sums);
      for (int token = 0; token < tokens; ++token) {
        char* const row = rows[token] + first * kSize;
        char tail[kChunk * kSize];
        char* const to = outputs == kChunk ? row : tail;
        Elements::template Store<Type>(vectors[2 * token] + offset.first, to);
        Elements::template Store<Type>(vectors[2 * token + 1] + offset.second,
                                       to + Isa::kLanes * kSize);
        if (outputs < kChunk) std::memcpy(row, tail, outputs * kSize);
      }
    });
  }
};

}  // namespace attnd::cpu
