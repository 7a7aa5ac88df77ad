// The perf events that tell how often each processor's last cache is hit and missed.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cpu/host/host.h"

namespace attnd::cpu {

struct CacheEvent {
  uint32_t type;  // As in perf_event_attr.
  uint64_t config;
  // What each occurrence adds, which may be negative.
  int hit_bytes;
  int miss_bytes;
};

// None for Processor::kOther. They are a core's own, so a thread may count them without privilege.
std::vector<CacheEvent> CacheEventsOf(Processor processor);

}  // namespace attnd::cpu
