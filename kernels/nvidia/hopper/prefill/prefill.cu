// What the 16-bit prefill kernel takes, and where it finds K and V.
#include "kernels/nvidia/hopper/kernels.h"
#include "kernels/nvidia/hopper/prefill/shapes.cuh"

namespace attnd::hopper {
namespace {

// Quantized pages are widened first, since the tensor cores read K and V from shared memory.
int64_t PackedBytes(const Problem& problem) {
  return problem.quantized || IsWorthCopying(problem) ? cuda::BytesToWidenPages(problem) : 0;
}

cudaError_t Launch(const Problem& problem, const cuda::Arguments& arguments, uint32_t blocks,
                   cudaStream_t stream) {
  const auto launch =
      problem.dtype == DType::kF16 ? LaunchPrefillIn<__half> : LaunchPrefillIn<__nv_bfloat16>;
  return launch(problem, arguments, blocks, stream);
}

// Vectors in pages are counted in 32 bits. With 64 bytes or more in each, that is 256 GiB a layer.
bool Supports(const Problem& problem) {
  return HasAlignedHeads(problem) && HasPlainScale(problem) &&
         std::min(problem.key_dim, problem.value_dim) >= 32 &&
         WithShape<__half>(problem, [](auto) { return true; });
}

Tiling TilingFor(const Problem& problem) {
  return WithShape<__half>(
      problem, [&]<typename S>(S) { return PrefillTiling(problem, S::kRows, S::kKeys); });
}

// cuda-decode starts sooner, and keeps up with memory to some 32 rows. It also reads quantized
// pages as they are, which is quicker than widening them until it must read them more than four
// times. In a mixed batch, blocks that wait for memory here leave its bandwidth in use while others
// multiply.
Crossover CrossoverFor(const Problem& problem) {
  const int32_t rows = problem.quantized ? 256 : 32;
  return {.queries = std::max(rows / problem.group_size(), 1),
          .mixes = !problem.quantized && !problem.batch_invariant && problem.shared.empty()};
}

}  // namespace

cudaError_t MapKeys(const Problem& problem, const cuda::Arguments& arguments, int tile_keys,
                    TensorMaps& maps) {
  const bool packed = PackedBytes(problem) > 0;
  const bool paged = problem.paged() && !packed;
  maps.boxed_pages = paged && problem.page_size % kPageBoxRows == 0;
  const int64_t rows =
      packed ? int64_t{arguments.packed.count} * cuda::Packed::kKeys : problem.key_rows();
  const auto encode = [&](KeyMaps& own, const void* tensor, int dim, int stride) {
    const cudaError_t error =
        paged ? EncodePageMap(own.whole, tensor, dim, stride)
              : EncodeRowMap(own.whole, tensor, rows, problem.kv_heads, dim, stride, tile_keys);
    if (error != cudaSuccess) return error;
    if (!paged)
      return EncodeRowMap(own.clipped, tensor, rows, problem.kv_heads, dim, stride, kPageBoxRows);
    const void* second_box = static_cast<const uint16_t*>(tensor) + kPageBoxRows * stride;
    return EncodeRowMap(own.clipped, second_box, INT32_MAX, 1, dim, stride, kPageBoxRows);
  };
  const CacheLayer source = packed ? cuda::WidenedOf(arguments) : arguments.caches[0];
  const cudaError_t error = encode(maps.k, source.k, problem.key_dim, problem.key_dim);
  if (error != cudaSuccess) return error;
  return encode(maps.v, source.v, problem.value_dim,
                packed ? problem.value_dim : problem.value_stride());
}

cuda::KernelSpec PrefillKernel() {
  return {.name = "hopper-wgmma",
          .slice_steps = 500,
          .runs_on = IsHopper,
          .takes = {.bias = true, .token_scales = true},
          .supports = Supports,
          .tiling = TilingFor,
          .crossover = CrossoverFor,
          .packed_bytes = PackedBytes,
          .pack = cuda::LaunchWiden,
          .launch = Launch};
}

}  // namespace attnd::hopper
