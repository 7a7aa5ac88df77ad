// A problem that owns its tensors, for checking a kernel against the reference.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "absl/status/status.h"
#include "kernels/api/problem.h"

namespace attnd::reference {

struct Sample {
  // Draws q, k and v from N(0, 1), and lets each mask entry be true three times in four.
  Sample(Problem problem, uint32_t seed);

  // Fills the outputs with NaN, so that an unwritten element shows, and lends all the buffers.
  Tensors PrepareRun();
  Tensors inputs() const;

  Problem problem;
  std::vector<uint8_t> q;
  std::vector<uint8_t> k;
  std::vector<uint8_t> v;
  std::vector<uint8_t> masks;
  std::vector<uint8_t> out;
  std::vector<float> lse;
};

// Gives the last sequence a mask over its last `keys` keys.
void AddMask(Problem& problem, int32_t keys);

// The most that |out - reference| / |reference| may be.
double ToleranceOf(DType dtype);

// Compares a sample's outputs with the reference, under the service's promised tolerances. Reads
// every `query_step`-th query of each sequence, counted back from its last.
absl::Status Compare(const Sample& sample, int query_step = 1);

}  // namespace attnd::reference
