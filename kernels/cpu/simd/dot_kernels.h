// The inner loops of an instruction set that adds several products into each 32-bit lane: four of
// int8 or two of bf16. Those elements are a group.
//
// A product's left operand is plain rows. Its right one is packed in panels, each
// [group][tile_columns][4 bytes]. Vectors therefore run across keys in the scores, and along D in
// the output. With 64 columns and 64 keys, K is [D/4][64][4] and V is [D/64][16][64][4].
#pragma once

#include <cstdint>

#include "kernels/api/problem.h"
#include "kernels/cpu/simd/dot_projection_kernels.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

inline constexpr int kGroupBytes = 4;
inline constexpr int kDotLanes = 16;
// Keys are packed and multiplied in multiples of this, and so are the floats of a row.
inline constexpr int kGranule = 64;

struct DotProduct {
  const char* left;
  int64_t left_pitch;     // In bytes, like panel_pitch.
  const int32_t* starts;  // The initial sum for each row of a signed left operand, as in PackedRow.
  const char* right;
  int64_t panel_pitch;
  int rows;     // A multiple of tile_rows.
  int columns;  // A multiple of tile_columns.
  int groups;   // A multiple of tile_groups.
  Ahead ahead;
  RowsAhead unpacked;  // Rows of K or V that are packed next.
};

// An element is its code times `scale`, plus the centre's element where `centred` is 1. In bf16,
// the code is the element.
struct PackedRow {
  float scale = 1;
  float centred = 0;
  // The initial value of its sums as a left operand, which undoes the right operand's bias.
  int32_t start = 0;
};

// Some rows of an item. Its arrays are aligned, and have a whole number of vectors.
struct Band {
  // The lines have an entry for each row, and `scores` and `output` are row-major.
  Panel panel;
  int rows;
  int64_t score_pitch;  // In floats, like output_pitch.
  int64_t output_pitch;
  char* probabilities;  // Packed rows.
  int64_t probability_pitch;
  float* query_scale;
  float* centre_score;  // The row's score with the keys' centre.
  float* weight_scale;
};

// PackedRow's fields for a run of keys. Aligned. In bf16 they are the scales that the pages keep
// for each token, or all null.
struct KeyScales {
  float* key;
  float* centred;
  float* value;
};

struct DotKernels {
  const char* name;
  Precision precision;  // kInt8, or kExact for bf16.
  int tile_rows;
  int tile_columns;  // Divides kGranule.
  int tile_groups;
  // A step is the keys of one softmax, which in int8 share a scale in each row's probabilities. A
  // band is the rows that pass over a panel before the next one is read.
  int step_keys;
  int band_rows;
  int64_t item_bytes;  // What an item's Q and output may take of a core's L2.
  // With up to this many rows on a KV head, packing costs more than decoding them in place.
  int decode_rows;

  // Products run between these two calls, on one thread.
  void (*enter)();
  void (*leave)();

  // In these two, `count` is a multiple of kGranule, and all arrays are aligned. A row that is not
  // finite gets a scale that is not. `centre` may be null, and is subtracted where that leaves the
  // row smaller.
  PackedRow (*pack_row)(const float* from, int count, const float* centre, char* to);
  // These two make one group of each panel. In int8, it comes from rows that lie `count` floats
  // apart, with a scale each. In bf16, it comes from two rows of that type, at any address.
  void (*pack_group)(const float* from, int count, char* to, int64_t panel_pitch, float* scales);
  void (*pack_pair)(const char* const* rows, int count, char* to, int64_t panel_pitch);
  // Makes kDotLanes columns of a panel from as many packed rows, for a signed left operand. The
  // rows are read in whole vectors, at any address.
  void (*transpose)(const char* const* rows, int groups, char* to);

  // scores = queries · keys, with the scales and the centre.
  void (*score)(const DotProduct& product, const Band& band, const KeyScales& scales);
  // These three work on `count` scores of each row, whose first key is `first_key`.
  void (*modify)(const Band& band, int32_t first_key, int count, float softcap);
  void (*hide)(const Band& band, int32_t first_key, int count);
  // Leaves the probabilities, times their values' scales, in packed rows.
  void (*softmax)(const Band& band, int count, const KeyScales& scales);
  // output = output * decay + probabilities · values.
  void (*accumulate)(const DotProduct& product, const Band& band);

  DotProjectionKernels projection;

  int element_bytes() const { return precision == Precision::kInt8 ? 1 : 2; }
  int group_size() const { return kGroupBytes / element_bytes(); }
};

}  // namespace attnd::cpu
