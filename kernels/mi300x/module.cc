// The entry point of libattnd_hip.so, which opens AMD's gfx942 GPUs.
#include <algorithm>
#include <cstdlib>

#include <unistd.h>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "kernels/api/backend.h"
#include "kernels/gpu/device.h"
#include "kernels/gpu/resources.h"
#include "kernels/mi300x/counters.h"
#include "kernels/mi300x/kernels/kernels.h"
#include "kernels/mi300x/kernels/probe.h"
#include "kernels/mi300x/xcds.h"

namespace attnd::mi300x {
namespace {

constexpr const char* kCaveat = "the AMD back end has not yet run on MI300X hardware";

absl::StatusOr<Profiler*> RegisterProfiler() {
#ifdef ATTND_ROCPROFILER_LIBRARY
  const char* wanted = std::getenv("ATTND_HIP_COUNTERS");
  if (wanted != nullptr && std::string_view(wanted) == "0") {
    return absl::FailedPreconditionError("ATTND_HIP_COUNTERS is 0");
  }
  // The SDK is not to be started on a machine where it has nothing to open.
  if (access("/dev/kfd", R_OK | W_OK) != 0) {
    return absl::FailedPreconditionError("/dev/kfd cannot be opened");
  }
  return Profiler::Register(ATTND_ROCPROFILER_LIBRARY);
#else
  return absl::FailedPreconditionError("the module was built without rocprofiler-sdk 1.0 or later");
#endif
}

absl::StatusOr<Profiler*> TheProfiler(const BackendOptions& options) {
  if (!options.hardware_counters) return CountersAreOff();
  static const auto* profiler = new absl::StatusOr<Profiler*>(RegisterProfiler());
  return *profiler;
}

absl::StatusOr<int> CountDevices(const BackendOptions& options) {
  TheProfiler(options).IgnoreError();  // It must be there before the runtime starts.
  int count = 0;
  const hipError_t error = hipGetDeviceCount(&count);
  // Some releases give hipErrorInvalidDevice when there is no driver.
  if (error != hipErrorNoDevice && error != hipErrorInvalidDevice) {
    ATTND_TRY(gpu::ToStatus(error, "hipGetDeviceCount"));
  }
  if (count > 0) return count;
  const bool denied = access("/dev/kfd", F_OK) == 0 && access("/dev/kfd", R_OK | W_OK) != 0;
  return absl::UnavailableError(absl::StrCat(
      denied ? "/dev/kfd cannot be opened: join the group that owns it" : "no AMD GPU was found",
      " (", kCaveat, ")"));
}

PciAddress AddressOf(const hipDeviceProp_t& device) {
  return {static_cast<uint32_t>(device.pciDomainID), static_cast<uint32_t>(device.pciBusID),
          static_cast<uint32_t>(device.pciDeviceID)};
}

absl::StatusOr<std::shared_ptr<L2Counters>> StartCounters(int index, const PciAddress& address,
                                                          int xcds, const BackendOptions& options) {
  ATTND_ASSIGN(Profiler* const profiler, TheProfiler(options));
  ATTND_ASSIGN(const int devices, CountDevices(options));
  Partition partition{.address = address, .count = 0, .xcds = xcds};
  for (int other = 0; other < devices; ++other) {
    hipDeviceProp_t device{};
    ATTND_GPU_TRY(GetDeviceProperties(&device, other));
    if (other == index) partition.index = partition.count;
    partition.count += AddressOf(device) == address ? 1 : 0;
  }
  return profiler->Start(partition);
}

// Without permission the SDK only warns, and the counters may then stand still.
absl::Status CheckHasCounted(L2Counters& counters) {
  ATTND_ASSIGN(const std::vector<CacheCounts> counts, counters.Read());
  const auto moved = [](const CacheCounts& xcd) { return xcd.hit_bytes + xcd.miss_bytes > 0; };
  if (std::ranges::any_of(counts, moved)) return absl::OkStatus();
  return absl::PermissionDeniedError("the counters did not see a kernel: they need CAP_PERFMON");
}

// The XCC of each workgroup of a launch that is too large to be resident at once.
absl::StatusOr<std::vector<uint32_t>> RunProbe(int compute_units) {
  const uint32_t workgroups = 10 * compute_units;
  const size_t bytes = workgroups * sizeof(uint32_t);
  gpu::Stream stream;
  gpu::DeviceMemory written;
  gpu::PinnedMemory fetched;
  ATTND_GPU_CHECK(gpu::Create(stream));
  ATTND_GPU_CHECK(gpu::Create(written, bytes));
  ATTND_GPU_CHECK(gpu::Create(fetched, bytes));
  ATTND_GPU_CHECK(LaunchProbe(static_cast<uint32_t*>(written.get()), workgroups, stream.get()));
  ATTND_GPU_TRY(
      MemcpyAsync(fetched.get(), written.get(), bytes, hipMemcpyDeviceToHost, stream.get()));
  ATTND_GPU_TRY(StreamSynchronize(stream.get()));
  const auto* ids = static_cast<const uint32_t*>(fetched.get());
  return std::vector(ids, ids + workgroups);
}

absl::StatusOr<DeviceInfo> Describe(int index, const hipDeviceProp_t& device) {
  hipDevice_t handle = 0;
  hipUUID uuid{};
  ATTND_GPU_TRY(DeviceGet(&handle, index));
  ATTND_GPU_TRY(DeviceGetUuid(&uuid, handle));
  return DeviceInfo{
      .name = absl::StrCat("hip:", index),
      .topology = FindXcds(kDriverNodes, AddressOf(device), device.multiProcessorCount),
      .uuid = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)}),
      // A tenth of the published rate in f16, and half of the memory bandwidth.
      .flops_per_second = 4e11 * device.multiProcessorCount,
      .bytes_per_second = 8e9 * device.multiProcessorCount,
      .caveat = absl::StrCat(kCaveat, "; scripts/check-device tests it on yours")};
}

absl::StatusOr<Backend> Open(int index, const BackendOptions& options) {
  hipDeviceProp_t device{};
  ATTND_GPU_TRY(GetDeviceProperties(&device, index));
  if (!absl::StartsWith(device.gcnArchName, "gfx942")) {
    return absl::FailedPreconditionError(
        absl::StrCat(device.name, " is ", device.gcnArchName, ", but gfx942 is needed"));
  }
  ATTND_GPU_TRY(SetDevice(index));
  ATTND_ASSIGN(DeviceInfo info, Describe(index, device));
  const auto xcds = static_cast<int>(info.topology.domains.size());

  const auto started = StartCounters(index, AddressOf(device), xcds, options);
  ATTND_ASSIGN(const std::vector<uint32_t> xcc_ids, RunProbe(device.multiProcessorCount));
  if (auto warning = CheckPlacement(xcc_ids, xcds)) info.warnings.push_back(*std::move(warning));
  const absl::Status counting = started.ok() ? CheckHasCounted(**started) : started.status();
  const auto read_counters =
      [counting,
       counters = started.value_or(nullptr)]() -> absl::StatusOr<std::vector<CacheCounts>> {
    ATTND_TRY(counting);
    return counters->Read();
  };
  return gpu::OpenDevice({.index = index,
                          .properties = device,
                          .info = std::move(info),
                          .kernels = AttentionKernels(),
                          .projection_kernels = ProjectionKernels(),
                          .read_counters = read_counters},
                         options);
}

}  // namespace
}  // namespace attnd::mi300x

extern "C" __attribute__((visibility("default"))) const attnd::Module attnd_module = {
    ATTND_VERSION, attnd::mi300x::CountDevices, attnd::mi300x::Open};
