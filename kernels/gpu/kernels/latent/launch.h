// The kernels that a fused MLA layer adds. Neither can be cancelled, so each writes all its
// outputs.
#pragma once

#include <cstdint>

#include "kernels/api/rules/head_parts.h"
#include "kernels/gpu/kernels/vendor.h"

namespace attnd::gpu {

// `positions` is [tokens], or null if no part rotates.
Error LaunchHeadParts(const HeadParts& parts, const int32_t* positions, StreamHandle stream);

// For any product. A token's bits do not depend on the others, nor may they in a vendor's own.
Error LaunchHeadProduct(const HeadProduct& product, StreamHandle stream);
using HeadProductLauncher = decltype(&LaunchHeadProduct);

}  // namespace attnd::gpu
