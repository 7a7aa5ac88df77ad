// How a launch's blocks find the lists of a plan.
#pragma once

#include <cstdint>

#include "kernels/base/host_device.h"

namespace attnd::gpu {

inline constexpr int kMaxDomains = 8;

// A cancelled launch's ticket count. It is past the end of any plan, with room to go on counting.
inline constexpr uint32_t kCancelled = 0x7f7f7f7f;

// A plan's lists lie end to end on the device. The hardware deals blocks to its domains in turn, so
// block b works on list b mod count, and is number b div count among those that do. A grid is a
// multiple of `count`. Lists differ in length, and may be empty.
struct Domains {
  uint32_t count;
  uint32_t first[kMaxDomains + 1];  // List d is [first[d], first[d + 1]).

  ATTND_SHARED uint32_t DomainOf(uint32_t block) const { return block % count; }
  ATTND_SHARED uint32_t RankOf(uint32_t block) const { return block / count; }
  ATTND_SHARED uint32_t SizeOf(uint32_t domain) const { return first[domain + 1] - first[domain]; }
  ATTND_SHARED uint32_t total() const { return first[count]; }

  // Where entry `rank` of a list lies, or total() if the list is shorter.
  ATTND_SHARED uint32_t IndexOf(uint32_t domain, uint32_t rank) const {
    return rank < SizeOf(domain) ? first[domain] + rank : total();
  }

  // The smallest grid that has a block for each entry.
  ATTND_SHARED uint32_t BlocksForAll() const {
    uint32_t longest = 0;
    for (uint32_t domain = 0; domain < count; ++domain) {
      if (SizeOf(domain) > longest) longest = SizeOf(domain);
    }
    return count * longest;
  }
};

}  // namespace attnd::gpu
