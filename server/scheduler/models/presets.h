// Devices that a plan can be explained for without having one.
#pragma once

#include <span>
#include <string>

#include "kernels/api/plan.h"
#include "kernels/api/topology.h"

namespace attnd::scheduler {

struct Preset {
  std::string name;
  Topology topology;
  Tiling tiling;  // A typical one for the device.
};

std::span<const Preset> Presets();

}  // namespace attnd::scheduler
