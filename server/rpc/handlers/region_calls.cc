#include "server/rpc/handlers/region_calls.h"

#include "server/rpc/convert/pool_requests.h"
#include "server/rpc/convert/region_requests.h"
#include "server/rpc/convert/responses.h"
#include "server/rpc/handlers/state_call.h"

namespace attnd::rpc {
namespace {

absl::Status RegisterRegion(StateCall& call, const v1::RegisterRegionRequest& request) {
  if (!request.has_cuda()) {
    return Invalid("cuda is missing: host memory is registered on the region socket");
  }
  if (!call.services().gpu_regions)
    return Unmet("GPU regions are off over gRPC: see --gpu-regions");
  ATTND_ASSIGN(const OpenRegion map, ReadGpuRegion(request, call.engine().router()));
  ATTND_TRY(call.HoldLease(request.lease()));
  return call.On(call.store().housekeeper(), [&call, &request, map]() -> StateCall::Result {
    ATTND_ASSIGN(const auto region,
                 call.store().regions().Add(call.Name(request, "RegisterRegion"), map));
    return Serialize(ToMessage(*region));
  });
}

absl::Status FenceRegion(StateCall& call, const v1::FenceRegionRequest& request) {
  ATTND_ASSIGN(const auto region, call.store().regions().Find(call.caller(), request.region()));
  region->Fence(request.generation(),
                [&call] { call.Answer(v1::FenceRegionResponse()).IgnoreError(); });
  return absl::OkStatus();
}

absl::Status UnregisterRegion(StateCall& call, const v1::UnregisterRegionRequest& request) {
  call.store().regions().Unregister(call.caller(), request.region());
  return call.On(call.store().housekeeper(), EmptyResponse);
}

}  // namespace

std::vector<Method> RegionMethods() {
  return {StateMethod<RegisterRegion>("RegisterRegion"), StateMethod<FenceRegion>("FenceRegion"),
          StateMethod<UnregisterRegion>("UnregisterRegion")};
}

}  // namespace attnd::rpc
