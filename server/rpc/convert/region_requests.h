// Validates a request for a GPU region, whether gRPC or a region socket carried it.
#pragma once

#include <functional>

#include "attnd/v1/attnd.pb.h"
#include "server/engine/devices/router.h"
#include "server/store/region.h"

namespace attnd::rpc {

// Opens the memory. It blocks, and belongs on the store's housekeeper, behind the closing of
// earlier regions.
using OpenRegion = std::function<absl::StatusOr<store::RegionMemory>()>;

// The result borrows `request`, which has `cuda` set.
absl::StatusOr<OpenRegion> ReadGpuRegion(const v1::RegisterRegionRequest& request,
                                         const engine::Router& router);

}  // namespace attnd::rpc
