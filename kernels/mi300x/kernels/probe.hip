#include "kernels/gpu/kernels/portable.cuh"
#include "kernels/mi300x/kernels/probe.h"

namespace attnd::mi300x {
namespace {

constexpr int kProbeThreads = 256;  // As in the kernels whose placement matters.

// s_getreg_b32's operand for the four bits of XCC_ID: the register, and the size less one.
constexpr int kXccId = 20 | (3 << 11);

__global__ __launch_bounds__(kProbeThreads) void Probe(uint32_t* xcc_ids) {
  if (threadIdx.x == 0) xcc_ids[blockIdx.x] = __builtin_amdgcn_s_getreg(kXccId);
}

}  // namespace

hipError_t LaunchProbe(uint32_t* xcc_ids, uint32_t workgroups, hipStream_t stream) {
  return gpu::LaunchInTurn<Probe>(workgroups, kProbeThreads, stream, xcc_ids);
}

}  // namespace attnd::mi300x
