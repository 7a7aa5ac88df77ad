// A workgroup takes 64 rows against 64 keys a step. Any head size fits the same two tiles: K and V
// pass through them in slices of 256 bytes a key. Each wave keeps all columns of its 16 rows'
// outputs in registers, and reads their queries again for each slice. Nothing is loaded ahead.
#include "kernels/mi300x/common/placement.h"
#include "kernels/mi300x/kernels/kernels.h"
#include "kernels/mi300x/kernels/online_softmax.h"
#include "kernels/mi300x/kernels/units.h"

namespace attnd::mi300x {
namespace {

constexpr int kRows = kWaves * kBlock;

template <typename T>
using SliceTiles = KeyTiles<T, 16 * kInChunk<T>>;

// This thread's four keys of a tile. Those past the item's last repeat that one.
template <typename T>
class OwnKeys {
 public:
  ATTND_DEVICE OwnKeys(const gpu::Arguments& arguments, const Sequence& sequence,
                       const WorkItem& item, int32_t place)
      : arguments_(arguments), cache_(arguments.caches[sequence.cache]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int32_t key =
          gpu::KeyAt(arguments, sequence, item, place + SliceTiles<T>::FirstKey() + i);
      vectors_[i] = arguments.layout.VectorOf(sequence, key, item.kv_head);
    }
  }

  // Reads the slice of K or V at `first_column`.
  template <bool IsKey>
  ATTND_DEVICE void Read(Chunk (&chunks)[4], int first_column, gpu::PowerOfTwo unit) const {
    const int column = first_column + SliceTiles<T>::FirstColumn();
    const int count = (IsKey ? arguments_.key_dim : arguments_.value_dim) - column;
    const bool in_records = arguments_.scaling == Scaling::kMlaRecord;
    const int stride =
        in_records ? sizeof(MlaRecord) : (IsKey ? arguments_.key_dim : arguments_.value_stride);
    const void* tensor = IsKey ? cache_.k : cache_.v;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t first = vectors_[i] * stride + column;
      if (arguments_.kv_dtype == arguments_.dtype) {
        chunks[i] = LoadPadded<Chunk>(static_cast<const T*>(tensor) + first, count);
        continue;
      }
      const float scale =
          arguments_.scaling == Scaling::kFixed
              ? 1
              : gpu::ScaleAt(arguments_.scaling, cache_, IsKey, vectors_[i], column) *
                    unit.inverse();
      if (IsKey && in_records && column >= MlaRecord::kLatent) {
        chunks[i] = count > 0 ? Rotary(vectors_[i], column - MlaRecord::kLatent, scale) : Chunk{};
      } else {
        const auto codes = LoadPadded<Codes<T>>(static_cast<const uint8_t*>(tensor) + first, count);
        chunks[i] = Widen<T>(arguments_.kv_dtype, codes, scale);
      }
    }
  }

 private:
  ATTND_DEVICE Chunk Rotary(int64_t vector, int first, float scale) const {
    T elements[kInChunk<T>];
#pragma unroll
    for (int i = 0; i < kInChunk<T>; ++i) {
      elements[i] = T(gpu::WidenRotary(gpu::RecordAt(cache_, vector).rotary[first + i]) * scale);
    }
    return BitCast<Chunk>(elements);
  }

  const gpu::Arguments& arguments_;
  const CacheLayer cache_;
  int64_t vectors_[4];
};

// All slices of a row's output. Registers cannot be indexed, so each is named in unrolled code.
template <typename Tiles>
struct WideOutput {
  static constexpr int kSlices = CeilDiv(kMaxHeadDim, Tiles::kDim);

  // Each tile's sum starts from zero, so rounding errors grow with the tiles and not with the keys.
  ATTND_DEVICE void Add(int column, float decay, const Output<Tiles>& added) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice * Tiles::kDim != column) continue;
