// A block of four warps takes one item: up to 64 rows, which are a GQA group's heads for each of a
// sequence's queries. The warps divide the rows first and then each stage's keys, so that every
// byte of K and V is read once.
//
// Memory is the limit. 4.5 TB/s over a latency of 0.8 us is 27 KiB in flight for each of 132
// multiprocessors, and two blocks keep 128 KiB there. One block's loads hide the other's start and
// end.
#include <algorithm>

#include "kernels/gpu/kernels/places.h"
#include "kernels/nvidia/ampere/decode.h"
#include "kernels/nvidia/ampere/decode_products.cuh"
#include "kernels/nvidia/common/partials.cuh"
#include "kernels/nvidia/common/ptx/overlap.cuh"
#include "kernels/nvidia/common/tickets.cuh"
#include "kernels/nvidia/common/token_scales.cuh"

namespace attnd::cuda {
namespace decode {
namespace {

template <typename S>
union SharedMemory {
  Stage<S> stages[kStages];
  // Q passes through the last stage before the ring needs it.
  struct {
    Stage<S> filling[kStages - 1];
    QueryTile<S> queries;
  } start;
  // Each warp's rows, at the end.
  struct {
    float outputs[kRows][S::kDim + 4];
    float2 states[kRows];
  } end;
};

// Which rows and keys a warp takes.
struct Team {
  __device__ explicit Team(const WorkItem& item)
      : slices(item.rows() <= 16 ? 4 : (item.rows() <= 32 ? 2 : 1)),
        slice(threadIdx.x / 32 % slices),
        first_row(threadIdx.x / 32 / slices * 16) {}

  // Where a warp of that slice keeps the item's row at the end.
  __device__ int Line(int row, int of_slice) const {
    return (row / 16 * slices + of_slice) * 16 + row % 16;
  }

