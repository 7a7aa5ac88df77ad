#include "kernels/x86/micro_kernels.h"

namespace attnd::x86 {

std::vector<cpu::MicroKernels> SupportedMicroKernels() {
  std::vector<cpu::MicroKernels> supported;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    supported.push_back(Avx512MicroKernels());
  }
  // Every processor with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    supported.push_back(Avx2MicroKernels());
  }
#endif
  return supported;
}

}  // namespace attnd::x86
