// A problem that owns its tensors, for checking a kernel against the reference.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "absl/status/status.h"
#include "kernels/api/problem.h"
#include "kernels/reference/pages.h"

namespace attnd::reference {

struct Sample {
  // Draws q, k and v from N(0, 1), and lets each mask entry be true three times in four. Lists have
  // gaps and repeats, and keys that none of them names are NaN. A bias is N(0, 1), or -inf one time
  // in eight. With scales in the pages, the keys' magnitudes differ.
  Sample(Problem problem, uint32_t seed);

  // Fills the outputs with NaN, so that an unwritten element shows, and lends all the buffers.
  // With pages, it lays them out, and leaves Tensors::caches for the caller to fill from `before`.
  Tensors PrepareRun();
  Tensors inputs() const;
  // The inputs as the reference reads them, with the new tokens stored. They borrow `caches`.
  Tensors stored(std::vector<CacheLayer>& caches) const;

  Problem problem;
  std::vector<uint8_t> q;
  std::vector<uint8_t> k;  // Every key, contiguous and in problem.dtype, even with pages.
  std::vector<uint8_t> v;
  std::vector<uint8_t> masks;
  std::vector<int32_t> indices;
  std::vector<uint8_t> bias;
  std::vector<uint8_t> out;
  std::vector<float> lse;

  bool want_lse = true;
  int32_t appended = 0;  // With pages, the last this many keys of each sequence are new tokens.
  Pages pages;
};

// Gives the last sequence a mask over its last `keys` keys.
void AddMask(Problem& problem, int32_t keys);

// Gives a problem that has all its sequences a bias, which broadcasts over the dimensions not
// named.
struct BiasDimensions {
  bool sequences = true;
  bool heads = true;
  bool queries = true;
  bool keys = true;
};
void AddBias(Problem& problem, DType dtype, BiasDimensions has = {});

// The most that |out - reference| / |reference| may be.
double ToleranceOf(DType dtype, Precision precision = Precision::kExact);

// Compares a sample's outputs with the reference, under the service's promised tolerances for
// problem.precision, for the batch and for each sequence. Reads every `query_step`-th query of each
// sequence, counted back from its last.
absl::Status Compare(const Sample& sample, int query_step = 1);

}  // namespace attnd::reference
