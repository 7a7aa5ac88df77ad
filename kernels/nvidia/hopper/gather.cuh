// Loads rows that lie anywhere, such as in pages of any size, into the layout that wgmma reads.
#pragma once

#include "kernels/api/problem.h"
#include "kernels/nvidia/common/ptx/copies.cuh"
#include "kernels/nvidia/common/tma.cuh"

namespace attnd::hopper {

// Vectors of 16-bit elements. Each is a multiple of 16 bytes.
struct Vectors {
  const void* first;
  uint32_t bytes;  // The rest of a row is filled with zeros.
  uint32_t pitch;
};

// One warp's loads into a matrix whose pieces have `PieceRows`. The whole warp makes every call.
template <int PieceRows, int Dim>
class Gatherer {
 public:
  __device__ __forceinline__ Gatherer(void* matrix, Barrier& filled)
      : matrix_(SharedAddress(matrix)), filled_(filled) {}

  // Starts to load `Boxes` boxes from row `first` on. Lane i has the number of box i's first
  // vector.
  template <int Boxes>
  __device__ __forceinline__ void LoadBoxes(int first, const CUtensorMap& pages, uint32_t own) {
    if (cuda::LaneIndex() == 0) filled_.Expect(Boxes * kPageBoxRows * Dim * 2);
    // The lane is added for the same reason as in Descriptor.
    const uint32_t to = cuda::Uniform(matrix_ + first * kPieceRowBytes + cuda::LaneIndex());
    const uint32_t filled = cuda::Uniform(filled_.address() + cuda::LaneIndex());
    uint32_t vectors[Boxes];
#pragma unroll
    for (int box = 0; box < Boxes; ++box) vectors[box] = __shfl_sync(cuda::kWholeWarp, own, box);
    if (!ElectOne()) return;
#pragma unroll
    for (int box = 0; box < Boxes; ++box) {
#pragma unroll
      for (int column = 0; column < Dim; column += kSwizzleElements) {
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
            "[%0], [%1, {%2, %3}], [%4];" ::"r"(to + box * kPageBoxRows * kPieceRowBytes +
                                                column * PieceRows * 2),
            "l"(&pages), "r"(column), "r"(vectors[box]), "r"(filled)
            : "memory");
      }
    }
  }

  // Starts to copy 8, 16 or 32 rows from `first` on. Lane i has the number of row i's vector. Rows
  // outside `wanted`, which counts from `first`, become zeros. `Whole` promises that none is,
  // and that the vectors fill the rows.
  template <int Rows, bool Whole = false>
  __device__ __forceinline__ void Copy(int first, const Vectors& vectors, uint32_t own,
                                       KeyRange wanted) {
    const uint32_t to = matrix_ + first * kPieceRowBytes;
    copied_ = true;
    const int lane = cuda::LaneIndex();
    const char* start = static_cast<const char*>(vectors.first) + lane % 8 * 16;
#pragma unroll
    for (int top = 0; top < Rows; top += 4) {
      const int row = top + lane / 8;
      const char* from = start + uint64_t{__shfl_sync(cuda::kWholeWarp, own, row)} * vectors.pitch;
      const uint32_t chunk =
          to + top / 8 * 8 * kPieceRowBytes + SwizzledOffset(top % 8 + lane / 8, lane % 8);
#pragma unroll
      for (int byte = 0; byte < 2 * Dim; byte += kPieceRowBytes) {
        cuda::CopyOrClear(chunk + byte * PieceRows, from + byte,
                          Whole || (row >= wanted.begin && row < wanted.end &&
                                    byte + lane % 8 * 16 < vectors.bytes));
      }
    }
  }

  // Arrives once at the barrier, which then completes when the rows are there for wgmma to read.
  __device__ __forceinline__ void Publish() {
    if (copied_) {
      cuda::CommitCopies();
      cuda::AwaitOwnCopies<0>();
      FenceForCopies();
    }
    __syncwarp();
    if (cuda::LaneIndex() == 0) filled_.Arrive();
  }

  // The same without waiting for the copies, so that the warp can start the next matrix.
  __device__ __forceinline__ void PublishWhenCopied() {
    if (copied_) filled_.ExpectOwnCopies();
    __syncwarp();
    if (cuda::LaneIndex() == 0) filled_.Arrive();
  }

 private:
  const uint32_t matrix_;
  Barrier& filled_;
  bool copied_ = false;
};

}  // namespace attnd::hopper
