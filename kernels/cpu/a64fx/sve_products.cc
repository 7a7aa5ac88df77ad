// The projection's micro-kernels. A register tile is kTokens tokens by two vectors of outputs: 24
// multiply-adds for 14 loads. On A64FX a column's block is then 32 KiB and a strip's 12 KiB, which
// together fit its 64 KiB L1.
#include "kernels/cpu/a64fx/sve_elements.h"
#include "kernels/cpu/a64fx/sve_kernels.h"
#include "kernels/cpu/simd/with_type.h"

namespace attnd::a64fx::sve {
namespace {

constexpr int kTokens = 12;
// How far a stream's prefetches run ahead. All streams together then cover memory's latency.
constexpr int kAheadBytes = 4096;

// Adds one input's products to the sums [token][2] from `first` on.
template <DType Type, int Tokens, typename Sums>
void AddInput(const float* x, const char* weights, Sums sums, int first = 0) {
#pragma GCC unroll 24
  for (int i = 0; i < 2 * Tokens; ++i) {
    AddProduct(sums[first + i], Splat(x[i / 2]), LoadAs<Type>(All(), weights, i % 2));
  }
}

template <int Count>
void AddSums(Registers<Count> sums, float* to) {
  sums.Each([&](int i) { Store(to, i, svadd_x(All(), Load(to, i), sums[i])); });
}

// Prefetches a block's share of `ahead`. It is called once for every Inputs inputs.
template <int Inputs>
void Fetch(cpu::Ahead& ahead) {
  __builtin_prefetch(ahead.start, 0, cpu::kIntoL2);
  ahead.start += (ahead.bytes * Inputs + cpu::kBlockInputs - 1) / cpu::kBlockInputs;
}

// Two inputs of a column fill one of A64FX's cache lines. So one prefetch for every two inputs
// covers the next column, even when the current column has only one strip.
template <int Tokens>
[[gnu::flatten, gnu::noinline]] void MultiplyTokens(cpu::Strip strip, const float* weights,
                                                    float* sums, cpu::Ahead next_weights,
                                                    cpu::Ahead next_inputs) {
  constexpr int kRound = 2;
  Registers<2 * Tokens>::Zeroed([&](auto tile) {
    const float* x = strip.x;
    const auto add = [&] {
      AddInput<DType::kF32, Tokens>(x, reinterpret_cast<const char*>(weights), tile);
      x += Tokens;
      weights += 2 * Lanes();
    };
    for (int rounds = strip.depth / kRound; rounds > 0; --rounds) {
      Fetch<kRound>(next_weights);
      Fetch<kRound>(next_inputs);
      add();
      add();
    }
    if (strip.depth % kRound != 0) add();
    AddSums(tile, sums);
  });
}

void Multiply(cpu::Strip strip, const float* weights, float* sums, cpu::Ahead next_weights,
              cpu::Ahead next_inputs) {
  cpu::WithCount<kTokens>(strip.tokens, [&]<int Tokens>() {
    MultiplyTokens<Tokens>(strip, weights, sums, next_weights, next_inputs);
  });
}

template <DType Type, int Tokens, int Columns>
[[gnu::flatten, gnu::noinline]] void Stream(cpu::Strip strip, const char* const* columns,
                                            int64_t pitch, float* sums) {
  Registers<Columns * 2 * Tokens>::Zeroed([&](auto tiles) {
    const float* x = strip.x;
    for (int64_t at = 0; at < strip.depth * pitch; at += pitch, x += Tokens) {
#pragma GCC unroll 4
      for (int column = 0; column < Columns; ++column) {
        __builtin_prefetch(columns[column] + at + kAheadBytes, 0, cpu::kIntoL2);
        AddInput<Type, Tokens>(x, columns[column] + at, tiles, column * 2 * Tokens);
      }
    }
    AddSums(tiles, sums);
  });
}

void MultiplyStored(cpu::Strip strip, DType type, const char* const* columns, int count,
                    int64_t pitch, float* sums) {
  cpu::WithFloatType(type, [&]<DType Type>() {
    cpu::WithCount<kTokens>(strip.tokens, [&]<int Tokens>() {
      // As many columns as leave registers for the broadcast inputs.
      constexpr int kColumns = Tokens <= 2 ? cpu::kStreams : (Tokens <= 5 ? 2 : 1);
      for (int first = 0; first < count; first += kColumns) {
        Stream<Type, Tokens, kColumns>(strip, columns + first, pitch,
                                       sums + first * Tokens * 2 * Lanes());
      }
    });
  });
}

void Finish(DType type, const float* sums, const float* bias, int tokens, char* const* rows,
            int64_t first, int outputs) {
  cpu::WithFloatType(type, [=]<DType Type>() {
    for (int token = 0; token < tokens; ++token) {
      for (int half = 0; half < 2; ++half) {
        StoreAs<Type>(Within(half * Lanes(), outputs),
                      rows[token] + (first + half * Lanes()) * SizeOf(Type),
                      svadd_x(All(), Load(sums, 2 * token + half), Load(bias, half)));
      }
    }
  });
}

}  // namespace

cpu::ProductKernels ProductTable() {
  return {.strip_tokens = kTokens,
          .column_outputs = static_cast<int>(2 * Lanes()),
          .multiply = Multiply,
          .multiply_stored = MultiplyStored,
          .finish = Finish};
}

}  // namespace attnd::a64fx::sve
