// At D = 128 a step of 128 rows by 128 keys is 8.4 MFLOP for 64 KiB of K and V, so the tensor cores
// are the limit as long as K and V come from L2. The plan's order sees to that.
#include "kernels/nvidia/common/widen.h"
#include "kernels/nvidia/hopper/kernels.h"
#include "kernels/nvidia/hopper/prefill/block.cuh"
#include "kernels/nvidia/hopper/prefill/consumer.cuh"

namespace attnd::hopper {
namespace {

std::pair<int, int> PaddedDims(const Problem& problem) {
  return {RoundUp(problem.key_dim, kSwizzleElements), RoundUp(problem.value_dim, kSwizzleElements)};
}

// Returns body(the problem's Shape), or body's type's zero if there is none.
template <typename T, bool Modified, typename Body>
auto WithDims(const Problem& problem, Body body) {
  const std::pair<int, int> dims = PaddedDims(problem);
  if (dims == std::pair(64, 64)) return body(Shape<T, 64, 64, Modified>());
  if (dims == std::pair(128, 128)) return body(Shape<T, 128, 128, Modified>());
  if (dims == std::pair(192, 128)) return body(Shape<T, 192, 128, Modified>());
  if (dims == std::pair(256, 256)) return body(Shape<T, 256, 256, Modified>());
  return decltype(body(Shape<T, 128, 128, Modified>())){};
}

template <typename Body>
auto WithShape(const Problem& problem, Body body) {
  const auto with_type = [&]<typename T>(T) {
    return HasPlainScores(problem) && !problem.quantized ? WithDims<T, false>(problem, body)
                                                         : WithDims<T, true>(problem, body);
  };
  return problem.dtype == DType::kF16 ? with_type(__half()) : with_type(__nv_bfloat16());
}

// Quantized pages are widened first, since the tensor cores read K and V from shared memory.
int64_t PackedBytes(const Problem& problem) {
  return problem.quantized ? cuda::BytesToWidenPages(problem) : 0;
}

cudaError_t MapKeys(const Problem& problem, const cuda::Arguments& arguments, int tile_keys,
                    TensorMaps& maps) {
  CacheLayer source = arguments.caches[0];
  if (problem.paged() && !problem.quantized) {
    maps.boxed_pages = problem.page_size % kPageBoxRows == 0;
    const cudaError_t error = EncodePageMap(maps.k, source.k, problem.key_dim, problem.key_dim);
    if (error != cudaSuccess) return error;
    return EncodePageMap(maps.v, source.v, problem.value_dim, problem.value_stride());
  }
  int64_t rows = problem.key_rows();
  int value_stride = problem.value_stride();
  if (problem.quantized) {
    source = cuda::WidenedOf(arguments);
    rows = int64_t{arguments.packed.count} * cuda::Packed::kKeys;
    value_stride = problem.value_dim;
  }
  const cudaError_t error = EncodeRowMap(maps.k, source.k, rows, problem.kv_heads, problem.key_dim,
                                         problem.key_dim, tile_keys);
  if (error != cudaSuccess) return error;
  return EncodeRowMap(maps.v, source.v, rows, problem.kv_heads, problem.value_dim, value_stride,
                      tile_keys);
}

cudaError_t Launch(const Problem& problem, const cuda::Arguments& arguments, uint32_t blocks,
                   cudaStream_t stream) {
  return WithShape(problem, [&]<typename S>(S) {
    TensorMaps maps{};
    const cudaError_t error = MapKeys(problem, arguments, S::kKeys, maps);
    if (error != cudaSuccess) return error;
    return LaunchPrefill<S, Consumer<S>>(problem, arguments, maps, blocks, stream);
  });
}

// Vectors in pages are counted in 32 bits. With 64 bytes or more in each, that is 256 GiB a layer.
bool Supports(const Problem& problem) {
  return HasAlignedHeads(problem) && HasPlainScale(problem) &&
         std::min(problem.key_dim, problem.value_dim) >= 32 &&
         WithShape(problem, [](auto) { return true; });
}

Tiling TilingFor(const Problem& problem) {
  return WithShape(problem, []<typename S>(S) {
    return Tiling{.rows = S::kRows, .keys = S::kKeys, .row_step = S::kRows};
  });
}

}  // namespace

cuda::KernelSpec PrefillKernel() {
  return {.name = "hopper-wgmma",
          .slice_steps = 400,
          .runs_on = IsHopper,
          .supports = Supports,
          .tiling = TilingFor,
          .packed_bytes = PackedBytes,
          .pack = cuda::LaunchWiden,
          .launch = Launch};
}

}  // namespace attnd::hopper
