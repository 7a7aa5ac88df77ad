// The entry point of libattnd_cuda.so, and the list of NVIDIA kernels.
#include <cstdlib>

#include "absl/strings/escaping.h"
#include "kernels/api/backend.h"
#include "kernels/gpu/device.h"
#include "kernels/gpu/resources.h"
#include "kernels/nvidia/ampere/decode.h"
#include "kernels/nvidia/ampere/general.h"
#include "kernels/nvidia/ampere/head_product.h"
#include "kernels/nvidia/ampere/project.h"
#include "kernels/nvidia/blackwell/image.h"
#include "kernels/nvidia/blackwell/kernels.h"
#include "kernels/nvidia/cudnn/kernel.h"
#include "kernels/nvidia/hopper/kernels.h"

#ifdef ATTND_HAS_CUPTI
#include "kernels/nvidia/counters/counters.h"
#endif

namespace attnd::cuda {
namespace {

constexpr const char* kCaveat =
    "this back end has run on Hopper (H100 and H200) only, and not yet on Blackwell hardware";

absl::StatusOr<int> CountDevices(const BackendOptions& /*options*/) {
  int driver = 0;
  ATTND_GPU_TRY(DriverGetVersion(&driver));
  if (driver == 0) return absl::NotFoundError("no NVIDIA driver is installed");
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorNoDevice) return 0;
  if (error != cudaSuccess) return gpu::ToStatus(error, "cudaGetDeviceCount");
  return count;
}

// Fastest first. The last one that a problem can reach by default is the general kernel, which
// takes every problem. Those after it run only when the tuner or a request names them.
std::vector<KernelSpec> KernelsFor(const cudaDeviceProp& device) {
  std::vector<KernelSpec> kernels = {DecodeKernel(),       SparsePrefillKernel(),
                                     hopper::Fp8Kernel(),  hopper::PrefillKernel(),
                                     hopper::WideKernel(), GeneralKernel()};
  const auto add = [&](auto position, const std::vector<KernelSpec>& more) {
    kernels.insert(position, more.begin(), more.end());
  };
  add(hopper::IsHopper(device) ? kernels.end() : kernels.end() - 1, blackwell::TileKernels(device));
  kernels.push_back(hopper::LatentKernel());
#ifdef ATTND_HAS_CUDNN
  kernels.push_back(cudnn::CudnnKernel());
#endif
  if (std::getenv("ATTND_TILE_LADDER") != nullptr) {
    add(kernels.end(), blackwell::LadderKernels(device));
  }
  return kernels;
}

absl::StatusOr<gpu::Description> Describe(int index, const cudaDeviceProp& device) {
  if (!IsAmpereOrLater(device)) {
    return absl::FailedPreconditionError(absl::StrCat(device.name, " has compute capability ",
                                                      device.major, ".", device.minor,
                                                      ", but 8.0 or later is needed"));
  }
  DeviceInfo info{.name = absl::StrCat("cuda:", index),
                  .topology = {"L2", {{device.multiProcessorCount, device.l2CacheSize}}},
                  .uuid = absl::BytesToHexString({device.uuid.bytes, sizeof(device.uuid.bytes)}),
                  // The general kernel's rate, and half of Hopper's memory bandwidth.
                  .flops_per_second = 1e12 * device.multiProcessorCount,
                  .bytes_per_second = 15e9 * device.multiProcessorCount,
                  .caveat = kCaveat,
                  .caveat_applies = !hopper::IsHopper(device)};
  info.time_sliced = device.mpsEnabled == 0;
  if (info.caveat_applies) info.caveat += "; scripts/check-device tests it on yours";
  if (device.major >= 10 && !blackwell::HasTileCode(device)) {
    info.warnings.push_back(absl::StrCat(
        "this build has no Tile kernels for it, so prefill is slow: run scripts/install-tile, and "
        "build with ",
        device.major, device.minor, " among ATTND_CUDA_ARCHITECTURES"));
  }
  return gpu::Description{.index = index,
                          .properties = device,
                          .info = std::move(info),
                          .kernels = KernelsFor(device),
                          .projection_kernels = {hopper::ProjectSplitKernel(), ProjectFewKernel(),
                                                 hopper::ProjectKernel(), ProjectKernel()},
                          .score_kernels = {hopper::ScoreKernel()},
                          .multiply_heads = LaunchHeadProduct};
}

decltype(gpu::Description::read_counters) CounterReader([[maybe_unused]] int index,
                                                        const BackendOptions& options) {
  if (!options.hardware_counters) return CountersAreOff;
#ifdef ATTND_HAS_CUPTI
  return [index, counters = std::make_shared<L2Counters>(
                     Cupti::DefaultFile(), index)]() -> absl::StatusOr<std::vector<CacheCounts>> {
    ATTND_GPU_TRY(SetDevice(index));
    ATTND_ASSIGN(const CacheCounts counts, counters->Read(L2Counters::Clock::now()));
    return std::vector{counts};
  };
#else
  return [] {
    return absl::FailedPreconditionError(
        "the module was built without the CUPTI headers of CUDA 12.6 or later");
  };
#endif
}

absl::StatusOr<Backend> Open(int index, const BackendOptions& options) {
  cudaDeviceProp device{};
  ATTND_GPU_TRY(GetDeviceProperties(&device, index));
  ATTND_ASSIGN(gpu::Description description, Describe(index, device));
  description.read_counters = CounterReader(index, options);
  return gpu::OpenDevice(description, options);
}

absl::StatusOr<Backend> Offer(const cudaDeviceProp& device) {
  ATTND_ASSIGN(const gpu::Description description, Describe(0, device));
  return gpu::Offer(description);
}

}  // namespace
}  // namespace attnd::cuda

extern "C" __attribute__((visibility("default")))
const attnd::Module attnd_module = {ATTND_VERSION, attnd::cuda::CountDevices, attnd::cuda::Open};

// What the module would offer on a GPU with given properties. It needs neither that GPU nor a
// driver.
extern "C" __attribute__((visibility("default"))) const auto attnd_cuda_offer = &attnd::cuda::Offer;
