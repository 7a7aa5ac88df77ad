// Writes a step's new tokens into their pages.
#pragma once

#include <cstdint>

#include "kernels/api/problem.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

// Stores one token of tensors.k and tensors.v at its slot, if it has one.
void StoreToken(const MicroKernels& micro, const Problem& problem, const Tensors& tensors,
                int64_t token);

}  // namespace attnd::cpu