  const int slices;  // Warps that have the same rows.
  const int slice;
  const int first_row;
};

template <typename S>
__device__ __forceinline__ void LoadQueries(const Arguments& arguments, const Sequence& sequence,
                                            const WorkItem& item, QueryTile<S>& tile) {
  constexpr int kChunks = QueryTile<S>::kChunks;
  const int chunk = threadIdx.x % kChunks;
  const int column = chunk * (S::kDim / kChunks);
#pragma unroll 1
  for (int row = threadIdx.x / kChunks; row < RoundUp(item.rows(), 16); row += kThreads / kChunks) {
    const int32_t own = item.QueryOf(min(row, item.rows() - 1));
    const int64_t token = item.first_member < 0
                              ? sequence.query_row + own
                              : arguments.members[item.first_member + own].query_row;
    const int64_t vector = token * arguments.q_heads + item.HeadOf(row);
    const auto* query = static_cast<const typename S::T*>(arguments.q) + vector * arguments.key_dim;
    CopyOrClear(tile.AddressOf(row, chunk), query + column,
                row < item.rows() && column < arguments.key_dim);
  }
  CommitCopies();
}

// Calls apply(row, stage) for a thread's first `Rows` rows, if the stage has scales.
template <typename S, int Rows, typename Apply>
__device__ __forceinline__ void WithTokenScales(const Arguments& arguments, const Stage<S>& stage,
                                                Apply apply) {
  if constexpr (S::kTakesScales) {
    if (!S::HasScales(arguments)) return;
#pragma unroll
    for (int row = 0; row < Rows; ++row) apply(row, stage);
  }
}

// Leaves each warp's result in shared.end.
template <typename S>
__device__ __forceinline__ void Attend(const Arguments& arguments, const Sequence& sequence,
                                       const WorkItem& item, const Team& team,
                                       SharedMemory<S>& shared) {
  Loader<S> loader(arguments, sequence, item, shared.stages,
                   [&] { LoadQueries<S>(arguments, sequence, item, shared.start.queries); });
  Row rows[2] = {Row(arguments, sequence, item, team.first_row + RowOf(0)),
                 Row(arguments, sequence, item, team.first_row + RowOf(1))};
  const float scale = ScaleOf(arguments, item);
  const bool has_rows = team.first_row < item.rows();
  AwaitCopies<1>();
  const Queries<S> queries(shared.start.queries, has_rows ? team.first_row : 0, arguments.dtype);
  const float scales[2] = {scale * queries.factor(0), scale * queries.factor(1)};

  Fragment<S::kDim> output = {};
  OutputUnit units[2];
  const auto attend = [&]<int Keys, int Rows>(Stage<S>& stage, int32_t place, int step) {
    Fragment<Keys> scores = queries.template Dot<Keys>(stage, step);
#pragma unroll
    for (int row = 0; row < Rows; ++row) scores.Scale(row, scales[row]);
    WithTokenScales<S, Rows>(arguments, stage, [&](int row, const auto& held) {
      ScaleColumns(scores, row, &held.key_scales[step]);
    });
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      constexpr bool kF32 = S::kStored == DType::kF32;
      if constexpr (S::kTakesAny) {
        rows[row].template Modify<kF32>(arguments, sequence, item, scores, row, place + step);
      } else {
        rows[row].template Modify<kF32>(arguments, sequence, scores, row, place + step);
      }
    }
    float decay[2] = {};
#pragma unroll
    for (int row = 0; row < Rows; ++row) decay[row] = rows[row].Absorb(scores, row);
    WithTokenScales<S, Rows>(arguments, stage, [&](int row, const auto& held) {
      decay[row] = units[row].Absorb(scores, row, &held.value_scales[step], decay[row]);
    });
    Accumulate<S, Rows>(output, decay, scores, stage, step);
  };
  const auto stream = [&]<int Keys, int Rows>() {
    int stage = 0;
    for (int32_t place = item.keys.begin; place < item.keys.end; place += S::kKeys) {
      AwaitCopies<kStages - 2>();
      loader.LoadNext(shared.stages[stage == 0 ? kStages - 1 : stage - 1]);
      const int count = has_rows ? min(S::kKeys, item.keys.end - place) : 0;
#pragma unroll 1
      for (int step = team.slice * Keys; step < count; step += team.slices * Keys) {
        attend.template operator()<Keys, Rows>(shared.stages[stage], place, step);
      }
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
  };
  // A step's latency hardly grows with its keys, so it takes 32 where every warp gets that many.
  // f32 has so many products that all warps must share them, if only 8 keys each.
  constexpr int kFewKeys = S::kStored == DType::kF32 ? S::kKeys / kWarps : 16;
  constexpr int kLeastKeys = S::kDim <= 128 && S::kKeys >= 32 * kWarps ? 32 : kFewKeys;
  // With up to eight rows, a thread uses only the first of its two rows.
  if constexpr (S::kTakesAny) {
    stream.template operator()<kLeastKeys, 2>();
  } else if (item.rows() <= 8) {
    stream.template operator()<kLeastKeys, 1>();
  } else if (kLeastKeys == 16 && S::kQueryBytes <= 256 && team.slices < kWarps) {
    stream.template operator()<32, 2>();
  } else {
    stream.template operator()<kLeastKeys, 2>();
  }

  AwaitCopies<0>();
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int line = threadIdx.x / 32 * 16 + RowOf(row);
    const float sum = QuadSum(rows[row].sum);
    if (team.first_row + RowOf(row) >= item.rows()) continue;
    if (LaneIndex() % 4 == 0) shared.end.states[line] = {rows[row].max, sum};
#pragma unroll
    for (int slot = 0; slot < output.kSlots; ++slot) {
      shared.end.outputs[line][OutputColumn<S>(slot)] = output.at(row, slot) * units[row].value();
    }
  }
  __syncthreads();
}

__device__ __forceinline__ void WritePartial(const Arguments& arguments, const WorkItem& item,
                                             int row, int column, const Partial& partial) {
  int64_t partial_row = PartialRowOf(arguments, item, item.split, row);
  if (item.first_member >= 0) {
    const Member member = arguments.members[item.first_member + item.QueryOf(row)];
    partial_row = int64_t{member.partial} * arguments.partials.rows + member.row + row % item.heads;
  }
  if (column == 0) arguments.partials.states[partial_row] = partial.state;
  *reinterpret_cast<float4*>(arguments.partials.outputs + partial_row * PartialPitch(arguments) +
                             column) = partial.output;
}

template <typename S>
__global__ __launch_bounds__(kThreads, S::kBlocksPerMultiprocessor) void DecodeAttention(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<SharedMemory<S>*>(memory);
  PrefetchTables(arguments);
  WorkItem item = arguments.items[blockIdx.x];
  const bool cancelled = threadIdx.x == 0 && IsCancelled(arguments);
  Sequence sequence = arguments.sequences[item.sequence];
  if (item.first_member >= 0) sequence.mask_keys = 0;
  if (__syncthreads_or(cancelled)) return;
  AwaitPrevious();
  LetNextStart();
  if (S::kTakesAny) gpu::NarrowToList(arguments, item, sequence);

  const Team team(item);
  Attend<S>(arguments, sequence, item, team, shared);
  // A thread takes four columns of a row.
  constexpr int kQuads = S::kDim / 4;
  const int column = threadIdx.x % kQuads * 4;
  if (column >= arguments.value_dim) return;
#pragma unroll 1
  for (int row = threadIdx.x / kQuads; row < item.rows(); row += kThreads / kQuads) {
    const Partial own = Merge<kWarps>(team.slices, [&](int slice) {
      const int line = team.Line(row, slice);
      return Partial{shared.end.states[line],
                     *reinterpret_cast<const float4*>(&shared.end.outputs[line][column])};
    });
    if (item.splits > 1 || item.first_member >= 0) {
      WritePartial(arguments, item, row, column, own);
    } else {
      WriteResult(arguments, sequence, item, Row(arguments, sequence, item, row), column, own);
    }
  }
}

// Q and the output must fit a thread's registers.
constexpr int MostDim(DType stored) { return stored == DType::kF32 ? 128 : 256; }

// Whether there are several waves of items, none of which sees many keys.
bool HasShortItems(const Problem& problem) {
  constexpr int64_t kLeastItems = 400;
  constexpr int32_t kMostKeys = 512;
  const Visibility visibility(problem.rules);
  const auto is_short = [&](const Sequence& sequence) {
    return visibility.KeysOf(sequence, 0, sequence.queries).size() <= kMostKeys;
  };
  return !problem.batch_invariant &&
         std::ssize(problem.sequences) * problem.kv_heads >= kLeastItems &&
         std::ranges::all_of(problem.sequences, is_short);
}

// Returns body(the smallest Shape that holds the problem's heads).
template <DType Stored, Options Takes, typename Body>
auto WithDim(const Problem& problem, Body body) {
  const int32_t dim = std::max(problem.key_dim, problem.value_dim);
  // Lists and a bias do without the smallest shapes, which would take as long again to compile.
  if constexpr (Takes != Options::kAny) {
    if constexpr (Stored != DType::kF32) {
      if (dim <= 64 && HasShortItems(problem)) return body(Shape<Stored, 64, Takes, true>());
    }
    if (dim <= 64) return body(Shape<Stored, 64, Takes>());
  }
  return dim <= 128 ? body(Shape<Stored, 128, Takes>())
                    : body(Shape<Stored, MostDim(Stored), Takes>());
}

template <DType Stored, typename Body>
auto WithOptions(const Problem& problem, Body body) {
  if (problem.lists || problem.bias) return WithDim<Stored, Options::kAny>(problem, body);
  if constexpr (IsQuantized(Stored)) {
    if (problem.scaling == Scaling::kByToken) {
      return WithDim<Stored, Options::kTokenScales>(problem, body);
    }
  }
  return WithDim<Stored, Options::kUsual>(problem, body);
}

template <typename Body>
auto WithShape(const Problem& problem, Body body) {
  const DType stored = problem.kv_dtype();
  if (stored == DType::kF32) return WithOptions<DType::kF32>(problem, body);
  if (stored == DType::kF16) return WithOptions<DType::kF16>(problem, body);
  if (stored == DType::kFp8) return WithOptions<DType::kFp8>(problem, body);
  if (stored == DType::kInt8) return WithOptions<DType::kInt8>(problem, body);
  return WithOptions<DType::kBF16>(problem, body);
}

cudaError_t Launch(const Problem& problem, const Arguments& arguments, uint32_t blocks,
                   cudaStream_t stream) {
  return WithShape(problem, [&]<typename S>(S) {
    constexpr int kBytes = sizeof(SharedMemory<S>);
    static_assert(kBytes <= 99 * 1024, "more shared memory than a block has on sm_86");
    const cudaError_t error = AllowSharedMemory<DecodeAttention<S>>(kBytes);
    if (error != cudaSuccess) return error;
    return LaunchEarly<DecodeAttention<S>>(blocks, kThreads, kBytes, stream, arguments);
  });
}

bool Supports(const Problem& problem) {
  const auto fits = [&](int32_t dim) {
    return dim <= MostDim(problem.kv_dtype()) && dim * SizeOf(problem.kv_dtype()) % 16 == 0;
  };
  return !(problem.dtype == DType::kF32 && problem.quantized) && fits(problem.key_dim) &&
         fits(problem.value_dim);
}

// An item of up to 64 rows costs the same as an item of one row.
Tiling TilingFor(const Problem& problem) {
  return WithShape(problem, []<typename S>(S) {
    return Tiling{.rows = kRows,
                  .keys = S::kKeys,
                  .row_step = kRows,
                  .fold_heads = true,
                  .split_keys = 2 * S::kKeys,
                  .items_per_worker = S::kBlocksPerMultiprocessor,
                  .shares_keys = true};
  });
}

}  // namespace
}  // namespace decode

KernelSpec DecodeKernel() {
  return {.name = "cuda-decode",
          .for_decode = true,
          .runs_on = IsAmpereOrLater,
          .takes = {.lists = true, .bias = true, .token_scales = true},
          .supports = decode::Supports,
          .tiling = decode::TilingFor,
          .launch = decode::Launch};
}

KernelSpec SparsePrefillKernel() {
  KernelSpec spec = DecodeKernel();
  spec.name = "cuda-sparse";
  spec.for_decode = false;
  spec.supports = [](const Problem& problem) { return problem.lists && decode::Supports(problem); };
  return spec;
}

}  // namespace attnd::cuda
