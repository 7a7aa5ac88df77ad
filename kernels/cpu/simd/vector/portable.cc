#include <cstring>

#include <fp16.h>

#include "kernels/cpu/simd/vector/vector_kernels.h"

namespace attnd::cpu {
namespace {

struct Portable {
  static constexpr int kLanes = 4;
  static constexpr int kStrip = 4;
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Halves = uint16_t __attribute__((vector_size(8)));
  using Shorts = int16_t __attribute__((vector_size(16)));
  using FourBytes = int8_t __attribute__((vector_size(4)));
  using EightBytes = int8_t __attribute__((vector_size(8)));

  static Floats InRegister(Floats x) { return x; }
  static Ints IntsAt(const char* bytes) { return Extend<FourBytes, Ints>(bytes); }
  static Shorts ShortsAt(const char* bytes) { return Extend<EightBytes, Shorts>(bytes); }

  template <typename Narrow, typename Wide>
  static Wide Extend(const char* bytes) {
    Narrow narrow;
    std::memcpy(&narrow, bytes, sizeof(narrow));
    return __builtin_convertvector(narrow, Wide);
  }

  static Floats FromF16(Halves halves) {
    Floats floats = {};
    for (int i = 0; i < kLanes; ++i) floats[i] = fp16_ieee_to_fp32_value(halves[i]);
    return floats;
  }

  static Halves ToF16(Floats floats) {
    Halves halves = {};
    for (int i = 0; i < kLanes; ++i) halves[i] = fp16_ieee_from_fp32_value(floats[i]);
    return halves;
  }
};

}  // namespace

MicroKernels PortableMicroKernels() { return VectorKernels<Portable>::Table("cpu-portable"); }

}  // namespace attnd::cpu
