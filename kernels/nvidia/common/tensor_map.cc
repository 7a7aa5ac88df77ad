#include "kernels/nvidia/common/tensor_map.h"

#include <array>
#include <bit>
#include <type_traits>

#include <cudaTypedefs.h>

#include "kernels/nvidia/common/vendor.h"

namespace attnd::hopper {
namespace {

template <typename T, size_t Size>
auto Unsigned(const std::array<T, Size>& values) {
  return std::bit_cast<std::array<std::make_unsigned_t<T>, Size>>(values);
}

template <size_t Rank>
cudaError_t Encode(CUtensorMap& map, const void* base, const std::array<int64_t, Rank>& sizes,
                   const std::array<int64_t, Rank - 1>& strides, const std::array<int, Rank>& box) {
  static const auto encode =
      cuda::FindInDriver<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  if (encode == nullptr) return cudaErrorSymbolNotFound;
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  const CUresult result = encode(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, Rank, const_cast<void*>(base), Unsigned(sizes).data(),
      Unsigned(strides).data(), Unsigned(box).data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      box[0] == kSwizzleElements ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

const void* Before(const void* tensor, uint64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address lies outside the tensor.
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(tensor) - bytes);
}

}  // namespace

cudaError_t EncodeRowMap(CUtensorMap& map, const void* tensor, int64_t rows, int heads, int dim,
                         int stride, int box_rows) {
  const int64_t head_bytes = int64_t{2} * stride;
  const int64_t row_bytes = head_bytes * heads;
  return Encode<4>(map, Before(tensor, box_rows * row_bytes), {dim, box_rows, heads, rows + 1},
                   {row_bytes, head_bytes, row_bytes}, {kSwizzleElements, box_rows, 1, 1});
}

cudaError_t EncodeFoldedMap(CUtensorMap& map, const void* tensor, int64_t rows, int heads, int dim,
                            int box_rows, int box_heads) {
  const int64_t head_bytes = int64_t{2} * dim;
  const int64_t row_bytes = head_bytes * heads;
  return Encode<4>(map, Before(tensor, box_rows * row_bytes), {dim, heads, box_rows, rows + 1},
                   {head_bytes, row_bytes, row_bytes}, {kSwizzleElements, box_heads, box_rows, 1});
}

// The table bounds what is read, so the map need not.
cudaError_t EncodePageMap(CUtensorMap& map, const void* vectors, int dim, int stride) {
  return Encode<2>(map, vectors, {dim, kMostPageVectors}, {int64_t{2} * stride},
                   {kSwizzleElements, kPageBoxRows});
}

cudaError_t EncodeMatrixMap(CUtensorMap& map, const void* matrix, int64_t rows, int64_t columns,
                            int box_rows, int box_columns) {
  return Encode<2>(map, matrix, {columns, rows}, {2 * columns}, {box_columns, box_rows});
}

}  // namespace attnd::hopper
