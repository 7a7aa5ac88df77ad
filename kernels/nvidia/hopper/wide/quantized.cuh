// fp8 and int8 K and V come into a ring of their own as they are stored. The value warps, which
// have the time, widen them from there to f16.
#pragma once

#include "kernels/nvidia/common/ptx/quantized.cuh"
#include "kernels/nvidia/hopper/wide/source.cuh"

namespace attnd::hopper::wide {

inline constexpr int kStoredRows = kKeys / kLoadWarps;  // A warp's rows of each tile.

template <typename S>
__device__ __forceinline__ void ProduceStored(Block<S>& block, const cuda::Arguments& arguments,
                                              int warp) {
  constexpr int kBatch = 32 / kStoredRows;  // The uses whose vectors a warp looks up at once.
  const Source source(arguments, block.sequence, block.item);
  const Schedule schedule(arguments, block.item);
  const bool once = source.IsReadOnce();
  const int lane = cuda::LaneIndex();
  const int row = warp * kStoredRows + lane % kStoredRows;
  uint32_t vectors = 0;
#pragma unroll 1
  for (int32_t use = 0; use < schedule.uses(); ++use) {
    if (use % kBatch == 0) {
      vectors = source.VectorOf(schedule.TileOf(use + lane / kStoredRows) * kKeys + row);
    }
    const uint32_t own =
        __shfl_sync(cuda::kWholeWarp, vectors, use * kStoredRows + lane % kStoredRows);
    const bool values = schedule.IsValues(use);
    const uint32_t bytes = source.Dim(values);
    const int rows = LieTogether<kStoredRows>(own) ? kStoredRows : 1;
    char* to = block.stored[block.stored_ring.StageOf(use)] + row * bytes;
    const char* from = source.Vectors(values) + uint64_t{own} * bytes;
    Barrier& filled = block.stored_ring.AwaitEmpty(use);
    if (lane == 0) filled.ArriveAndExpect(kStoredRows * bytes);
    __syncwarp();
    if (lane * rows >= kStoredRows) continue;
    once ? StreamBytes(to, from, rows * bytes, filled) : SendBytes(to, from, rows * bytes, filled);
  }
}

// Widens eight rows of half of a use's pieces, with the tail in the second half. Four lanes take a
// row of a piece. Columns past the vectors' end become zeros.
template <typename S>
__device__ __forceinline__ void Widen(const Rows<S>& own, int half, uint32_t use, int32_t bytes) {
  constexpr int kOwnPieces = kPieces / 2;
  constexpr int kAhead = 2;  // Reads in flight. The tensor cores keep shared memory busy.
  Block<S>& block = own.block;
  // Reading it here keeps the compiler from hoisting, and then spilling, all that depends on it.
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  const uint32_t row = own.warp * kStoredRows + lane / 4;
  const int32_t column = half * kOwnPieces * kSwizzleElements + lane % 4 * 16;
  const char* from = block.stored[block.stored_ring.StageOf(use)] + row * bytes + column;
  uint4 chunks[kAhead];
  const auto read = [&](int piece) {
    const int byte = piece * kSwizzleElements;
    chunks[piece % kAhead] =
        byte < bytes - column ? *reinterpret_cast<const uint4*>(from + byte) : uint4{};
  };
  const auto write = [](uint32_t to, uint32_t low, uint32_t high) {
    const uint2 early = cuda::WidenToF16<S::kStored, false>(low);
    const uint2 late = cuda::WidenToF16<S::kStored, false>(high);
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(early.x), "r"(early.y),
                 "r"(late.x), "r"(late.y)
                 : "memory");
  };
  const bool tail = half == 1 && bytes > kValueDim;
  const uint32_t to = SharedAddress(block.Buffer(use)) + half * kOwnPieces * kPieceBytes +
                      row * kPieceRowBytes + (lane % 4 * 2 ^ lane / 4) * 16;
  block.stored_ring.AwaitFull(use);
#pragma unroll
  for (int piece = 0; piece < kAhead; ++piece) read(piece);
  Barrier& filled = block.AwaitEmpty(use);
#pragma unroll
  for (int piece = 0; piece <= kOwnPieces; ++piece) {
    if (piece == kOwnPieces && !tail) break;
    const uint4 chunk = chunks[piece % kAhead];
    write(to + piece * kPieceBytes, chunk.x, chunk.y);
    write((to ^ 16) + piece * kPieceBytes, chunk.z, chunk.w);
    const int next = piece + kAhead;
    if (next < kOwnPieces || (next == kOwnPieces && tail)) read(next);
  }
  block.stored_ring.Release(use);
  filled.Arrive();
}

}  // namespace attnd::hopper::wide
