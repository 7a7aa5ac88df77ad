#include "server/rpc/handlers/region_calls.h"

#include "server/rpc/convert/pool_requests.h"
#include "server/rpc/convert/responses.h"
#include "server/rpc/handlers/state_call.h"

namespace attnd::rpc {
namespace {

absl::Status CheckIpcHandle(const char* field, const std::string& handle) {
  constexpr size_t kBytes = 64;
  if (handle.size() == kBytes) return absl::OkStatus();
  return Invalid(field, " has ", handle.size(), " bytes, but must have ", kBytes);
}

absl::Status RegisterRegion(StateCall& call, const v1::RegisterRegionRequest& request) {
  if (!request.has_cuda()) {
    return Invalid("cuda is missing: host memory is registered on the region socket");
  }
  if (!call.services().gpu_regions) return Unmet("GPU regions are off: see --gpu-regions");
  const v1::CudaIpc& cuda = request.cuda();
  ATTND_TRY(InRange("size", request.size(), 1, store::kMaxRegionSize));
  ATTND_TRY(InRange("cuda.offset", cuda.offset(), 0, store::kMaxRegionSize));
  ATTND_TRY(CheckAligned("cuda.offset", cuda.offset()));
  ATTND_TRY(CheckIpcHandle("cuda.memory_handle", cuda.memory_handle()));
  const bool has_event = !cuda.event_handle().empty();
  if (has_event) ATTND_TRY(CheckIpcHandle("cuda.event_handle", cuda.event_handle()));
  ATTND_ASSIGN(engine::Worker* const worker,
               call.engine().router().FindWorker("cuda.device", cuda.device()));
  ATTND_TRY(call.HoldLease(request.lease()));
  const auto map = [&, worker, has_event]() -> absl::StatusOr<store::RegionMemory> {
    Device& device = *worker->runtime();
    store::RegionMemory memory{.size = request.size(), .device = cuda.device()};
    ATTND_ASSIGN(memory.buffer,
                 device.OpenMemory(cuda.memory_handle(), cuda.offset(), memory.size));
    if (has_event) {
      ATTND_ASSIGN(memory.signal, device.OpenSignal(cuda.event_handle()));
    }
    return memory;
  };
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
