// What a consumer's warp does with its 16 rows of a job, whatever its arithmetic.
#pragma once

#include "kernels/nvidia/common/partials.cuh"
#include "kernels/nvidia/hopper/prefill/pipeline.cuh"

namespace attnd::hopper {

// Of the slots up to `Slot` that are `masked`, takes those whose byte is 0 out of `visible`.
// `bytes` points to slot 0's.
template <int Slot>
__device__ __forceinline__ void ApplyMask(const uint8_t* bytes, uint32_t masked,
                                          uint32_t& visible) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 byte; and.b32 byte, %2, %3; setp.ne.b32 p, byte, 0;\n"
      "@p ld.global.nc.u8 byte, [%1 + %4]; setp.eq.and.b32 p, byte, 0, p; @p and.b32 %0, %0, ~%3; }"
      : "+r"(visible)
      : "l"(bytes), "r"(masked), "n"(1u << Slot), "n"(Slot / 2 * 8 + Slot % 2));
  if constexpr (Slot > 0) ApplyMask<Slot - 1>(bytes, masked, visible);
}

// A thread's rows are numbered 0 and 1.
template <typename S>
struct WarpRows {
  using T = typename S::T;
  using Output = cuda::Fragment<S::kValueDim>;

  __device__ __forceinline__ const Job& job() const { return pipeline.JobAt(index); }
  __device__ __forceinline__ int InJob(int row) const {
    return warp * kWarpRows + cuda::RowOf(row);
  }

  __device__ __forceinline__ int32_t QueryOf(int row) const {
    return job().QueryOf(InJob(row), folding);
  }

  // The keys of the item that the job's row sees by position. The range may be inside out.
  __device__ __forceinline__ KeyRange KeysOf(int in_job) const {
    const KeyRange own = pipeline.row_keys[index % 2][in_job];
    return {max(own.begin, job().item.keys.begin), min(own.end, job().item.keys.end)};
  }

  // The keys that all the rows see.
  __device__ __forceinline__ KeyRange Interior() const {
    return {KeysOf(warp * kWarpRows + kWarpRows - 1).begin,
            min(KeysOf(warp * kWarpRows).end, FirstMaskedKey(job().sequence))};
  }

  __device__ __forceinline__ AlibiOrigin OriginOf(int row) const {
    return AlibiOriginOf(job().sequence, QueryOf(row), pipeline.row_keys[index % 2][InJob(row)]);
  }

  __device__ __forceinline__ int32_t HeadOf(int row) const {
    return job().item.first_head + min(folding.HeadOf(InJob(row)), job().item.heads - 1);
  }

  // The row's entry in a table that has one for each query head.
  __device__ __forceinline__ float OfHead(const float* table, int row) const {
    return __ldg(table + HeadOf(row));
  }

  // Whether the tile at `key` reaches outside `interior`. The whole warp gets one answer.
  static __device__ __forceinline__ bool IsEdge(int32_t key, KeyRange interior) {
    return __any_sync(cuda::kWholeWarp, key < interior.begin || key + S::kKeys > interior.end);
  }

  __device__ __forceinline__ void Hide(int32_t key, cuda::Fragment<S::kKeys>& scores) const {
    const Sequence& sequence = job().sequence;
    uint32_t visible[2] = {scores.SlotsIn(KeysOf(InJob(0)), key),
                           scores.SlotsIn(KeysOf(InJob(1)), key)};
    // Unlike Fragment::Hide, this has no loop. One here makes ptxas keep all the kernel's counters
    // and descriptors out of the uniform registers.
    const int32_t first_masked = FirstMaskedKey(sequence);
    if (arguments.masks && __any_sync(cuda::kWholeWarp, key + S::kKeys > first_masked)) {
      const uint32_t masked = scores.SlotsIn({first_masked, sequence.keys}, key);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const uint8_t* bytes = arguments.masks + sequence.mask_offset +
                               int64_t{QueryOf(row)} * sequence.mask_keys + (key - first_masked);
        ApplyMask<cuda::Fragment<S::kKeys>::kSlots - 1>(bytes + cuda::ColumnOf(0), masked,
                                                        visible[row]);
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) scores.Keep(row, visible[row]);
  }

