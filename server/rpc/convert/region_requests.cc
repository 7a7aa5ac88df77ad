#include "server/rpc/convert/region_requests.h"

#include "kernels/base/status_macros.h"
#include "server/rpc/convert/checks.h"

namespace attnd::rpc {
namespace {

absl::Status CheckIpcHandle(const char* field, const std::string& handle) {
  constexpr size_t kBytes = 64;
  if (handle.size() == kBytes) return absl::OkStatus();
  return Invalid(field, " has ", handle.size(), " bytes, but must have ", kBytes);
}

}  // namespace

absl::StatusOr<OpenRegion> ReadGpuRegion(const v1::RegisterRegionRequest& request,
                                         const engine::Router& router) {
  const v1::CudaIpc& cuda = request.cuda();
  ATTND_TRY(InRange("size", request.size(), 1, store::kMaxRegionSize));
  ATTND_TRY(InRange("cuda.offset", cuda.offset(), 0, store::kMaxRegionSize));
  ATTND_TRY(CheckAligned("cuda.offset", cuda.offset()));
  ATTND_TRY(CheckIpcHandle("cuda.memory_handle", cuda.memory_handle()));
  const bool has_event = !cuda.event_handle().empty();
  if (has_event) ATTND_TRY(CheckIpcHandle("cuda.event_handle", cuda.event_handle()));
  ATTND_ASSIGN(engine::Worker* const worker, router.FindWorker("cuda.device", cuda.device()));
  return [&request, &cuda, worker, has_event]() -> absl::StatusOr<store::RegionMemory> {
    Device& device = *worker->runtime();
    store::RegionMemory memory{.size = request.size(), .device = cuda.device()};
    ATTND_ASSIGN(memory.buffer,
                 device.OpenMemory(cuda.memory_handle(), cuda.offset(), memory.size));
    if (has_event) {
      ATTND_ASSIGN(memory.signal, device.OpenSignal(cuda.event_handle()));
    }
    return memory;
  };
}

}  // namespace attnd::rpc
