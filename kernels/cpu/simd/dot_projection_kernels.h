// What an instruction set with dot products gives to the projection driver, beside the rest of
// DotKernels. x is the left operand, and the weight is the right one.
#pragma once

#include <cstdint>

#include "kernels/api/dtype.h"
#include "kernels/cpu/simd/product_kernels.h"

namespace attnd::cpu {

struct DotProduct;

// The inputs of one product. In int8 they share a scale, for each token and for each output. Fewer
// would follow outliers better, but AMX would then spend as long on scaling sums as on making them.
inline constexpr int32_t kStepBlocks = 2;
inline constexpr int32_t kStepInputs = kStepBlocks * kBlockInputs;
// The outputs that are packed at a time. They divide a stored panel and a packed one.
inline constexpr int32_t kPackedOutputs = 32;

// One step of kPackedOutputs outputs, in the weight's stored layout.
struct StoredColumns {
  DType type;
  const char* blocks[kStepBlocks];  // Each output's first element in each block.
  int64_t pitch;                    // Bytes from one input to the next.
  int depth;
  Ahead ahead;
};

// Where a product's sums go, and in int8 what they are multiplied by.
struct ScaledSums {
  float* sums;  // Row-major and aligned.
  int64_t pitch;
  const float* token_scales;
  const float* output_scales;  // Aligned.
  const char* next_left;       // The left operand of the next product, to be fetched into L2.
};

// One step of kPackedOutputs outputs in bf16, whose stored panel is that wide, and some tokens.
struct StoredProduct {
  const char* inputs;  // Rows of x, which are padded with zeros to whole groups.
  int64_t input_pitch;
  int tokens;
  const char* blocks[kStepBlocks];
  int depth;
  float* sums;        // [token][kPackedOutputs], aligned.
  const float* bias;  // In the first step, where it takes the place of the sums. Aligned.
  // In the last step, each token's row. `outputs` results go there, from element `first_output` on.
  char* const* y;
  int64_t first_output;
  int outputs;
  // To be fetched into L2.
  const char* next_blocks[kStepBlocks];
  Ahead next_inputs;
};

// An instruction set gives the first two, or else the last.
struct DotProjectionKernels {
  // Makes `groups` groups of those columns of a panel, with zeros past the depth.
  void (*pack_columns)(const StoredColumns& from, int groups, char* to, float* scales);
  // sums += left · right, with the scales.
  void (*add_product)(const DotProduct& product, const ScaledSums& to);
  // sums += inputs · weights.
  void (*add_stored)(const StoredProduct& product);
};

}  // namespace attnd::cpu
