// Says how a problem or a projection would be planned, on a real device or a preset one.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "server/engine/devices/router.h"
#include "server/engine/queue/requester.h"
#include "server/scheduler/models/explain.h"

namespace attnd::engine {

struct Explanation {
  std::string device;
  std::string kernel;
  Topology topology;
  Tiling tiling;
  std::vector<scheduler::MappingSummary> mappings;  // All of them.
};

// A preset device, which the server need not have.
struct ImaginedDevice {
  std::string preset;
  int32_t tile = 0;                    // Its side.
  std::optional<int64_t> cache_bytes;  // In place of the preset's.
};

struct ProjectionExplanation {
  std::string device;
  std::string_view kernel;
  Topology topology;
  scheduler::ProjectionLayout layout;
  scheduler::SchemeTraffic traffic;
};

absl::StatusOr<ProjectionExplanation> ExplainProjection(const Projection& projection,
                                                        const ImaginedDevice& device,
                                                        std::optional<Stationary> order);

// Runs the cache model for attention problems, on threads of its own. Thread-safe.
class Explainer {
 public:
  explicit Explainer(const Router& router) : router_(router) {}

  // Either refuses the call, or returns OK and calls `done`.
  // `preset` names a topology, or is empty.
  absl::Status Explain(Problem problem, const std::string& preset, const Placement& placement,
                       const Requester& requester, const std::stop_token& stop,
                       std::function<void(absl::StatusOr<Explanation>)> done);
  // Ends the waiting calls that have been stopped.
  void FlushStopped() { queue_.FlushStopped(); }

 private:
  // Leaves in `problem` what the explained kernel would run.
  absl::StatusOr<Explanation> Target(Problem& problem, const std::string& preset,
                                     const Placement& placement) const;

  const Router& router_;
  TurnQueue queue_{1};
};

}  // namespace attnd::engine
