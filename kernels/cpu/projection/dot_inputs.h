// A projection's x in the form that dot products read.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/projection/projection_kernel.h"
#include "kernels/cpu/simd/dot_kernels.h"

namespace attnd::cpu {

// Some tokens' part of one step. In bf16 there are neither scales nor starts.
struct PackedTokens {
  char* codes;
  int64_t pitch;
  float* scales;
  int32_t* starts;
};

// The codes are [step][token][the step's inputs, padded to granules]. The scales and then the
// starts follow, each [step][token]. It is a view of the run's memory.
class DotInputs {
 public:
  // From this many inputs on, the packed form fits in a run's memory, which has the size of x in
  // f32.
  static constexpr int32_t kLeastInputs = kGranule / 2;

  DotInputs(const MicroKernels& micro, const DotKernels& dot, ProductRun& run)
      : micro_(micro), dot_(dot), run_(run), projection_(run.projection) {}

  // This has the same contract as PackedInputs::Fill.
  bool Fill(Worker& worker) const;

  // The number of inputs in the step that starts at input `first`.
  int32_t DepthAt(int32_t first) const { return std::min(kStepInputs, projection_.inputs - first); }
  PackedTokens At(int32_t first, int32_t token) const;

 private:
  void Pack(int32_t first, int32_t token) const;

  const MicroKernels& micro_;
  const DotKernels& dot_;
  ProductRun& run_;
  const Projection& projection_;
};

}  // namespace attnd::cpu
