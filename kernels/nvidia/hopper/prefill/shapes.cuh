// The shapes of the 16-bit prefill kernel, and its launch for one type.
//
// At D = 128 a step of 128 rows by 128 keys is 8.4 MFLOP for 64 KiB of K and V, so the tensor cores
// are the limit as long as K and V come from L2. The plan's order sees to that. From memory the
// same bytes take longer than the step, so an item of few rows loses nothing in a tile of 128.
#pragma once

#include "kernels/nvidia/common/plain.h"
#include "kernels/nvidia/common/widen.h"
#include "kernels/nvidia/hopper/prefill/block.cuh"
#include "kernels/nvidia/hopper/prefill/consumer.cuh"
#include "kernels/nvidia/hopper/prefill/tiling.h"

namespace attnd::hopper {

// Returns body(the problem's Shape), or body's type's zero if there is none.
template <typename T, bool Modified, typename Body>
auto WithDims(const Problem& problem, Body body) {
  const std::pair<int, int> dims = {RoundUp(problem.key_dim, kSwizzleElements),
                                    RoundUp(problem.value_dim, kSwizzleElements)};
  if (dims == std::pair(64, 64)) {
    if constexpr (!Modified) {
      if (!SuitsThreeConsumers(problem)) return body(Shape<T, 64, 64, 128, false>());
      if (SuitsNarrowTiles(problem, 192)) return body(Shape<T, 64, 64, kNarrowKeys, false, 3>());
    }
    return body(Shape<T, 64, 64, 128, Modified, 3>());
  }
  if (dims == std::pair(128, 128)) {
    if constexpr (!Modified) {
      if (SuitsNarrowTiles(problem, 128)) return body(Shape<T, 128, 128, kNarrowKeys, false>());
      if (std::max(problem.key_dim, problem.value_dim) <= 96)
        return body(Shape<T, 96, 96, 128, false>());
    }
    return body(Shape<T, 128, 128, 128, Modified>());
  }
  if (dims == std::pair(192, 128)) return body(Shape<T, 192, 128, 128, Modified>());
  if (dims == std::pair(192, 192)) return body(Shape<T, 192, 192, 112, Modified>());
  if (dims == std::pair(256, 256)) return body(Shape<T, 256, 256, 80, Modified>());
  return decltype(body(Shape<T, 128, 128, 128, Modified>())){};
}

template <typename T, typename Body>
auto WithShape(const Problem& problem, Body body) {
  if (problem.bias) {
    const int32_t dim = RoundUp(problem.key_dim, kSwizzleElements);
    if (dim > 128 || dim != RoundUp(problem.value_dim, kSwizzleElements)) {
      return decltype(body(BiasedShape<T, 64>())){};
    }
    return dim == 64 ? body(BiasedShape<T, 64>()) : body(BiasedShape<T, 128>());
  }
  const bool plain = cuda::HasPlainScores(problem) && problem.key_scales.empty() &&
                     !cuda::WidensInUnits(problem.dtype, problem.scaling);
  return plain ? WithDims<T, false>(problem, body) : WithDims<T, true>(problem, body);
}

// Fills in the maps of K and V.
cudaError_t MapKeys(const Problem& problem, const cuda::Arguments& arguments, int tile_keys,
                    TensorMaps& maps);

template <typename T>
cudaError_t LaunchPrefillIn(const Problem& problem, const cuda::Arguments& arguments,
                            uint32_t blocks, cudaStream_t stream) {
  return WithShape<T>(problem, [&]<typename S>(S) {
    TensorMaps maps{};
    const cudaError_t error = MapKeys(problem, arguments, S::kKeys, maps);
    if (error != cudaSuccess) return error;
    return LaunchPrefill<S, Consumer<S>>(problem, PrefillTiling(problem, S::kRows, S::kKeys),
                                         arguments, maps, blocks, stream);
  });
}

// Each has a file of its own, so that they compile side by side.
extern template cudaError_t LaunchPrefillIn<__half>(const Problem&, const cuda::Arguments&,
                                                    uint32_t, cudaStream_t);
extern template cudaError_t LaunchPrefillIn<__nv_bfloat16>(const Problem&, const cuda::Arguments&,
                                                           uint32_t, cudaStream_t);

}  // namespace attnd::hopper
