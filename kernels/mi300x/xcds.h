// How many XCDs a device has, and whether workgroups land on them as plans assume.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "kernels/api/topology.h"

namespace attnd::mi300x {

// The address of a whole GPU. Its partitions share it.
struct PciAddress {
  // From the driver's location_id, whose low three bits number the partitions.
  static PciAddress Of(uint32_t domain, uint32_t location) {
    return {domain, (location >> 8) & 0xff, (location >> 3) & 0x1f};
  }

  uint32_t domain = 0;
  uint32_t bus = 0;
  uint32_t device = 0;

  bool operator==(const PciAddress&) const = default;
};

inline constexpr const char* kDriverNodes = "/sys/class/kfd/kfd/topology/nodes";

// A device is one partition of a GPU, with 8, 4, 2 or 1 of an MI300X's XCDs in the modes SPX, DPX,
// QPX and CPX. The driver lists the number under `nodes`. Failing that, it follows from the compute
// units, and is 1 if they are not MI300X's.
Topology FindXcds(const std::filesystem::path& nodes, const PciAddress& address,
                  int32_t compute_units);

// xcc_ids[w] is where workgroup w ran. Returns a warning unless workgroups share an XCD exactly
// when they are equal mod `xcds`. Which XCD comes first does not matter.
std::optional<std::string> CheckPlacement(std::span<const uint32_t> xcc_ids, int32_t xcds);

}  // namespace attnd::mi300x
