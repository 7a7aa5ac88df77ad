#include "server/engine/devices/memory_plan.h"

#include <algorithm>

namespace attnd::engine {
namespace {

constexpr int64_t kMiB = 1 << 20;
// For threads, plans, metrics and what the allocator keeps, beside a share that grows with the
// load.
constexpr int64_t kUncountedBytes = 16 * kMiB;
// An HTTP/2 session with its TLS state, and its share of the open calls.
constexpr int64_t kConnectionBytes = 64 << 10;
constexpr int64_t kLeastShare = 16 * kMiB;

}  // namespace

int64_t ScratchFor(int64_t host_limit) {
  return std::clamp(host_limit / 16, 32 * kMiB, 448 * kMiB);
}

MemoryPlan PlanMemory(const HostMemory& host, const MemoryOptions& options) {
  MemoryPlan plan{.copies_to_host = host.integrated_gpu};
  plan.backlog_bytes = std::clamp(host.limit / 64, 4 * kMiB, 1024 * kMiB);
  plan.connections = std::clamp<int64_t>(host.limit / 32 / kConnectionBytes, 128, 1 << 16);
  const int64_t fixed = host.resident + host.scratch + kUncountedBytes + host.limit / 32 +
                        plan.backlog_bytes + plan.connections * kConnectionBytes;
  const int64_t room = host.limit - fixed;

  // A weight is held twice while it is packed. Records need room beside what was asked for.
  const int64_t asked = host.devices * (options.pool_bytes + 2 * options.weight_bytes);
  const int64_t least_state = std::max(asked + asked / 64, kLeastShare);
  const int64_t copies = host.integrated_gpu ? 2 : 1;
  const int64_t share = std::min({host.limit / 4, room / 2, room - least_state}) / copies;
  plan.queue_bytes = options.queue_bytes > 0
                         ? options.queue_bytes
                         : std::max(std::clamp(share, kLeastShare, 4096 * kMiB) / kMiB * kMiB,
                                    2 * options.message_bytes);
  // A request is held twice while it is parsed.
  const int64_t fitting = options.queue_bytes > 0 ? std::max(plan.queue_bytes / 2, host.limit / 8)
                                                  : plan.queue_bytes / 2;
  plan.message_bytes =
      std::min(options.message_bytes > 0 ? options.message_bytes : std::min(fitting, 1024 * kMiB),
               plan.queue_bytes);
  const int64_t calls = std::max(copies * plan.queue_bytes, 2 * plan.message_bytes);

  // A queue that the operator has set too large must not leave the server with no room for state.
  const bool overcommitted =
      options.queue_bytes + options.message_bytes > 0 && calls > room * 3 / 4;
  plan.state_bytes = std::max(overcommitted ? host.limit / 4 * 3 : room - calls, least_state);
  plan.total_bytes = fixed + calls + plan.state_bytes;
  return plan;
}

}  // namespace attnd::engine
