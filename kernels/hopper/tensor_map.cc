#include "kernels/hopper/tensor_map.h"

#include <array>

#include <cudaTypedefs.h>

#include "kernels/cuda/resources.h"

namespace attnd::hopper {

cudaError_t EncodeRowMap(CUtensorMap& map, const void* tensor, int64_t rows, int heads, int dim,
                         int box_rows) {
  static const auto encode =
      cuda::FindInDriver<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  if (encode == nullptr) return cudaErrorSymbolNotFound;

  const cuuint32_t box_height = box_rows;
  const cuuint32_t pieces = dim / kSwizzleElements;
  const cuuint64_t row_bytes = cuuint64_t{2} * heads * dim;
  const std::array<cuuint64_t, 4> sizes = {kSwizzleElements, box_height, cuuint64_t{pieces} * heads,
                                           static_cast<cuuint64_t>(rows) + 1};
  const std::array<cuuint64_t, 3> strides = {row_bytes, cuuint64_t{2} * kSwizzleElements,
                                             row_bytes};
  const std::array<cuuint32_t, 4> box = {kSwizzleElements, box_height, pieces, 1};
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address lies outside the tensor.
  void* base = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(tensor) - box_rows * row_bytes);
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), base, sizes.data(), strides.data(),
             box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace attnd::hopper