#pragma unroll
      for (int i = 0; i < added.kBlocks; ++i) {
        slices[slice].blocks[i] = slices[slice].blocks[i] * decay + added.blocks[i];
      }
    }
  }

  template <typename Take>
  ATTND_DEVICE void ForEachFour(Take take) const {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      slices[slice].ForEachFour([&](int column, Floats values) {
        if (slice * Tiles::kDim + column < kMaxHeadDim) take(slice * Tiles::kDim + column, values);
      });
    }
  }

  Output<Tiles> slices[kSlices];
};

template <typename T>
__global__ __launch_bounds__(kThreads) void General(const gpu::Arguments arguments,
                                                    uint32_t first_rank) {
  using Tiles = SliceTiles<T>;
  Tiles& tiles = Lds<Tiles>();
  const WorkItem* entry = OwnEntry(arguments.items, arguments.domains, first_rank);
  if (entry == nullptr) return;
  WorkItem item = *entry;
  Sequence sequence = arguments.sequences[item.sequence];
  if (IsCancelled(CancelWord(arguments), &tiles)) return;
  gpu::NarrowToList(arguments, item, sequence);
  const Units units = UnitsOf<T>(arguments, sequence, item, &tiles);

  const int first_row = WaveIndex() * kBlock;
  const bool has_rows = first_row < item.rows();
  const Row row(arguments, sequence, item, first_row + LaneInGroup());
  OnlineSoftmax<T, true> softmax(row, units.key.value());
  WideOutput<Tiles> output = {};

  for (int32_t place = item.keys.begin; place < item.keys.end; place += Tiles::kKeys) {
    const OwnKeys<T> keys(arguments, sequence, item, place);
    Chunk chunks[4];
    Scores<Tiles::kKeyBlocks> scores[1] = {};
    for (int column = 0; column < arguments.key_dim; column += Tiles::kDim) {
      Query<Tiles> query[1];
      query[0].template Read<true>(row.q<T>() + column, arguments.key_dim - column);
      keys.template Read<true>(chunks, column, units.key);
      if (column > 0) __syncthreads();
      tiles.PutKeys(chunks);
      __syncthreads();
      if (has_rows) Dot(scores, query, tiles);
    }
    float decay = 1;
    const Probabilities<T, Tiles::kKeyBlocks> probabilities[] = {
        softmax.Absorb(scores[0], place, [&](float factor) { decay = factor; })};
    for (int column = 0; column < arguments.value_dim; column += Tiles::kDim) {
      keys.template Read<false>(chunks, column, units.value);
      if (column > 0) __syncthreads();
      tiles.PutValues(chunks);
      __syncthreads();
      Output<Tiles> added[1] = {};
      if (has_rows) Accumulate(added, probabilities, tiles);
      output.Add(column, decay, added[0]);
    }
  }
  row.Write<T, true>(softmax.Finish(), Group() == 0, [&](auto take) {
    output.ForEachFour(
        [&](int column, Floats values) { take(column, values * units.value.value()); });
  });
}

Tiling TilingFor(const Problem& /*problem*/) {
  constexpr int kKeys = SliceTiles<float>::kKeys;
  return {
      .rows = kRows, .keys = kKeys, .row_step = kRows, .fold_heads = true, .split_keys = 4 * kKeys};
}

hipError_t Launch(const Problem& problem, const gpu::Arguments& arguments, uint32_t /*blocks*/,
                  hipStream_t stream) {
  return WithType(problem.dtype,
                  [&]<typename T>(T) { return LaunchOnLists<General<T>>(arguments, stream); });
}

}  // namespace

gpu::KernelSpec GeneralKernel() {
  return {.name = "mi300x-general",
          .runs_on = OnAnyGfx942,
          .takes = {.lists = true, .bias = true, .token_scales = true, .mla_records = true},
          .supports = [](const Problem&) { return true; },
          .tiling = TilingFor,
          .launch = Launch};
}

}  // namespace attnd::mi300x