  // Writes lse, or a split's states, and returns the factors that normalise the thread's two rows.
  // A row's state is its reference score and the sum of its probabilities.
  __device__ __forceinline__ float2 Finish(const float2 (&states)[2]) const {
    const WorkItem& item = job().item;
    const int row = cuda::LaneIndex() % 2;  // The threads of a quad take one row each.
    const bool writes = cuda::LaneIndex() % 4 < 2 && InJob(row) < job().rows;
    float2 state = row == 0 ? states[0] : states[1];
    if (IsSplit()) {
      if (writes)
        arguments.partials.states[cuda::PartialRowOf(arguments, item, item.split, InJob(row))] =
            state;
      return {};
    }
    if (S::kModified && arguments.alibi_slopes) {
      state.x -= OfHead(arguments.alibi_slopes, row) * OriginOf(row).gap;
    }
    const RowResult result = arguments.sinks
                                 ? FinishRow(state.x, state.y, OfHead(arguments.sinks, row))
                                 : FinishRow(state.x, state.y, kNoScore);
    float* lse = arguments.lse + job().first_vector + folding.VectorOf(InJob(row));
    if (writes) *lse = result.lse;
    const float own = result.factor * job().value_scale;
    const float other = __shfl_xor_sync(cuda::kWholeWarp, own, 1);
    return row == 0 ? float2{own, other} : float2{other, own};
  }

  // Ends the job.
  __device__ __forceinline__ void Store(Output& output, float2 factors) const {
    const auto columns = [&](int row) { return InJob(row) < job().rows ? arguments.value_dim : 0; };
    T* out = static_cast<T*>(arguments.out) + job().first_vector * arguments.value_dim;
    if (IsSplit()) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        // The merge applies only a fixed scale.
        if (S::kModified) output.Scale(row, arguments.value_scales ? 1 : job().value_scale);
        cuda::StorePartial(arguments, job().item, InJob(row), 0, columns(row), output, row);
      }
    } else if constexpr (S::kDoubleBufferedQ) {
      StoreWholeRows(out, output, factors);
    } else {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        cuda::StoreRow(out + OffsetOf(InJob(row)), columns(row), output, row,
                       row == 0 ? factors.x : factors.y);
      }
    }
    pipeline.job_ring.Release(index);
  }

  __device__ __forceinline__ bool IsSplit() const {
    return __any_sync(cuda::kWholeWarp, job().item.splits > 1);
  }

  // Where the job's row lies in out, after its first.
  __device__ __forceinline__ uint64_t OffsetOf(int in_job) const {
    return uint64_t{folding.VectorOf(in_job)} * static_cast<uint32_t>(arguments.value_dim);
  }

  // Turns the fragment into rows in the warp's own shared memory, so that a store fills whole
  // lines.
  __device__ __forceinline__ void StoreWholeRows(T* out, const Output& output,
                                                 float2 factors) const {
    const int lane = cuda::LaneIndex();
    const int rows = job().rows;
    const auto chunk_at = [&](int row, int chunk) {
      return pipeline.output[warp] + chunk / 8 * kWarpRows * kPieceRowBytes +
             SwizzledOffset(row, chunk % 8);
    };
    __syncwarp();
#pragma unroll
    for (int d = 0; d < S::kValueDim; d += 16) {
      const float* o = &output.values[d / 2];
      StoreMatrices(SharedAddress(chunk_at(lane % 16, d / 8 % 8 + lane / 16)) +
                        d / 64 * kWarpRows * kPieceRowBytes,
                    cuda::Pack<T>(o[0] * factors.x, o[1] * factors.x),
                    cuda::Pack<T>(o[2] * factors.y, o[3] * factors.y),
                    cuda::Pack<T>(o[4] * factors.x, o[5] * factors.x),
                    cuda::Pack<T>(o[6] * factors.y, o[7] * factors.y));
    }
    __syncwarp();
    constexpr int kPieces = S::kOutputDim / kSwizzleElements;
    uint4 chunks[kWarpRows / 4][kPieces];
#pragma unroll
    for (int i = 0; i < kWarpRows / 4 * kPieces; ++i) {
      chunks[i / kPieces][i % kPieces] =
          *reinterpret_cast<const uint4*>(chunk_at(i / kPieces * 4 + lane / 8, lane % 8) +
                                          i % kPieces * kWarpRows * kPieceRowBytes);
    }
#pragma unroll
    for (int four = 0; four < kWarpRows / 4; ++four) {
      const int in_job = warp * kWarpRows + 4 * four + lane / 8;
      T* to = out + lane % 8 * 8 + OffsetOf(in_job);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        if (in_job < rows && piece * kSwizzleElements + lane % 8 * 8 < arguments.value_dim) {
          *reinterpret_cast<uint4*>(to + piece * kSwizzleElements) = chunks[four][piece];
        }
      }
    }
  }

  Pipeline<S>& pipeline;
  const cuda::Arguments& arguments;
  const Folding& folding;
  const int warp;        // Among the consumers' warps.
  const uint32_t index;  // Of the job.
};

}  // namespace attnd::hopper
