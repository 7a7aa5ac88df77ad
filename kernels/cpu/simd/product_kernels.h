// The inner loops that an instruction set gives to the projection drivers.
//
// Vectors run across outputs, and an element of x is broadcast. No sum then crosses lanes, no input
// count needs a vector tail, and a token's bits cannot depend on the tokens beside it.
#pragma once

#include <cstdint>

#include "kernels/api/dtype.h"

namespace attnd::cpu {

// The inputs whose products are summed in registers, starting from zero. On AVX-512 a column's
// block is then 32 KiB and a strip's 12 KiB, which together fit a 48 KiB L1.
inline constexpr int32_t kBlockInputs = 256;
// The columns that a streaming product reads at once. Memory serves a core better in several
// streams than in one.
inline constexpr int32_t kStreams = 4;

// Some tokens' part of one block of inputs.
struct Strip {
  const float* x;  // [depth][tokens]
  int tokens;
  int depth;
};

// Bytes that are needed later. A product prefetches them at an even pace.
struct Ahead {
  const char* start;
  int64_t bytes;
};

struct ProductKernels {
  int strip_tokens;    // The most tokens in a strip.
  int column_outputs;  // The outputs of one register tile.

  // sums += strip · weights, where weights are [depth][column_outputs] and sums are
  // [tokens][column_outputs], both aligned.
  void (*multiply)(Strip strip, const float* weights, float* sums, Ahead next_weights,
                   Ahead next_inputs);
  // The same for up to kStreams columns as they are stored, with `pitch` bytes from one input to
  // the next. `columns` has kStreams valid entries, and sums are
  // [kStreams][tokens][column_outputs].
  void (*multiply_stored)(Strip strip, DType type, const char* const* columns, int count,
                          int64_t pitch, float* sums);
  // Rounds the first `outputs` of each token's sums + bias into its row, from element `first` on.
  void (*finish)(DType type, const float* sums, const float* bias, int tokens, char* const* rows,
                 int64_t first, int outputs);
};

}  // namespace attnd::cpu
