// Chooses a device and kernels for each call.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "server/engine/devices/worker.h"

namespace attnd::engine {

// Where the caller wants attention to run. An empty name leaves the choice to the engine.
struct Placement {
  std::string device;
  std::string kernel;
  scheduler::Mapping mapping = scheduler::Mapping::kAuto;
};

struct Choice {
  Worker* worker = nullptr;
  Route route;
};

struct ProjectionChoice {
  Worker* worker = nullptr;
  std::shared_ptr<const PlannedProjection> planned;
};

// Owns the devices' workers. All methods but Add are thread-safe. Errors call a name `field`.
class Router {
 public:
  void Add(std::unique_ptr<Worker> worker) { workers_.push_back(std::move(worker)); }

  const std::vector<std::unique_ptr<Worker>>& workers() const { return workers_; }
  absl::StatusOr<Worker*> FindWorker(const char* field, const std::string& name) const;
  // The worker with that name, or all of them if it is empty.
  absl::StatusOr<std::span<const std::unique_ptr<Worker>>> Named(const char* field,
                                                                 const std::string& name) const;

  absl::StatusOr<Choice> Choose(const Problem& problem, const Placement& placement) const;
  // An empty `device` leaves that choice to the engine.
  absl::StatusOr<ProjectionChoice> Choose(const Projection& projection, const std::string& device,
                                          const ProjectionPlacement& placement) const;

 private:
  std::vector<std::unique_ptr<Worker>> workers_;
};

}  // namespace attnd::engine
