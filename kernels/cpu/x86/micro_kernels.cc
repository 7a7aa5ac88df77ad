#include "kernels/cpu/x86/micro_kernels.h"

#ifdef __x86_64__
#include <sys/syscall.h>
#include <unistd.h>
#endif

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
  for (cpu::MicroKernels& micro : supported) micro.drops_prefetches = __builtin_cpu_is("amd");
#endif
  return supported;
}

std::vector<cpu::DotKernels> SupportedDotKernels() {
  std::vector<cpu::DotKernels> supported;
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq")) return supported;
  // Linux 5.16 and later grant the tiles on request. Without that, their first use is SIGILL.
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  if (__builtin_cpu_supports("amx-int8") && __builtin_cpu_supports("amx-bf16") &&
      __builtin_cpu_supports("avx512bf16") &&
      syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
    supported = {AmxInt8Kernels(), AmxBf16Kernels()};
  }
  if (__builtin_cpu_supports("avx512vnni")) supported.push_back(VnniKernels());
  if (__builtin_cpu_supports("avx512bf16")) supported.push_back(Avx512Bf16Kernels());
#endif
  return supported;
}

std::vector<cpu::DecodeProducts> SupportedDecodeProducts() {
#ifdef __x86_64__
  // Processors with AMX put their bf16 arithmetic there, and keep decode in f32.
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      !__builtin_cpu_supports("amx-bf16")) {
    return {Avx512Bf16DecodeProducts()};
  }
#endif
  return {};
}

}  // namespace attnd::x86
