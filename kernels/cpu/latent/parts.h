// Norms and rotates the parts of a fused MLA layer's heads.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/api/rules/head_parts.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

// Makes every part of one token. `positions` is read only for a part that rotates.
void MakeParts(const MicroKernels& micro, const HeadParts& all, std::span<const int32_t> positions,
               int64_t token);

}  // namespace attnd::cpu
