// The dot product of AVX-512 BF16.
#pragma once

#include <cstdint>

#include "kernels/base/host_device.h"

namespace attnd::x86 {

// `Owner` is private to its source file, so that no code made with this is linked into another.
template <typename Owner>
struct Bf16Dots {
  using Sums = float __attribute__((vector_size(64)));
  using Pairs = int32_t __attribute__((vector_size(64)));

  // Adds each lane's two products to its sum. Denormals count as 0.
  ATTND_SHARED static void Add(Sums& sums, Pairs a, Pairs b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  }
};

}  // namespace attnd::x86
