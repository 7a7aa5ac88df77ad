// Runs a sample on a device.
#pragma once

#include <span>

#include "kernels/api/backend.h"
#include "kernels/reference/sample.h"

namespace attnd::reference {

// Fills the sample's outputs. Pages are put in the device's own memory for the run, and it is an
// error if they then hold anything but what they should.
absl::Status RunOn(Device& device, Sample& sample, std::span<const Pass> passes,
                   const RunControl& control = {});

}  // namespace attnd::reference
