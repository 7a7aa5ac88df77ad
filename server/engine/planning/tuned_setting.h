// What tuning has found to be fastest for each class of shape.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernels/api/plan.h"
#include "kernels/api/projection.h"
#include "server/scheduler/attention/scheduler.h"

namespace attnd::engine {

inline constexpr int32_t kMostTileRows = 1 << 12;
inline constexpr int32_t kMostSplitKeys = 1 << 20;

// One way to run a pass, or a projection, which has only a kernel and `stationary`.
struct Setting {
  std::string kernel;
  int32_t tile_rows = 1;
  int32_t split_keys = 0;
  scheduler::Mapping mapping = scheduler::Mapping::kAuto;
  std::optional<Stationary> stationary;  // Absent for the adaptive order.

  // Any setting gives a tiling that the kernel can run: it never raises the rows, or splits the
  // keys of a kernel that cannot merge them. Only decode's splits are tuned.
  Tiling Adjust(Tiling tiling, scheduler::Phase phase) const;

  bool operator==(const Setting&) const = default;
};

struct TunedClass {
  std::string device_model;
  int64_t workers = 0;
  std::string shape_class;
  Setting setting;
};

// Names the class of the sequences that `phase` takes, of which there must be one. Lengths and head
// counts within a factor of two of the same power of four are in one class. Tuning files hold these
// names.
std::string ClassOf(const Problem& problem, scheduler::Phase phase);
// Tokens that round up to the same power of two are in one class, as kernels change at those.
std::string ClassOf(const Projection& projection);
bool IsProjectionClass(const std::string& name);

}  // namespace attnd::engine
