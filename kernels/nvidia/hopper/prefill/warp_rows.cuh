// What a consumer's warp does with its 16 rows of a job, whatever its arithmetic.
#pragma once

#include "kernels/nvidia/common/partials.cuh"
#include "kernels/nvidia/hopper/prefill/pipeline.cuh"

namespace attnd::hopper {

// A thread's rows are numbered 0 and 1.
template <typename S>
struct WarpRows {
  using T = typename S::T;
  using Output = cuda::Fragment<S::kValueDim>;

  __device__ __forceinline__ const Job& job() const { return pipeline.JobAt(index); }
  __device__ __forceinline__ int InJob(int row) const {
    return warp * kWarpRows + cuda::RowOf(row);
  }

  // The keys of the item that the job's row sees by position.
  __device__ __forceinline__ KeyRange KeysOf(int in_job) const {
    return pipeline.row_keys[index % 2][in_job].Within(job().item.keys);
  }

  // The keys that all the rows see.
  __device__ __forceinline__ KeyRange Interior() const {
    return {KeysOf(warp * kWarpRows + kWarpRows - 1).begin,
            min(KeysOf(warp * kWarpRows).end, FirstMaskedKey(job().sequence))};
  }

  __device__ __forceinline__ AlibiOrigin OriginOf(int row) const {
    return AlibiOriginOf(job().sequence, job().QueryOf(InJob(row)),
                         pipeline.row_keys[index % 2][InJob(row)]);
  }

  // The row's entry in a table that has one for each query head.
  __device__ __forceinline__ float OfHead(const float* table, int row) const {
    return __ldg(table + job().HeadOf(InJob(row)));
  }

  __device__ __forceinline__ void Hide(int32_t key, KeyRange interior,
                                       cuda::Fragment<S::kKeys>& scores) const {
    if (!__any_sync(cuda::kWholeWarp, key < interior.begin || key + S::kKeys > interior.end))
      return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      scores.Hide(row, key, KeysOf(InJob(row)), job().sequence, arguments.masks,
                  job().QueryOf(InJob(row)));
    }
  }

  // Writes lse, or a split's states, and returns the factors that normalise the thread's two rows.
  // A row's state is its reference score and the sum of its probabilities.
  __device__ __forceinline__ float2 Finish(const float2 (&states)[2]) const {
    const WorkItem& item = job().item;
    RowResult results[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float reference = states[row].x;
      if (S::kModified && arguments.alibi_slopes) {
        reference -= OfHead(arguments.alibi_slopes, row) * OriginOf(row).gap;
      }
      results[row] = FinishRow(reference, states[row].y,
                               arguments.sinks ? OfHead(arguments.sinks, row) : kNoScore);
      if (S::kModified) results[row].factor *= job().value_scale;
    }
    const int row = cuda::LaneIndex() % 4;  // Two threads of a quad write one row each.
    if (row < 2 && InJob(row) < item.rows()) {
      if (item.splits > 1) {
        arguments.partials.states[cuda::PartialRowOf(arguments, item, item.split, InJob(row))] =
            row == 0 ? states[0] : states[1];
      } else {
        arguments.lse[VectorOf(row)] = row == 0 ? results[0].lse : results[1].lse;
      }
    }
    return {results[0].factor, results[1].factor};
  }

  // Ends the job.
  __device__ __forceinline__ void Store(const TensorMaps& maps, Output& output,
                                        float2 factors) const {
    const WorkItem& item = job().item;
    const auto columns = [&](int row) {
      return InJob(row) < item.rows() ? arguments.value_dim : 0;
    };
    if (cuda::Uniform(item.splits) > 1) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        cuda::StorePartial(arguments, item, InJob(row), 0, columns(row), output, row);
      }
    } else if (S::kDoubleBufferedQ && cuda::Uniform(FillsBoxes(maps.heads))) {
      StoreThroughBox(maps.out, output, factors);
    } else {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        cuda::StoreRow(static_cast<T*>(arguments.out) + VectorOf(row) * arguments.value_dim,
                       columns(row), output, row, row == 0 ? factors.x : factors.y);
      }
    }
    pipeline.job_ring.Release(index);
  }

  __device__ __forceinline__ int64_t VectorOf(int row) const {
    const int64_t token = job().sequence.query_row + job().QueryOf(InJob(row));
    return token * arguments.q_heads + job().HeadOf(InJob(row));
  }

  // Whether a warp's rows are whole queries, each with as many heads as a box has.
  __device__ __forceinline__ bool FillsBoxes(int32_t box_heads) const {
    return job().item.heads == box_heads && job().QueryInItem(kWarpRows) * box_heads == kWarpRows;
  }

  // Each warp has a box of its own, so no warp waits for another.
  __device__ __forceinline__ void StoreThroughBox(const CUtensorMap& out, const Output& output,
                                                  float2 factors) const {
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
    const WorkItem& item = job().item;
    const int box_queries = job().QueryInItem(kWarpRows);
    const int32_t count = min(box_queries, item.queries - warp * box_queries);
    if (lane == 0 && count > 0) {
      const int32_t first = job().sequence.query_row + item.first_query + warp * box_queries;
      StoreRows<kWarpRows, S::kValueDim>(pipeline.output[warp], out,
                                         FoldedBox(first, box_queries, count, item.first_head));
    }
  }

  Pipeline<S>& pipeline;
  const cuda::Arguments& arguments;
  const int warp;        // Among the consumers' warps.
  const uint32_t index;  // Of the job.
};

}  // namespace attnd::hopper
