// The x86 dot-product kernels on a model of their instructions, for machines without them. The
// model is built for AVX2, so call these only where that is present.
#pragma once

#include <array>

#include "kernels/cpu/simd/dot_kernels.h"

namespace attnd::test {

// Their names have "modelled" in place of "x86".
std::array<cpu::DotKernels, 4> ModelledDotKernels();

// Their projections read a weight in panels as wide as AVX-512's, which a device packs if it has
// these products.
cpu::ProductKernels ModelledProducts();

}  // namespace attnd::test
