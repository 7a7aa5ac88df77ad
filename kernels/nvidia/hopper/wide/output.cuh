// Writes a value warp's rows, as a result or as a split's partial.
#pragma once

#include "kernels/nvidia/common/partials.cuh"
#include "kernels/nvidia/hopper/wide/block.cuh"

namespace attnd::hopper::wide {

inline constexpr int kQuarterColumns = kValueDim / 4;

template <typename S>
class Output {
 public:
  using Quarter = cuda::Fragment<kQuarterColumns>;

  __device__ __forceinline__ Output(const Rows<S>& own, int first_column, Quarter (&quarters)[2])
      : own_(own), first_column_(first_column), quarters_(quarters) {}

  __device__ __forceinline__ void Store() const {
    const auto& [block, arguments, job, job_index, warp] = own_;
    job.factors_ready.Wait(own_.parity());
    const bool ring_is_idle =
        !S::kPersistent || !cuda::Uniform(block.AwaitJob(job_index + 1).present);
    if (ring_is_idle) Meet<kValueMeeting, kValueWarps>();
    if (own_.First() >= job.item.rows() || first_column_ >= arguments.value_dim) return;
    if (job.item.splits > 1) return StorePartial(ring_is_idle);
    if (S::kTakesBothTypes && arguments.dtype == DType::kBF16) {
      StoreResult(static_cast<__nv_bfloat16*>(arguments.out), ring_is_idle);
    } else {
      StoreResult(static_cast<typename S::T*>(arguments.out), ring_is_idle);
    }
  }

 private:
  __device__ __forceinline__ void StorePartial(bool ring_is_idle) const {
    const cuda::Arguments& arguments = own_.arguments;
    const WorkItem& item = own_.job.item;
    if (!ring_is_idle) {
      return ForEachPart([&](int row, int first, int columns, Quarter& part) {
        cuda::StorePartial(arguments, item, own_.InItem(row), first, columns, part, row);
      });
    }
    const int64_t row =
        cuda::PartialRowOf(arguments, item, item.split, own_.First() + cuda::LaneIndex());
    Send(arguments.partials.outputs + row * cuda::PartialPitch(arguments),
         [](int /*row*/, float low, float high) { return float2{low, high}; });
  }

  template <typename Out>
  __device__ __forceinline__ void StoreResult(Out* out, bool ring_is_idle) const {
    const Job& job = own_.job;
    const float factors[2] = {job.factors[own_.InBlock(0)], job.factors[own_.InBlock(1)]};
    Out* const own_row = out + cuda::QueryVectorOf(own_.arguments, job.sequence, job.item,
                                                   own_.First() + cuda::LaneIndex()) *
                                   own_.arguments.value_dim;
    if (!ring_is_idle) {
      return ForEachPart([&](int row, int first, int columns, Quarter& part) {
        const auto start =
            __shfl_sync(cuda::kWholeWarp, reinterpret_cast<uint64_t>(own_row), cuda::RowOf(row));
        Out* const to = out + (reinterpret_cast<Out*>(start) - out) + first;  // Known to be global.
        cuda::StoreRow(to, columns, part, row, factors[row]);
      });
    }
    Send(own_row, [&](int row, float low, float high) {
      return cuda::Pack<Out>(low * factors[row], high * factors[row]);
    });
  }

  // Calls visit(row, first column, columns to write, quarter) for each row of each quarter.
  template <typename Visit>
  __device__ __forceinline__ void ForEachPart(Visit visit) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int end = own_.InItem(row) < own_.job.item.rows() ? own_.arguments.value_dim : 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int first = first_column_ + i * kQuarterColumns;
        visit(row, first, end - first, quarters_[i]);
      }
    }
  }

  // Writes the rows by way of the ring, so that L2 gets whole lines. Lane i has the start of row i.
  template <typename Out, typename Convert>
  __device__ __forceinline__ void Send(Out* own_row, Convert convert) const {
    using Pair = decltype(convert(0, 0, 0));
    using Row = Pair[kQuarterColumns + 4];  // The padding spreads the rows over all banks.
    static_assert(2 * kRows * sizeof(Row) <= sizeof(own_.block.buffers));
    Row* rows = reinterpret_cast<Row*>(own_.block.buffers) + own_.warp * kWarpRows +
                (first_column_ > 0 ? kRows : 0);
    const int lane = cuda::LaneIndex();
#pragma unroll
    for (int i = 0; i < kQuarterColumns; i += 2) {
      const int row = i / 2 % 2;
      const float* sums = quarters_[2 * i / kQuarterColumns].values + i % (kQuarterColumns / 2);
      rows[cuda::RowOf(row)][i / 4 * 4 + lane % 4] = convert(row, sums[0], sums[1]);
    }
    FenceForCopies();
    __syncwarp();
    if (lane >= min(16, own_.job.item.rows() - own_.First())) return;
    const uint32_t bytes =
        min(2 * kQuarterColumns, own_.arguments.value_dim - first_column_) * sizeof(Out);
    StoreBytes(own_row + first_column_, rows[lane], bytes);
    AwaitStores();
  }

  const Rows<S>& own_;
  const int first_column_;
  Quarter (&quarters_)[2];
};

}  // namespace attnd::hopper::wide
