#include "kernels/cpu/host/cache_events.h"

#include <linux/perf_event.h>

namespace attnd::cpu {
namespace {

// Fujitsu's "A64FX PMU Events Errata" 1.0: when a demand and a prefetch of one line meet in the
// refill buffer, both count as refills. The last two events count those meetings.
std::vector<CacheEvent> A64fxEvents() {
  constexpr int kLine = 256;
  return {{PERF_TYPE_RAW, 0x016, kLine, 0},        // L2D_CACHE
          {PERF_TYPE_RAW, 0x017, -kLine, kLine},   // L2D_CACHE_REFILL
          {PERF_TYPE_RAW, 0x325, kLine, -kLine},   // L2D_SWAP_DM
          {PERF_TYPE_RAW, 0x326, kLine, -kLine}};  // L2D_CACHE_MIBMCH_PRF
}

constexpr int kX86Line = 64;

// Linux takes these to be LONGEST_LAT_CACHE.REFERENCE and .MISS.
std::vector<CacheEvent> IntelEvents() {
  return {{PERF_TYPE_HARDWARE, PERF_COUNT_HW_CACHE_REFERENCES, kX86Line, 0},
          {PERF_TYPE_HARDWARE, PERF_COUNT_HW_CACHE_MISSES, -kX86Line, kX86Line}};
}

// Here Linux's generic events are the L2's, and the L3's own counters need privilege. But a core
// counts where its lines came from: those that fill L1, and those that the L2's prefetcher fetches.
std::vector<CacheEvent> ZenEvents() {
  return {{PERF_TYPE_RAW, 0x0244, kX86Line, 0},   // ls_any_fills_from_sys: this CCX
          {PERF_TYPE_RAW, 0x5c44, 0, kX86Line},   // ls_any_fills_from_sys: another CCX, or memory
          {PERF_TYPE_RAW, 0x1f71, kX86Line, 0},   // l2_pf_miss_l2_hit_l3
          {PERF_TYPE_RAW, 0x1f72, 0, kX86Line}};  // l2_pf_miss_l2_l3
}

}  // namespace

std::vector<CacheEvent> CacheEventsOf(Processor processor) {
  switch (processor) {
    case Processor::kA64fx:
      return A64fxEvents();
    case Processor::kIntel:
      return IntelEvents();
    case Processor::kZen3OrLater:
      return ZenEvents();
    case Processor::kOther:
      break;
  }
  return {};
}

}  // namespace attnd::cpu
