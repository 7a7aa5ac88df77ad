// A call on its way through a device.
#pragma once

#include <array>
#include <chrono>
#include <functional>
#include <string>
#include <string_view>

#include <prometheus/counter.h>

#include "kernels/api/backend.h"
#include "server/engine/tuning.h"
#include "server/scheduler/scheduler.h"

namespace attnd::engine {

using Clock = std::chrono::steady_clock;

struct CheckedKernel {
  const Kernel* kernel;
  std::string name;
  absl::Status check;  // The kernel serves only when this is OK.
  prometheus::Counter* flops;
};

// A launch has at most one pass of each of these.
inline constexpr std::array kCovers = {scheduler::Cover::kDecode, scheduler::Cover::kPrefill};

// How a problem runs on a device.
struct Route {
  // Parallel to kCovers, and null where the problem has no such sequence. A problem with no queries
  // at all counts as decoding.
  std::array<const CheckedKernel*, kCovers.size()> kernels{};
  std::array<const Setting*, kCovers.size()> tuned{};  // Null for the kernel's defaults.
  scheduler::Mapping mapping = scheduler::Mapping::kAuto;

  Tiling TilingFor(const Problem& problem, size_t pass) const {
    const Tiling tiling = kernels[pass]->kernel->TilingFor(problem);
    return tuned[pass] == nullptr ? tiling : tuned[pass]->Adjust(tiling);
  }
  scheduler::Mapping MappingOf(size_t pass) const {
    const bool free = mapping == scheduler::Mapping::kAuto && tuned[pass] != nullptr;
    return free ? tuned[pass]->mapping : mapping;
  }
};

// RESOURCE_EXHAUSTED when the plan would be too large.
absl::Status CheckPlanSize(const Problem& problem, const Tiling& tiling, scheduler::Cover cover);
absl::Status CheckPlanSizes(const Problem& problem, const Route& route);

// What ran, and where the time went.
struct Report {
  std::string_view device;
  std::string kernel;
  Precision precision = Precision::kExact;
  Seconds queue{};
  Seconds plan{};
  Seconds copy{};
  Seconds compute{};
  int64_t calls = 1;  // That shared the launch.
};

using Done = std::function<void(const absl::StatusOr<Report>&)>;

// `problem` and the tensors are borrowed until `done`, which is called exactly once, on any thread.
struct AttendCall {
  const Problem* problem = nullptr;
  Tensors tensors;
  std::stop_token stop;
  Done done;
};

struct Job {
  AttendCall call;
  Route route;
  Seconds estimate{};
  Clock::time_point submitted;
  absl::StatusOr<Report> result;  // Set by its launch.
};

// Whether a short call may run on the thread that hands it in, which saves waking another.
enum class Thread : uint8_t { kAny, kOther };

}  // namespace attnd::engine
