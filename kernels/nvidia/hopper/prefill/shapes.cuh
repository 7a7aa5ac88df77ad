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

inline constexpr int kNarrowKeys = 96;

// Whether an item of `rows` needs no more narrow tiles than wide ones, as in a narrow window or a
// short prompt.
inline bool SuitsNarrowTiles(const Problem& problem, int32_t rows) {
  int64_t keys = WidestView(problem) + CeilDiv(rows, problem.group_size()) + kPageBoxRows;
  if (!problem.batch_invariant && !problem.sequences.empty()) {
    keys = std::min<int64_t>(keys, std::ranges::max(problem.sequences, {}, &Sequence::keys).keys);
  }
  return CeilDiv<int64_t>(keys, kNarrowKeys) == CeilDiv<int64_t>(keys, 128);
}

// Returns body(the problem's Shape), or body's type's zero if there is none.
template <typename T, bool Modified, typename Body>
auto WithDims(const Problem& problem, Body body) {
  const std::pair<int, int> dims = {RoundUp(problem.key_dim, kSwizzleElements),
                                    RoundUp(problem.value_dim, kSwizzleElements)};
  const auto with_keys = [&]<int Dim>() {
    using Wide = Shape<T, Dim, Dim, 128, Modified>;
    if constexpr (!Modified) {
      if (SuitsNarrowTiles(problem, Wide::kRows))
        return body(Shape<T, Dim, Dim, kNarrowKeys, false>());
      if (Dim == 128 && std::max(problem.key_dim, problem.value_dim) <= 96) {
        return body(Shape<T, 96, 96, 128, false>());
      }
    }
    return body(Wide());
  };
  if (dims == std::pair(64, 64)) return with_keys.template operator()<64>();
  if (dims == std::pair(128, 128)) return with_keys.template operator()<128>();
  if (dims == std::pair(192, 128)) return body(Shape<T, 192, 128, 128, Modified>());
  if (dims == std::pair(192, 192)) return body(Shape<T, 192, 192, 112, Modified>());
  if (dims == std::pair(256, 256)) return body(Shape<T, 256, 256, 80, Modified>());
  return decltype(body(Shape<T, 128, 128, 128, Modified>())){};
}

template <typename T, typename Body>
auto WithShape(const Problem& problem, Body body) {
  return cuda::HasPlainScores(problem) && !problem.quantized ? WithDims<T, false>(problem, body)
                                                             : WithDims<T, true>(problem, body);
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
