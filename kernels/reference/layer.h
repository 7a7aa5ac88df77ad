// A fused layer in float64, and a sample of one for checking a device against it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/api/backend.h"
#include "kernels/api/rules/latent_stages.h"
#include "kernels/reference/pages.h"
#include "kernels/reference/projection.h"

namespace attnd::reference {

// These two are the steps of HeadRules, on one head. `angles` is a position's row of its table.
void Normalize(std::span<double> head, std::span<const float> weights, double epsilon);
void Rotate(std::span<double> head, std::span<const float> angles, bool interleaved);

struct LayerOptions {
  int32_t hidden = 1;  // A token's inputs, and its outputs.
  bool bias = false;
  bool q_norm = false;
  bool k_norm = false;
  int32_t rotary_dim = 0;  // 0 is off.
  bool interleaved = false;
  // Makes it a LatentLayer. Then q_norm needs a query latent, and rotary_dim is 0 or R.
  std::optional<LatentSizes> latent;
};

// The weights that only a LatentLayer has.
struct LatentSample {
  // The bytes of k_up or v_up as one table.
  static std::vector<uint8_t> TableOf(std::span<const Linear> heads);

  std::optional<Projection> q_projection;  // This and the next are present together.
  std::optional<Linear> q_up;
  std::vector<Linear> k_up;  // One for each head, with no bias.
  std::vector<Linear> v_up;
};

// Each sequence's queries are also its last keys, and its earlier keys are already in the pages.
struct LayerSample {
  // `problem` is paged, and no sequence has more queries than keys. The tables are random too, and
  // so are the tokens' rows in the rotary table.
  LayerSample(Problem problem, const LayerOptions& options, uint32_t seed);

  Problem problem;
  LayerOptions options;
  Projection qkv_projection;  // In a LatentLayer, that of `down`.
  Projection out_projection;
  Linear qkv;
  Linear out;
  LatentSample latent;
  std::vector<float> q_norm;  // Each table is empty when its step is off.
  std::vector<float> k_norm;
  float norm_epsilon = 0.05F;  // Large enough to affect the result.
  std::vector<float> rotary;
  std::vector<int32_t> positions;
  std::vector<uint8_t> masks;
  std::vector<int32_t> indices;
  std::vector<uint8_t> bias;
  std::vector<uint8_t> x;
  std::vector<uint8_t> q;  // What the reference makes of x.
  Pages pages;             // `after` holds the reference's new tokens.

  // A run's results.
  std::vector<uint8_t> y;
  std::vector<CacheBytes> held;
};

// How a sample is run. Of each projection, only the kernel and the plan are read.
struct LayerRun {
  BoundProjection qkv;
  BoundProjection q_up;
  BoundProjection out;
  std::span<const TokenRows> rows;  // Unless it is empty, these stand in for x and y.
};

// Packs the sample's weights, uploads its tables and pages, and fills y and `held`. A cancelled run
// fills `held` too.
absl::Status RunOn(Device& device, LayerSample& sample, std::span<const Pass> passes, LayerRun run,
                   const RunControl& control = {});

// Checks that the new tokens, and nothing else, were stored. It then compares y with the
// reference's attention to the stored values, so that a code which rounded the other way is no
// fault. Each stage may add its own tolerance.
absl::Status Compare(const LayerSample& sample);

}  // namespace attnd::reference
