// The inner loops that an instruction set gives to the tiled and decode drivers.
//
// In the tiled driver, vectors run across query rows, so every array of a panel is [line][row].
// Softmax then needs no reduction across lanes, K and V need no transposing, and no head size needs
// a vector tail. Decode has too few rows for that, so its products run along D.
#pragma once

#include <cstdint>

#include "kernels/api/dtype.h"
#include "kernels/cpu/simd/product_kernels.h"
#include "kernels/cpu/simd/upcoming.h"

namespace attnd::cpu {

// The rows that one pass over a tile serves. Every line is vectors * lanes wide and aligned.
//
// In decode a line is one vector, [line_keys][rows], and queries and output are
// [chunk][row][2 * lanes].
struct Panel {
  int vectors;
  int line_keys;   // The keys in a line of scores.
  float* queries;  // [key_dim]
  float* scores;   // [tile keys + strip]
  float* output;   // [value_dim, rounded up to a strip]
  // These have one line each. Those that hold a key's index give it relative to the line's first
  // key.
  float* max;
  float* sum;
  float* decay;  // The factor by which the last softmax's new maximum scales earlier sums.
  float* slope;
  int32_t* alibi_origin;
  int32_t* key_begin;
  int32_t* key_end;
};

// Rows that are needed later. A product may prefetch them, at an even pace.
struct RowsAhead {
  const char* const* rows = nullptr;
  int count = 0;
  int bytes = 0;
};

// Rows of K or V as floats. They may be read up to a strip past `count`, and past `dim`.
struct FloatRows {
  const float* data;
  int64_t pitch;
  int count;
  int dim;
  RowsAhead ahead;
};

// Rows of K or V as they are stored. They are read in chunks of two vectors, and `dim` is at least
// one chunk. The last chunk ends at `dim`, so it may overlap the one before, and nothing past a row
// is read. A chunk of bf16 comes as its even elements and then its odd ones, and fp8 is divided by
// kFp8Unit.
struct StoredRows {
  DType type;
  const char* const* rows;  // Valid up to a whole line of scores, and then a whole step.
  int count;
  int dim;
};

inline constexpr int kStoredRowsStep = 16;
inline constexpr float kFp8Unit = 256;

inline constexpr int kCacheLine = 64;
// As __builtin_prefetch's locality.
inline constexpr int kIntoL1 = 3;
inline constexpr int kIntoL2 = 2;

// The most rows in a decode panel. It may also have 1 or 2.
inline constexpr int kDecodePanelRows = 4;

inline constexpr int kMostLanes = 64;
inline constexpr int kMostStoredRows = 3 * kMostLanes;

struct MicroKernels {
  const char* name;
  int lanes;          // A multiple of 4 up to kMostLanes. With SVE it need not be a power of two.
  int panel_vectors;  // The most vectors in a panel's line.
  int strip;          // Lines that one register tile of a product makes.

  void (*widen)(DType type, const void* from, int count, float* to);
  // Widens fp8 or int8, and multiplies by `scale`.
  void (*dequantize)(DType type, const void* from, int count, float scale, float* to);
  // The same, rounded to bf16. Null where no product takes bf16.
  void (*dequantize_bf16)(DType type, const void* from, int count, float scale, void* to);
  // Stores floats in a float type, exactly as StoreElement does.
  void (*narrow)(DType type, const float* from, int count, void* to);
  // Stores from / scale as fp8 or int8, exactly as StoreElement does.
  void (*quantize)(DType type, const float* from, int count, float scale, void* to);
  // scores = scale * keys · queries.
  void (*score)(const Panel& panel, FloatRows keys, float scale);
  // These three work on `count` lines of scores, whose first key is `first_key`.
  void (*modify)(const Panel& panel, int32_t first_key, int count, float softcap);
  void (*hide)(const Panel& panel, int32_t first_key, int count);
  void (*softmax)(const Panel& panel, int count);
  // output = output * decay + values^T · scores.
  void (*accumulate)(const Panel& panel, FloatRows values);
  // The same two products for decode.
  void (*score_stored)(const Panel& panel, StoredRows keys, float scale, Upcoming& ahead);
  void (*accumulate_stored)(const Panel& panel, StoredRows values, Upcoming& ahead);
  // Multiplies `count` lines of decode's scores by a factor for each key. It may read a vector
  // more.
  void (*scale_keys)(const Panel& panel, const float* factors, int count);
  // Lists the first `row_pieces` of Upcoming's pieces in each of `count` rows, a multiple of 4.
  void (*list_pieces)(const char* const* rows, int count, int row_pieces, const char** pieces);
  // Adds weights[row] * relu(products[row]) to `totals`, for each row in turn. A row is a whole
  // number of aligned vectors. NaN stays NaN.
  void (*add_rectified)(FloatRows products, const float* weights, float* totals);

  ProductKernels product;
  // Whether the core drops the prefetches that it has no room for, as AMD's do. That happens
  // whenever arithmetic outruns memory, and a read of such a line then waits alone.
  bool drops_prefetches = false;
};

// Decode's products for bf16 queries alone, which take the place of those of the widest
// MicroKernels.
struct DecodeProducts {
  const char* name;
  decltype(MicroKernels::score_stored) score;
  decltype(MicroKernels::accumulate_stored) accumulate;
};

// For any processor: four lanes, in whatever instructions the compiler's baseline has.
MicroKernels PortableMicroKernels();

}  // namespace attnd::cpu
