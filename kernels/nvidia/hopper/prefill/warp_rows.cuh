// What a consumer's warp does with its 16 rows of a job, whatever its arithmetic.
#pragma once

#include "kernels/nvidia/hopper/prefill/pipeline.cuh"

namespace attnd::hopper {

// The index in its job of a thread's row 0 or 1. `warp` counts the consumers' warps.
__device__ __forceinline__ int RowInJob(int warp, int row) {
  return warp * kWarpRows + cuda::RowOf(row);
}

template <int Rows>
__device__ __forceinline__ int32_t QueryOf(const Job<Rows>& job, int warp, int row) {
  return job.item.first_query + min(RowInJob(warp, row), job.item.queries - 1);
}

template <typename S>
struct WarpRows {
  using T = typename S::T;
  using Output = cuda::Fragment<S::kValueDim>;

  // The keys that all the rows see.
  __device__ __forceinline__ KeyRange Interior(uint32_t index) const {
    const auto& job = pipeline.jobs[index % 2];
    return {job.row_keys[warp * kWarpRows + kWarpRows - 1].begin,
            min(job.row_keys[warp * kWarpRows].end, FirstMaskedKey(job.sequence))};
  }

  __device__ __forceinline__ void Hide(uint32_t index, int32_t key, KeyRange interior,
                                       cuda::Fragment<S::kKeys>& scores) const {
    if (!__any_sync(cuda::kWholeWarp, key < interior.begin || key + S::kKeys > interior.end))
      return;
    const auto& job = pipeline.jobs[index % 2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      scores.Hide(row, key, job.row_keys[RowInJob(warp, row)], job.sequence, arguments.masks,
                  QueryOf(job, warp, row));
    }
  }

  // Writes lse, and returns the factors that normalise the thread's two rows. A row's state is its
  // reference score and the sum of its probabilities.
  __device__ __forceinline__ float2 Finish(uint32_t index, const float2 (&states)[2]) const {
    const auto& job = pipeline.jobs[index % 2];
    const RowResult rows[2] = {FinishRow(states[0].x, states[0].y, job.sink),
                               FinishRow(states[1].x, states[1].y, job.sink)};
    const int row = cuda::LaneIndex() % 4;  // Two threads of a quad write one row each.
    if (row < 2 && RowInJob(warp, row) < job.item.queries) {
      arguments.lse[VectorOf(job, row)] = row == 0 ? rows[0].lse : rows[1].lse;
    }
    return {rows[0].factor, rows[1].factor};
  }

  // Ends the job.
  __device__ __forceinline__ void Store(uint32_t index, const CUtensorMap& out, Output& output,
                                        float2 factors) const {
    const auto& job = pipeline.jobs[index % 2];
    if constexpr (S::kDoubleBufferedQ) {
      StoreThroughBox(job, out, output, factors);
    } else {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        cuda::StoreRow(static_cast<T*>(arguments.out) + VectorOf(job, row) * arguments.value_dim,
                       RowInJob(warp, row) < job.item.queries ? arguments.value_dim : 0, output,
                       row, row == 0 ? factors.x : factors.y);
      }
    }
    pipeline.job_ring.Release(index);
  }

  __device__ __forceinline__ int64_t VectorOf(const Job<S::kRows>& job, int row) const {
    const int64_t token = job.sequence.query_row + job.item.first_query + RowInJob(warp, row);
    return token * arguments.q_heads + job.item.first_head;
  }

  // Each warp has a box of its own, so no warp waits for another.
  __device__ __forceinline__ void StoreThroughBox(const Job<S::kRows>& job, const CUtensorMap& out,
                                                  const Output& output, float2 factors) const {
    const int lane = cuda::LaneIndex();
    if (lane == 0) AwaitStores();
    __syncwarp();
    const uint32_t box = SharedAddress(pipeline.output[warp]);
#pragma unroll
    for (int d = 0; d < S::kValueDim; d += 16) {
      const float* o = &output.values[d / 2];
      StoreMatrices(box + d / kSwizzleElements * kWarpRows * kPieceRowBytes +
                        SwizzledOffset(lane % 16, d % kSwizzleElements / 8 + lane / 16),
                    cuda::Pack<T>(o[0] * factors.x, o[1] * factors.x),
                    cuda::Pack<T>(o[2] * factors.y, o[3] * factors.y),
                    cuda::Pack<T>(o[4] * factors.x, o[5] * factors.x),
                    cuda::Pack<T>(o[6] * factors.y, o[7] * factors.y));
    }
    FenceForCopies();
    __syncwarp();
    const int32_t count = min(kWarpRows, job.item.queries - warp * kWarpRows);
    if (lane == 0 && count > 0) {
      StoreRows<kWarpRows, S::kValueDim>(
          pipeline.output[warp], out,
          job.sequence.query_row + job.item.first_query + warp * kWarpRows, count,
          job.item.first_head);
    }
  }

  Pipeline<S>& pipeline;
  const cuda::Arguments& arguments;
  const int warp;
};

}  // namespace attnd::hopper
