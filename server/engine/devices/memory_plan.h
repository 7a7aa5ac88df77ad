// Divides the host's memory among all that the server holds, so that its limits together fit.
#pragma once

#include <cstdint>

namespace attnd::engine {

// What the operator has set, in bytes. 0 leaves it to the plan.
struct MemoryOptions {
  int64_t queue_bytes = 0;
  int64_t message_bytes = 0;
  // For each device.
  int64_t pool_bytes = 0;
  int64_t weight_bytes = 0;
};

struct HostMemory {
  int64_t limit = 0;            // The machine's, or the cgroup's.
  int64_t resident = 0;         // What the process has taken by the time that its devices are open.
  int64_t scratch = 0;          // What devices may take to work in.
  int devices = 0;              // How many keep their pools and weights in host memory.
  bool integrated_gpu = false;  // Such a GPU copies each call's tensors into host memory.
};

struct MemoryPlan {
  int64_t queue_bytes = 0;
  int64_t message_bytes = 0;
  int64_t backlog_bytes = 0;  // Of requests that wait for room, or are sent ahead.
  int64_t buffer_bytes = 0;   // Of large messages, kept from call to call.
  int64_t connections = 0;
  // Calls are copied into host memory, so their tensors in host regions count against the queue.
  bool copies_to_host = false;
  // Pools, weights, uploads, host regions, records and batch descriptions together.
  int64_t state_bytes = 0;
  // The sum of it all. It passes the host's limit only if that is tiny, or if options ask for more.
  int64_t total_bytes = 0;
};

// What a GPU may come to take of the host's memory: the pinned buffers of its spare streams, and
// its copies of page tables.
inline constexpr int64_t kHostBytesOfGpu = int64_t{528} << 20;

// The CPU device's working memory on a host with that limit.
int64_t ScratchFor(int64_t host_limit);

MemoryPlan PlanMemory(const HostMemory& host, const MemoryOptions& options);

}  // namespace attnd::engine
