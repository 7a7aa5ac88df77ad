// MLA decode of up to 16 rows, where memory is the limit: one latent vector of 576, whose first 512
// elements are V. Two teams take an item's steps in turn, and merge at the end. In each, one warp
// loads vectors into a ring. Four others each multiply a quarter of the vector, exchange their
// partial scores, and compute the same softmax.
#include <algorithm>

#include "kernels/nvidia/common/partials.cuh"
#include "kernels/nvidia/common/ptx/mma.cuh"
#include "kernels/nvidia/common/ptx/overlap.cuh"
#include "kernels/nvidia/common/tickets.cuh"
#include "kernels/nvidia/hopper/gather.cuh"
#include "kernels/nvidia/hopper/kernels.h"

namespace attnd::hopper {
namespace {

using cuda::Arguments, cuda::Fragment, cuda::Partial, cuda::Row;
using cuda::ColumnOf, cuda::LaneIndex, cuda::LoadMatrices, cuda::Mma, cuda::Pack;
using cuda::QueryVectorOf, cuda::RowOf;

constexpr int kKeyDim = 576;
constexpr int kValueDim = 512;
constexpr int kTeams = 2;
constexpr int kWarps = 4;  // The warps of a team that multiply.
constexpr int kThreads = 32 * kTeams * (kWarps + 1);
constexpr int kRows = 16;
constexpr int kKeys = 16;  // The keys in a step.
constexpr int kStride = kTeams * kKeys;
constexpr int kStages = 5;
constexpr int kColumns = kValueDim / kWarps;
constexpr int kDepth = kKeyDim / kWarps;

// In pieces, as Gatherer lays them out.
struct alignas(1024) Stage {
  char bytes[kKeys * kKeyDim * 2];

  __device__ __forceinline__ const char* At(int key, int column) const {
    return bytes + column / kSwizzleElements * kKeys * kPieceRowBytes +
           SwizzledOffset(key, column % kSwizzleElements / 8);
  }
};

struct Team {
  union {
    Stage stages[kStages];
    struct {
      float outputs[kColumns / 2][32 * kWarps];
      float2 states[2][32 * kWarps];
    } end;
  };
  float4 scores[2][kWarps][kKeys / 8][32];  // For even and odd steps.
  Ring<kStages> ring;
  Barrier ended;
};

// Waits for the team's other warps that multiply.
__device__ __forceinline__ void Meet(int team) {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(32 * kWarps) : "memory");
}

// `pages` maps the first cache.
__device__ __forceinline__ void Load(const Arguments& arguments, const CUtensorMap& pages,
                                     const Sequence& sequence, const WorkItem& item, Team& team,
                                     int32_t key) {
  const Vectors vectors{arguments.caches[sequence.cache].k, 2 * kKeyDim, 2 * kKeyDim};
  const bool boxed = sequence.cache == 0 && item.keys.begin % kPageBoxRows == 0;
  const auto look_up = [&](int32_t own) -> uint32_t {
    return own < item.keys.end ? arguments.layout.VectorOf(sequence, own, item.kv_head) : 0;
  };
  uint32_t firsts = 0;  // Lane i has the first vector of step i, modulo 32.
#pragma unroll 1
  for (uint32_t step = 0; key < item.keys.end; ++step, key += kStride) {
    if (step % 32 == 0) firsts = look_up(key + LaneIndex() * kStride);
    const uint32_t first = __shfl_sync(cuda::kWholeWarp, firsts, step);
    Barrier& filled = team.ring.AwaitEmpty(step);
    Gatherer<kKeys, kKeyDim> gatherer(&team.stages[team.ring.StageOf(step)], filled);
    if (boxed && key + kKeys <= item.keys.end && first < kMostPageVectors) {
      gatherer.LoadBoxes<1>(0, pages, first);
    } else {
      gatherer.Copy<kKeys>(0, vectors, look_up(key + LaneIndex()), {0, item.keys.end - key});
    }
    gatherer.Publish();
    // Each lane arrives for its own copies, which compute-sanitizer can follow.
    if (LaneIndex() > 0) filled.Arrive();
  }
}

template <typename T>
class Warp {
 public:
  __device__ __forceinline__ Warp(const Arguments& arguments, const Sequence& sequence,
                                  const WorkItem& item, Team* teams, int team)
      : arguments_(arguments), sequence_(sequence), item_(item), teams_(teams), team_(team) {}

