// The bytes that a projection moves between memory and the caches. Pure functions.
#pragma once

#include <span>

#include "server/scheduler/projection/projection_plan.h"

namespace attnd::scheduler {

// The bias is not counted.
struct ProjectionTraffic {
  double input_bytes = 0;
  double weight_bytes = 0;
  double output_bytes = 0;

  double total() const { return input_bytes + weight_bytes + output_bytes; }
  bool operator==(const ProjectionTraffic&) const = default;
};

// A domain's cache holds one stationary block and the moving tile that is passing over it, and
// keeps nothing from one block to the next. Each output is written once. On one domain, with M
// tokens, N inputs, K outputs and blocks of b, that is MN + ceil(M / b) NK + MK elements when the
// input stays, and ceil(K / b) MN + NK + MK when the weight does.
ProjectionTraffic ModelTraffic(const Projection& projection, const ProjectionLayout& layout);

// The traffic of each scheme, all with the same tiles.
struct SchemeTraffic {
  ProjectionTraffic no_reuse;  // 3 MNK: each multiplication moves an input, a weight and a sum.
  ProjectionTraffic input_stationary;
  ProjectionTraffic weight_stationary;
  ProjectionTraffic adaptive;

  const ProjectionTraffic& Of(Stationary order) const {
    return order == Stationary::kInput ? input_stationary : weight_stationary;
  }
};

SchemeTraffic CompareSchemes(const Projection& projection, const Topology& topology,
                             const TileShape& shape);

}  // namespace attnd::scheduler
