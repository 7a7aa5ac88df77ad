// Dependent launch: a kernel starts, and reads its tables, while the one before it is still
// running. Before sm_90 the kernels simply take turns.
#pragma once

#include <cuda_runtime.h>

namespace attnd::cuda {

// The next kernel may start once every block has called this or ended.
__device__ __forceinline__ void LetNextStart() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when the previous kernel has ended, and its writes can be read.
__device__ __forceinline__ void AwaitPrevious() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a kernel that calls AwaitPrevious.
template <auto Kernel, typename... Parameters>
cudaError_t LaunchEarly(dim3 blocks, int threads, int shared_bytes, cudaStream_t stream,
                        const Parameters&... parameters) {
  // A newer GPU may be running sm_80's PTX, which does not wait.
  thread_local cudaFuncAttributes code;
  thread_local int code_device = -1;
  int device = 0;
  cudaError_t error = cudaGetDevice(&device);
  if (error == cudaSuccess && device != code_device) error = cudaFuncGetAttributes(&code, Kernel);
  if (error != cudaSuccess) return error;
  code_device = device;
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = blocks,
                                  .blockDim = dim3(threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shared_bytes),
                                  .stream = stream,
                                  .attrs = &early,
                                  .numAttrs = code.ptxVersion >= 90 ? 1u : 0u};
  return cudaLaunchKernelEx(&config, Kernel, parameters...);
}

}  // namespace attnd::cuda
