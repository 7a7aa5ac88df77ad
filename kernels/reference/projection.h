// A projection in float64, and a sample of one for checking a kernel against it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/api/backend.h"

namespace attnd::reference {

// A weight and its bias.
struct Linear {
  // The bias is N(0, 1), and the weight is scaled so that inputs from N(0, 1) give sums from N(0,
  // 1) too.
  Linear(const Projection& projection, uint32_t seed, bool with_bias);

  // x · Wᵀ + bias, for any number of tokens.
  std::vector<double> Apply(std::span<const double> x) const;
  // Compares y with Apply's result, as a whole and token by token. `input_sizes` has the root mean
  // square of each token's x.
  absl::Status Check(std::span<const uint8_t> y, std::span<const double> expected,
                     std::span<const double> input_sizes, double tolerance) const;
  absl::StatusOr<std::unique_ptr<Weight>> PackOn(Device& device) const;

  DType dtype;
  int32_t inputs;
  int32_t outputs;
  std::vector<uint8_t> weight;  // [outputs, inputs]
  std::vector<uint8_t> bias;    // [outputs], or empty.
};

struct ProjectionSample {
  // Draws x from N(0, 1).
  ProjectionSample(const Projection& projection, uint32_t seed, bool with_bias = true);

  // Fills y with NaN, so that an unwritten element shows, and lends x and y.
  TokenRows PrepareRun();
  std::vector<double> Expected() const;

  Projection projection;
  Linear linear;
  std::vector<uint8_t> x;
  std::vector<uint8_t> y;
};

// The most that |y - reference| / |reference| may be.
double ProjectionToleranceOf(DType dtype);

// Compares a sample's y with the reference, under the service's promised tolerances, for all
// tokens together and for each. The second form takes Expected(), for a sample that is run many
// times.
absl::Status Compare(const ProjectionSample& sample);
absl::Status Compare(const ProjectionSample& sample, std::span<const double> expected);

}  // namespace attnd::reference
