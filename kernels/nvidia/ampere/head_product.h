// A fused MLA layer's products with k_up and v_up on NVIDIA.
#pragma once

#include "kernels/gpu/kernels/latent/launch.h"

namespace attnd::cuda {

// It takes the tensor cores for 16-bit types whose rows are whole chunks of 16 bytes, and otherwise
// the portable kernel. That choice does not depend on the tokens.
cudaError_t LaunchHeadProduct(const HeadProduct& product, cudaStream_t stream);

}  // namespace attnd::cuda
