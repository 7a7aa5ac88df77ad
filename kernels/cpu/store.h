// Writes a step's new tokens into their pages.
#pragma once

#include <cstdint>

#include "kernels/api/problem.h"

namespace attnd::cpu {

// Stores tokens [first, first + count) of tensors.k and tensors.v at their slots.
void StoreTokens(const Problem& problem, const Tensors& tensors, int64_t first, int64_t count);

}  // namespace attnd::cpu
