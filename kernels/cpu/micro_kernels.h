// The inner loops that an instruction set gives to the tiled driver.
//
// Vectors run across query rows, so every array of a panel is [line][row]. Softmax then needs no
// reduction across lanes, K and V need no transposing, and no head size needs a vector tail.
#pragma once

#include <cstdint>

#include "kernels/api/dtype.h"

namespace attnd::cpu {

// The rows that one pass over a tile serves. Every line is vectors * lanes wide and aligned.
struct Panel {
  int vectors;
  float* queries;  // [key_dim]
  float* scores;   // [tile keys + strip]
  float* output;   // [value_dim, rounded up to a strip]
  // One line each.
  float* max;
  float* sum;
  float* decay;  // What the last softmax's new maximum does to earlier sums.
  float* slope;
  int32_t* alibi_origin;
  int32_t* key_begin;
  int32_t* key_end;
};

// Rows of K or V as floats. They may be read up to a strip past `count`, and past `dim`.
struct FloatRows {
  const float* data;
  int64_t pitch;
  int count;
  int dim;
};

struct MicroKernels {
  const char* name;
  int lanes;
  int panel_vectors;  // The most in a panel.
  int strip;          // Lines that one register tile of a product makes.

  void (*widen)(DType type, const void* from, int count, float* to);
  // scores = scale * keys queries.
  void (*score)(const Panel& panel, FloatRows keys, float scale);
  // These three work on `count` lines of scores, whose first is key `first_key`.
  void (*modify)(const Panel& panel, int32_t first_key, int count, float softcap);
  void (*hide)(const Panel& panel, int32_t first_key, int count);
  void (*softmax)(const Panel& panel, int count);
  // output = output * decay + values^T scores.
  void (*accumulate)(const Panel& panel, FloatRows values);
};

// For any processor: four lanes, in whatever instructions the compiler's baseline has.
MicroKernels PortableMicroKernels();

}  // namespace attnd::cpu
