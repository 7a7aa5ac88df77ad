// What a call that has run on a device tells its caller.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/api/executor.h"
#include "server/engine/planning/projector.h"

namespace attnd::engine {

// What ran, and where the time went.
struct Report {
  std::string_view device;
  std::string kernel;
  Precision precision = Precision::kExact;
  Seconds queue{};
  Seconds plan{};
  Seconds copy{};
  Seconds compute{};
  int64_t calls = 1;  // How many shared the launch.
  std::vector<Schedule> projections;
};

using Done = std::function<void(const absl::StatusOr<Report>&)>;

}  // namespace attnd::engine
