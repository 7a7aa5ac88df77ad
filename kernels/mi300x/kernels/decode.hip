// A workgroup takes up to 64 rows, which are a GQA group's heads for each of a sequence's queries.
// Its waves divide the rows first and then each tile's keys, so every byte of K and V is read once.
//
// Memory is the limit. 5.3 TB/s over 304 compute units is 17 KB for each microsecond of latency,
// and two workgroups keep 64 KiB in flight, or 32 KiB of a quantized cache.
#include "kernels/mi300x/common/placement.h"
#include "kernels/mi300x/kernels/kernels.h"
#include "kernels/mi300x/kernels/key_stream.h"
#include "kernels/mi300x/kernels/online_softmax.h"

namespace attnd::mi300x {
namespace {

constexpr int kRows = kWaves * kBlock;
constexpr int kWavesOnSimd = 2;

// The waves that have the same 16 rows. At the end, the others hand their results to the first.
template <typename Tiles>
struct Team {
  // Wide heads leave a tile two blocks of keys, and LDS room for one result.
  static constexpr int kLargest = Tiles::kDim <= 128 ? kWaves : 2;

  struct Result {
    Floats totals[kLanes];
    Floats blocks[Output<Tiles>::kBlocks][kLanes];
  };

  ATTND_DEVICE Team(const WorkItem& item, int wave)
      : size(item.rows() <= kBlock ? kLargest : (item.rows() <= 2 * kBlock ? kLargest / 2 : 1)),
        number(wave / size),
        rank(wave % size),
        has_rows(number * kBlock < item.rows()) {}

  // The index of the Result that belongs to this team's wave `other`.
  ATTND_DEVICE int ResultOf(int other) const { return number * (size - 1) + other - 1; }

  const int size;
  const int number;
  const int rank;
  const bool has_rows;
};

template <typename Tiles>
union Memory {
  Tiles tiles;
  typename Team<Tiles>::Result results[Team<Tiles>::kLargest - 1];
};

// Leaves the team's result with its first wave.
template <typename Tiles>
ATTND_DEVICE void Combine(const Team<Tiles>& team, Memory<Tiles>& memory, Total& total,
                          Output<Tiles>& output) {
  const int lane = threadIdx.x % kLanes;
  if (team.has_rows && team.rank > 0) {
    auto& result = memory.results[team.ResultOf(team.rank)];
    Store(&result.totals[lane], Floats{total.max, total.sum});
#pragma unroll
    for (int i = 0; i < output.kBlocks; ++i) Store(&result.blocks[i][lane], output.blocks[i]);
  }
  __syncthreads();
  if (!team.has_rows || team.rank > 0) return;
  for (int other = 1; other < team.size; ++other) {
    const auto& result = memory.results[team.ResultOf(other)];
    const auto stored = Load<Floats>(&result.totals[lane]);
    const Total partial = {stored[0], stored[1]};
    const float top = fmaxf(total.max, partial.max);
    const float own = total.FactorFor(top);
    const float factor = partial.FactorFor(top);
    total = {top, total.sum * own + partial.sum * factor};
#pragma unroll
    for (int i = 0; i < output.kBlocks; ++i) {
      output.blocks[i] = output.blocks[i] * own + Load<Floats>(&result.blocks[i][lane]) * factor;
    }
  }
}

template <typename Tiles, Stored Form>
__global__ __launch_bounds__(kThreads, kWavesOnSimd) void Decode(const gpu::Arguments arguments,
                                                                 uint32_t first_rank) {
  using T = typename Tiles::Element;
  static_assert(sizeof(Memory<Tiles>) == sizeof(Tiles));
  auto& memory = Lds<Memory<Tiles>>();
  const WorkItem* entry = OwnEntry(arguments.items, arguments.domains, first_rank);
  if (entry == nullptr) return;
  const WorkItem item = *entry;
  const Sequence sequence = arguments.sequences[item.sequence];
  if (IsCancelled(CancelWord(arguments), &memory)) return;
  const Units units =
      Form == Stored::kCodesAndScales ? UnitsOf<T>(arguments, sequence, item, &memory) : Units();

  const Team<Tiles> team(item, WaveIndex());
  const Row row(arguments, sequence, item, team.number * kBlock + LaneInGroup());
  OnlineSoftmax<T> softmax(row, units.key.value());
  Output<Tiles> output[1] = {};

  if (item.keys.size() > 0) {
    Query<Tiles> query[1];
    query[0].template Read<false>(row.q<T>(), arguments.key_dim);
    KeyStream<Tiles, Form> stream(arguments, sequence, item, units);
    for (int32_t key = item.keys.begin; key < item.keys.end; key += Tiles::kKeys) {
      stream.StageKeys(memory.tiles);
      stream.StageValues(memory.tiles);
      __syncthreads();
      const int keys = team.has_rows ? min(Tiles::kKeys, item.keys.end - key) : 0;
#pragma nounroll
      for (int block = team.rank; block * kBlock < keys; block += team.size) {
        Scores<1> scores[1] = {};
        Dot(scores, query, memory.tiles, block);
        const Probabilities<T, 1> probabilities[] = {softmax.Absorb(
            scores[0], key + block * kBlock, [&](float decay) { output[0].Scale(decay); })};
        Accumulate(output, probabilities, memory.tiles, block);
      }
      __syncthreads();
    }
  }

  Total total = softmax.Finish();
  Combine(team, memory, total, output[0]);
  if (team.rank > 0) return;
  output[0].Scale(units.value.value());
  row.Write<T, false>(total, Group() == 0, [&](auto take) { output[0].ForEachFour(take); });
}

// An item of up to 64 rows costs the same as an item of one row.
Tiling TilingFor(const Problem& problem) {
  const int32_t keys = WithStream(problem, []<typename Tiles, Stored>() { return Tiles::kKeys; });
  return {.rows = kRows,
          .keys = keys,
          .row_step = kRows,
          .fold_heads = true,
          .split_keys = 4 * keys,
          .items_per_worker = kWavesOnSimd,
          .shares_keys = true};
}

hipError_t Launch(const Problem& problem, const gpu::Arguments& arguments, uint32_t /*blocks*/,
                  hipStream_t stream) {
  return WithStream(problem, [&]<typename Tiles, Stored Form>() {
    return LaunchOnLists<Decode<Tiles, Form>>(arguments, stream);
  });
}

}  // namespace

gpu::KernelSpec DecodeKernel() {
  return {.name = "mi300x-decode",
          .for_decode = true,
          .runs_on = OnAnyGfx942,
          .takes = {.token_scales = true},
          .supports = CanStream,
          .tiling = TilingFor,
          .launch = Launch};
}

}  // namespace attnd::mi300x
