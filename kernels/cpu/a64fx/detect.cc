#include "kernels/cpu/a64fx/detect.h"

#include <algorithm>

#include <sys/auxv.h>
#include <unistd.h>

#include "kernels/cpu/a64fx/sdot.h"
#include "kernels/cpu/a64fx/sve_kernels.h"

namespace attnd::a64fx {

int SveBits() {
#ifdef __aarch64__
  if ((getauxval(AT_HWCAP) & HWCAP_SVE) != 0) return sve::VectorBits();
#endif
  return 0;
}

int CacheLineBytes() {
  static const int bytes = std::max<int>(sysconf(_SC_LEVEL1_DCACHE_LINESIZE), cpu::kCacheLine);
  return bytes;
}

std::vector<cpu::MicroKernels> SupportedMicroKernels() {
#ifdef __aarch64__
  if (SveBits() > 0) return {sve::Table()};
#endif
  return {};
}

std::vector<cpu::DotKernels> SupportedDotKernels() {
#ifdef __aarch64__
  if (SveBits() == sve::kSdotBits) return {sve::SixRowKernels(), sve::FiveRowKernels()};
#endif
  return {};
}

std::string Caveat() {
#ifdef __aarch64__
  return "the Arm back end has run under emulation, and not yet on A64FX hardware or any other Arm "
         "processor; check-device tests it on yours";
#else
  return "";
#endif
}

}  // namespace attnd::a64fx
