// A workgroup takes 128 rows. Each wave keeps 32 of them in registers, queries and outputs both, so
// a chunk read from LDS feeds four products. At D = 128, a tile of 64 keys is 2048 cycles of a
// SIMD's matrix core, and the four waves' reads of it are 1024 cycles of LDS.
#include "kernels/mi300x/common/placement.h"
#include "kernels/mi300x/kernels/kernels.h"
#include "kernels/mi300x/kernels/key_stream.h"
#include "kernels/mi300x/kernels/online_softmax.h"

namespace attnd::mi300x {
namespace {

constexpr int kLaneRows = 2;
constexpr int kWaveRows = kLaneRows * kBlock;

// A SIMD has 512 registers a lane. At D = 256, a wave's rows alone take 192.
template <typename Tiles>
constexpr int kWavesOnSimd = Tiles::kDim <= 128 ? 2 : 1;

// The keys that any of a wave's rows sees.
ATTND_DEVICE KeyRange KeysOfWave(const gpu::Arguments& arguments, const Sequence& sequence,
                                 const WorkItem& item, int first_row) {
  if (first_row >= item.rows()) return {};
  const int32_t first = item.QueryOf(first_row);
  const int32_t last = item.QueryOf(min(first_row + kWaveRows, item.rows()) - 1);
  return arguments.visibility.KeysOf(sequence, first, last - first + 1);
}

template <typename Tiles, Stored Form>
__global__ __launch_bounds__(kThreads,
                             kWavesOnSimd<Tiles>) void Prefill(const gpu::Arguments arguments,
                                                               uint32_t first_rank) {
  using T = typename Tiles::Element;
  Tiles& tiles = Lds<Tiles>();
  const WorkItem* entry = OwnEntry(arguments.items, arguments.domains, first_rank);
  if (entry == nullptr) return;
  WorkItem item = *entry;
  item.first_member = -1;  // True of every plan, but the compiler cannot know that.
  const Sequence sequence = arguments.sequences[item.sequence];
  if (IsCancelled(CancelWord(arguments), &tiles)) return;
  const Units units =
      Form == Stored::kCodesAndScales ? UnitsOf<T>(arguments, sequence, item, &tiles) : Units();

  const int first_row = WaveIndex() * kWaveRows;
  const KeyRange seen = KeysOfWave(arguments, sequence, item, first_row);
  const Row rows[] = {Row(arguments, sequence, item, first_row + LaneInGroup()),
                      Row(arguments, sequence, item, first_row + LaneInGroup() + kBlock)};
  OnlineSoftmax<T> softmax[] = {OnlineSoftmax<T>(rows[0], units.key.value()),
                                OnlineSoftmax<T>(rows[1], units.key.value())};
  Output<Tiles> outputs[kLaneRows] = {};

  if (item.keys.size() > 0) {
    Query<Tiles> queries[kLaneRows];
    queries[0].template Read<false>(rows[0].q<T>(), arguments.key_dim);
    queries[1].template Read<false>(rows[1].q<T>(), arguments.key_dim);
    KeyStream<Tiles, Form> stream(arguments, sequence, item, units);
    // Each barrier both publishes one tile and frees the other.
    for (int32_t key = item.keys.begin; key < item.keys.end; key += Tiles::kKeys) {
      const bool in_sight = key < seen.end && key + Tiles::kKeys > seen.begin;
      Probabilities<T, Tiles::kKeyBlocks> probabilities[kLaneRows];
      stream.StageKeys(tiles);
      __syncthreads();
      if (in_sight) {
        Scores<Tiles::kKeyBlocks> scores[kLaneRows] = {};
        Dot(scores, queries, tiles);
#pragma unroll
        for (int row = 0; row < kLaneRows; ++row) {
          probabilities[row] = softmax[row].Absorb(scores[row], key,
                                                   [&](float decay) { outputs[row].Scale(decay); });
        }
      }
      stream.StageValues(tiles);
      __syncthreads();
      if (in_sight) Accumulate(outputs, probabilities, tiles);
    }
  }

#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const Row own(arguments, sequence, item, first_row + Afresh(LaneInGroup()) + row * kBlock);
    outputs[row].Scale(units.value.value());
    own.Write<T, false>(softmax[row].Finish(), Group() == 0,
                        [&](auto take) { outputs[row].ForEachFour(take); });
  }
}

Tiling TilingFor(const Problem& problem) {
  return WithStream(problem, []<typename Tiles, Stored>() {
    return Tiling{.rows = kWaves * kWaveRows,
                  .keys = Tiles::kKeys,
                  .row_step = kWaves * kWaveRows,
                  .fold_heads = true,
                  .split_keys = 4 * Tiles::kKeys,
                  .items_per_worker = kWavesOnSimd<Tiles>};
  });
}

hipError_t Launch(const Problem& problem, const gpu::Arguments& arguments, uint32_t /*blocks*/,
                  hipStream_t stream) {
  return WithStream(problem, [&]<typename Tiles, Stored Form>() {
    return LaunchOnLists<Prefill<Tiles, Form>>(arguments, stream);
  });
}

}  // namespace

gpu::KernelSpec PrefillKernel() {
  return {.name = "mi300x-prefill",
          .runs_on = OnAnyGfx942,
          .takes = {.token_scales = true},
          .supports = CanStream,
          .tiling = TilingFor,
          .launch = Launch};
}

}  // namespace attnd::mi300x