  __device__ __forceinline__ void Run() {
    Team& team = teams_[team_];
    LoadQueries();
    Row rows[2] = {Row(arguments_, sequence_, item_, RowOf(0)),
                   Row(arguments_, sequence_, item_, RowOf(1))};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) output_.values[i] = 0;
    uint32_t step = 0;
#pragma unroll 1
    for (int32_t key = item_.keys.begin + team_ * kKeys; key < item_.keys.end;
         key += kStride, ++step) {
      const Stage& stage = team.stages[team.ring.StageOf(step)];
      team.ring.AwaitFull(step);
      Fragment<kKeys> scores = {};
      Dot(scores, stage);
      AddUp(scores, step % 2);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        scores.Scale(row, arguments_.scale);
        rows[row].Modify(arguments_, sequence_, scores, row, key);
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) output_.Scale(row, rows[row].Absorb(scores, row));
      Accumulate(scores, stage);
      team.ring.Release(step);
    }
    if (team_ == 1) return Offer(rows);
    Take(rows);
#pragma unroll
    for (int row = 0; row < 2; ++row) Store(rows[row], row);
  }

 private:
  static __device__ __forceinline__ int warp() { return threadIdx.x / 32 % kWarps; }

  __device__ __forceinline__ void LoadQueries() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const T* query =
          static_cast<const T*>(arguments_.q) +
          QueryVectorOf(arguments_, sequence_, item_, min(RowOf(row), item_.rows() - 1)) * kKeyDim +
          warp() * kDepth;
#pragma unroll
      for (int i = 0; i < kDepth / 8; ++i) {
        queries_[i / 2][i % 2 * 2 + row] =
            *reinterpret_cast<const uint32_t*>(query + ColumnOf(2 * i));
      }
    }
  }

  __device__ __forceinline__ void Dot(Fragment<kKeys>& scores, const Stage& stage) const {
    const int lane = LaneIndex();
#pragma unroll
    for (int column = 0; column < kDepth; column += 16) {
      uint32_t keys[4];
      LoadMatrices<false>(
          keys, stage.At(lane / 16 * 8 + lane % 8, warp() * kDepth + column + lane / 8 % 2 * 8));
      Mma<T>(&scores.values[0], queries_[column / 16], keys[0], keys[1]);
      Mma<T>(&scores.values[4], queries_[column / 16], keys[2], keys[3]);
    }
  }

  // Every warp adds in the same order.
  __device__ __forceinline__ void AddUp(Fragment<kKeys>& scores, int parity) const {
    auto& partial = teams_[team_].scores[parity];
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const float* own = &scores.values[4 * i];
      partial[warp()][i][LaneIndex()] = {own[0], own[1], own[2], own[3]};
    }
    Meet(team_);
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      float4 sum = partial[0][i][LaneIndex()];
#pragma unroll
      for (int other = 1; other < kWarps; ++other) {
        const float4 four = partial[other][i][LaneIndex()];
        sum = {sum.x + four.x, sum.y + four.y, sum.z + four.z, sum.w + four.w};
      }
      float* own = &scores.values[4 * i];
      own[0] = sum.x, own[1] = sum.y, own[2] = sum.z, own[3] = sum.w;
    }
  }

  __device__ __forceinline__ void Accumulate(const Fragment<kKeys>& probabilities,
                                             const Stage& stage) {
    const int lane = LaneIndex();
    const float* p = probabilities.values;
    const uint32_t packed[4] = {Pack<T>(p[0], p[1]), Pack<T>(p[2], p[3]), Pack<T>(p[4], p[5]),
                                Pack<T>(p[6], p[7])};
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t values[4];
      LoadMatrices<true>(values, stage.At(lane % 16, warp() * kColumns + column + lane / 16 * 8));
      Mma<T>(&output_.values[column / 2], packed, values[0], values[1]);
      Mma<T>(&output_.values[column / 2 + 4], packed, values[2], values[3]);
    }
  }

  // The second team leaves its result in its ring, each thread for the same thread of the first
  // team.
  __device__ __forceinline__ void Offer(const Row (&rows)[2]) const {
    auto& end = teams_[1].end;
    const int twin = threadIdx.x - 32 * kWarps;
    Meet(team_);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) end.outputs[i][twin] = output_.values[i];
