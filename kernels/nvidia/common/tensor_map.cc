#include "kernels/nvidia/common/tensor_map.h"

#include <array>

#include <cudaTypedefs.h>

#include "kernels/nvidia/common/vendor.h"

namespace attnd::hopper {
namespace {

template <size_t Rank>
cudaError_t Encode(CUtensorMap& map, const void* base, const std::array<cuuint64_t, Rank>& sizes,
                   const std::array<cuuint64_t, Rank - 1>& strides, cuuint32_t box_rows,
                   cuuint32_t box_columns = kSwizzleElements) {
  static const auto encode =
      cuda::FindInDriver<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  if (encode == nullptr) return cudaErrorSymbolNotFound;
  const std::array<cuuint32_t, 4> box = {box_columns, box_rows, 1, 1};
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  const CUresult result = encode(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, Rank, const_cast<void*>(base), sizes.data(),
      strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      box_columns == kSwizzleElements ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace

cudaError_t EncodeRowMap(CUtensorMap& map, const void* tensor, int64_t rows, int heads, int dim,
                         int stride, int box_rows) {
  const cuuint64_t head_bytes = cuuint64_t{2} * stride;
  const cuuint64_t row_bytes = head_bytes * heads;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address lies outside the tensor.
  void* base = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(tensor) - box_rows * row_bytes);
  return Encode<4>(map, base,
                   {static_cast<cuuint64_t>(dim), static_cast<cuuint64_t>(box_rows),
                    static_cast<cuuint64_t>(heads), static_cast<cuuint64_t>(rows) + 1},
                   {row_bytes, head_bytes, row_bytes}, box_rows);
}

// The table bounds what is read, so the map need not.
cudaError_t EncodePageMap(CUtensorMap& map, const void* vectors, int dim, int stride) {
  return Encode<2>(map, vectors, {static_cast<cuuint64_t>(dim), kMostPageVectors},
                   {cuuint64_t{2} * stride}, kPageBoxRows);
}

cudaError_t EncodeMatrixMap(CUtensorMap& map, const void* matrix, int64_t rows, int64_t columns,
                            int box_rows, int box_columns) {
  return Encode<2>(map, matrix, {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)},
                   {cuuint64_t{2} * columns}, box_rows, box_columns);
}

}  // namespace attnd::hopper
