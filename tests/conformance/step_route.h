// Runs a paged sample, a Select or a fused layer through a server: as a Step call, and then on
// channels.
#pragma once

#include <span>

#include "attnd/channel.h"
#include "kernels/reference/layer.h"
#include "kernels/reference/select.h"
#include "tests/support/samples.h"

namespace attnd::test {

using Channels = std::span<const client::ChannelOptions>;

// Whether a step can describe `problem`: it has one pool, and its keys stand from 0 on.
bool FitsAStep(const Problem& problem);

// Writes the prepared sample's pages to a new caller's pool, steps, and fills the sample's outputs.
// It is an error if the pages then hold anything but what they should, or if the same step on any
// of `channels` takes another kernel, or gives or stores other bits.
absl::StatusOr<v1::Execution> StepThrough(const client::Client& client, Sample& sample,
                                          const v1::Placement& placement, Channels channels);

// The same for Select.
absl::Status SelectThrough(const client::Client& client, reference::SelectSample& sample,
                           const std::string& device, Channels channels);

// The same for a fused layer, whose pages are left in `held` to be compared.
absl::Status LayerThrough(const client::Client& client, reference::LayerSample& sample,
                          const std::string& device, const std::string& projection_kernel,
                          Channels channels);

}  // namespace attnd::test