#pragma unroll
    for (int row = 0; row < 2; ++row) end.states[row][twin] = {rows[row].max, rows[row].sum};
    teams_[1].ended.Arrive();
  }

  __device__ __forceinline__ void Take(Row (&rows)[2]) {
    const auto& end = teams_[1].end;
    teams_[1].ended.Wait(0);
    float2 shares[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      // Merging the outputs (1, 0) and (0, 1) gives each team's share of the result.
      const Partial whole = cuda::Merge<2>(2, [&](int team) {
        return team == 0 ? Partial{{rows[row].max, rows[row].sum}, {1, 0}}
                         : Partial{end.states[row][threadIdx.x], {0, 1}};
      });
      rows[row].max = whole.state.x;
      rows[row].sum = whole.state.y;
      shares[row] = {whole.output.x, whole.output.y};
    }
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const float2 share = shares[i / 2 % 2];
      output_.values[i] = share.x * output_.values[i] + share.y * end.outputs[i][threadIdx.x];
    }
  }

  __device__ __forceinline__ void Store(const Row& row, int i) {
    const int index = RowOf(i);
    const int columns = index < item_.rows() ? kColumns : 0;
    const bool has_state = columns > 0 && warp() == 0 && LaneIndex() % 4 == 0;
    const float2 state = {row.max, cuda::QuadSum(row.sum)};
    if (item_.splits > 1) {
      if (has_state)
        arguments_.partials.states[cuda::PartialRowOf(arguments_, item_, item_.split, index)] =
            state;
      return cuda::StorePartial(arguments_, item_, index, warp() * kColumns, columns, output_, i);
    }
    const RowResult result = row.Finish(arguments_, item_, state);
    const auto vector = [&] { return QueryVectorOf(arguments_, sequence_, item_, index); };
    if (has_state) arguments_.lse[vector()] = result.lse;
    cuda::StoreRow(static_cast<T*>(arguments_.out) + vector() * kValueDim + warp() * kColumns,
                   columns, output_, i, result.factor);
  }

  const Arguments& arguments_;
  const Sequence& sequence_;
  const WorkItem& item_;
  Team* const teams_;
  const int team_;
  uint32_t queries_[kDepth / 16][4];
  Fragment<kColumns> output_;
};

template <typename T>
__global__ __launch_bounds__(kThreads,
                             1) void LatentAttention(const __grid_constant__ Arguments arguments,
                                                     const __grid_constant__ CUtensorMap pages) {
  extern __shared__ __align__(1024) char memory[];
  Team* teams = reinterpret_cast<Team*>(memory);
  cuda::PrefetchTables(arguments);
  const WorkItem item = arguments.items[blockIdx.x];
  const bool cancelled = threadIdx.x == 0 && cuda::IsCancelled(arguments);
  const int warp = cuda::Uniform(threadIdx.x / 32);
  const int loader = warp - kTeams * kWarps;
  if (loader >= 0 && ElectOne()) {
    PrefetchMap(pages);
    teams[loader].ring.Init(32, 32 * kWarps);
    teams[loader].ended.Init(32 * kWarps);
    FenceForCopies();
  }
  const Sequence sequence = arguments.sequences[item.sequence];
  if (__syncthreads_or(cancelled)) return;
  cuda::AwaitPrevious();
  cuda::LetNextStart();
  if (loader >= 0)
    return Load(arguments, pages, sequence, item, teams[loader], item.keys.begin + loader * kKeys);
  Warp<T>(arguments, sequence, item, teams, warp / kWarps).Run();
}

template <typename T>
cudaError_t LaunchType(const Arguments& arguments, const CUtensorMap& pages, uint32_t blocks,
                       cudaStream_t stream) {
  constexpr int kBytes = kTeams * sizeof(Team);
  const cudaError_t error = cuda::AllowSharedMemory<LatentAttention<T>>(kBytes);
  if (error != cudaSuccess) return error;
  return cuda::LaunchEarly<LatentAttention<T>>(blocks, kThreads, kBytes, stream, arguments, pages);
}

cudaError_t Launch(const Problem& problem, const Arguments& arguments, uint32_t blocks,
                   cudaStream_t stream) {
  const auto launch = problem.dtype == DType::kF16 ? LaunchType<__half> : LaunchType<__nv_bfloat16>;
  CUtensorMap pages;
  const cudaError_t error = EncodePageMap(pages, arguments.caches[0].k, kKeyDim, kKeyDim);
  if (error != cudaSuccess) return error;
  return launch(arguments, pages, blocks, stream);
}

// Whether one head's latent vectors lie together for a whole box.
bool HasBoxedLatents(const Problem& problem) {
  return problem.paged() ? problem.page_size % kPageBoxRows == 0 : problem.kv_heads == 1;
}

// It can beat the wide kernel only if it neither gathers every row, nor reads each vector for
// several items.
bool Supports(const Problem& problem) {
  const int32_t most_queries = kRows / (problem.q_heads / problem.kv_heads);
  const auto fits = [&](const Sequence& sequence) {
    return sequence.queries <= most_queries || sequence.queries > kMaxDecodeQueries;
  };
  return problem.dtype != DType::kF32 && !problem.quantized && problem.v_in_k &&
         problem.key_dim == kKeyDim && problem.value_dim == kValueDim && most_queries > 0 &&
         HasBoxedLatents(problem) &&
         (problem.batch_invariant || std::ranges::all_of(problem.sequences, fits));
}

Tiling TilingFor(const Problem& /*problem*/) {
  return {.rows = kRows, .keys = kStride, .row_step = kRows, .fold_heads = true, .split_keys = 128};
}

}  // namespace

cuda::KernelSpec LatentKernel() {
  return {.name = "hopper-latent",
          .for_decode = true,
          .runs_on = IsHopper,
          .supports = Supports,
          .tiling = TilingFor,
          .launch = Launch};
}

}  // namespace attnd::hopper
