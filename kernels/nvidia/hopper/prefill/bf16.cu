#include "kernels/nvidia/hopper/prefill/shapes.cuh"

template cudaError_t attnd::hopper::LaunchPrefillIn<__nv_bfloat16>(const Problem&,
                                                                   const cuda::Arguments&, uint32_t,
                                                                   cudaStream_t);
