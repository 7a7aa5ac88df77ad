// The entry point of libattnd_cuda.so, and the list of NVIDIA kernels.
#include <array>

#include "kernels/api/backend.h"
#include "kernels/cuda/decode.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/general.h"
#include "kernels/cuda/resources.h"
#include "kernels/hopper/kernels.h"

namespace attnd::cuda {
namespace {

absl::StatusOr<int> CountDevices() {
  int driver = 0;
  ATTND_CUDA_TRY(cudaDriverGetVersion(&driver));
  if (driver == 0) return absl::NotFoundError("no NVIDIA driver is installed");
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorNoDevice) return 0;
  if (error != cudaSuccess) return ToStatus(error, "cudaGetDeviceCount");
  return count;
}

absl::StatusOr<Backend> Open(int index, const BackendOptions& options) {
  return OpenDevice(index, options,
                    std::array{DecodeKernel(), hopper::Fp8Kernel(), hopper::PrefillKernel(),
                               hopper::WideKernel(), GeneralKernel()});
}

}  // namespace
}  // namespace attnd::cuda

extern "C" __attribute__((visibility("default")))
const attnd::Module attnd_module = {ATTND_VERSION, attnd::cuda::CountDevices, attnd::cuda::Open};
