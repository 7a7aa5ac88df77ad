// A call on its way through a device.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <prometheus/counter.h>

#include "absl/container/inlined_vector.h"
#include "kernels/api/backend.h"
#include "server/engine/planning/tuned_setting.h"
#include "server/engine/queue/admission.h"
#include "server/scheduler/attention/scheduler.h"
#include "server/scheduler/fairness/fair_share.h"

namespace attnd::engine {

using Clock = std::chrono::steady_clock;
using scheduler::IdentityKey;

// Whom a call is for, and where its memory is counted. The reservation outlasts the call.
struct Requester {
  IdentityKey identity = nullptr;
  Admission::Reservation* reservation = nullptr;  // May be null.
};

template <typename Kind>
struct Checked {
  const Kind* kernel;
  std::string name;
  absl::Status check;  // The kernel serves only when this is OK.
  prometheus::Counter* flops;
};
using CheckedKernel = Checked<Kernel>;
using CheckedProjectionKernel = Checked<ProjectionKernel>;

// Null if none has the name.
template <typename Kind>
const Checked<Kind>* FindKernel(const std::vector<Checked<Kind>>& kernels,
                                const std::string& name) {
  const auto found = std::ranges::find(kernels, name, &Checked<Kind>::name);
  return found == kernels.end() ? nullptr : &*found;
}

// The refusals of a call that names no kernel, and of one that names a kernel with this `check`.
absl::Status OnlyDisabledKernels();
absl::Status Unfit(const char* field, const std::string& name, const absl::Status& check);

// A launch has at most one pass of each of these.
inline constexpr std::array kPhases = {scheduler::Phase::kDecode, scheduler::Phase::kPrefill};

// How a problem runs on a device.
struct Route {
  // Parallel to kPhases, and null where the problem has no such sequence. A problem with no queries
  // at all counts as decoding.
  std::array<const CheckedKernel*, kPhases.size()> kernels{};
  std::array<const Setting*, kPhases.size()> tuned{};  // Null for the kernel's defaults.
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

// The number of items, or RESOURCE_EXHAUSTED when a plan would be too large.
absl::StatusOr<int64_t> CheckPlanSize(const Problem& problem, const Tiling& tiling,
                                      scheduler::Phase phase);
absl::StatusOr<int64_t> CheckPlanSizes(const Problem& problem, const Route& route);
// Counts the memory of plans with that many items in all against the queue, unless it is small. A
// request of a few bytes can make a plan of hundreds of megabytes.
absl::Status AdmitPlans(int64_t items, const Requester& requester);

// How one product runs.
struct Schedule {
  std::string_view kernel;
  Stationary stationary = Stationary::kInput;
  TileShape shape;
  int32_t block = 0;
};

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
  std::vector<Schedule> projections;
};

using Done = std::function<void(const absl::StatusOr<Report>&)>;

class PlannedProjection;

struct ProductCall {
  std::shared_ptr<const PlannedProjection> planned;
  const Weight* weight = nullptr;
  // Without a weight, these are packed for the call.
  const void* inline_weight = nullptr;
  const void* inline_bias = nullptr;
};

// A product by itself, or the two around a fused layer's attention with what else that needs.
struct Products {
  absl::InlinedVector<ProductCall, 2> calls;
  absl::InlinedVector<TokenRows, 1> rows;
  HeadRules heads;
  std::span<const int32_t> positions;
};

// Attention, a product, or a fused layer, which has both. What it points to is borrowed until
// `done`, which is called exactly once, on any thread.
struct DeviceCall {
  const Problem* problem = nullptr;
  Tensors tensors;
  std::stop_token stop;
  Done done;
  const Products* products = nullptr;
  IdentityKey identity = nullptr;  // Whose device time it is.
};

struct Job {
  DeviceCall call;
  Route route;
  Seconds estimate{};
  Seconds shareable{};  // The part of it that a launch with the same weights has paid already.
  Clock::time_point submitted;
  uint64_t serial = 0;                       // Of a long call.
  absl::StatusOr<Report> result = Report();  // Set by its launch.
};

// Whether a short call may run on the thread that hands it in, which saves waking another.
enum class Thread : uint8_t { kAny, kOther };

}  // namespace attnd::engine
