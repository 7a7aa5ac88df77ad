// The scales that pages hold are applied as K and V are widened on their way into LDS, which has no
// room to keep them. Steps of any type may share such pages, so for f16 an item first finds the
// units in which its elements fit.
#pragma once

#include "kernels/gpu/kernels/page_scales.h"
#include "kernels/gpu/kernels/places.h"
#include "kernels/mi300x/common/elements.h"

namespace attnd::mi300x {

// Powers of two, by which the elements in LDS have been divided.
struct Units {
  gpu::PowerOfTwo key{1};
  gpu::PowerOfTwo value{1};
};

// The whole workgroup calls this. `lds` has room for a chunk from each wave, and is free
// again afterwards.
template <typename T>
ATTND_DEVICE Units UnitsOf(const gpu::Arguments& arguments, const Sequence& sequence,
                           const WorkItem& item, void* lds) {
  if (!std::is_same_v<T, Half> || arguments.scaling == Scaling::kFixed) return {};
  const CacheLayer cache = arguments.caches[sequence.cache];
  const bool in_records = arguments.scaling == Scaling::kMlaRecord;
  // Rotary elements are not measured, so a record's unit leaves room for any of f16.
  const float least = in_records ? 128 : 0;
  float largest[2] = {least, least};
#pragma unroll 2
  for (int32_t place = item.keys.begin + threadIdx.x; place < item.keys.end; place += kThreads) {
    const int32_t key = gpu::KeyAt(arguments, sequence, item, place);
    const int64_t vector = arguments.layout.VectorOf(sequence, key, item.kv_head);
    for (int column = 0; column < (in_records ? MlaRecord::kLatent : 1);
         column += MlaRecord::kGroup) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float scale = gpu::ScaleAt(arguments.scaling, cache, side == 0, vector, column);
        largest[side] = fmaxf(largest[side], fabsf(scale));
      }
    }
  }
#pragma unroll
  for (int mask = 1; mask < kLanes; mask *= 2) {
#pragma unroll
    for (float& own : largest) own = fmaxf(own, Exchange(own, mask));
  }
  auto* of_waves = static_cast<Floats*>(lds);
  if (threadIdx.x % kLanes == 0) {
    Store(&of_waves[threadIdx.x / kLanes], Floats{largest[0], largest[1]});
  }
  __syncthreads();
#pragma unroll
  for (int wave = 0; wave < kWaves; ++wave) {
    const auto other = Load<Floats>(&of_waves[wave]);
#pragma unroll
    for (int side = 0; side < 2; ++side) largest[side] = fmaxf(largest[side], other[side]);
  }
  const auto unit = [](float top) {
    return gpu::F16UnitFor(BitCast<float>(Uniform(BitCast<int>(top))));
  };
  const Units units{unit(largest[0]), unit(largest[1])};
  __syncthreads();
  return units;
}

}  // namespace attnd::mi300x
