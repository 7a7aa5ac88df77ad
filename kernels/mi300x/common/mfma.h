// Products on the matrix cores, and the LDS layouts that feed them.
//
// Every product is D += A · Bᵀ on blocks of 16 by 16. Lane i of each group gives row i of A and of
// B, and the four groups divide the sum between them. Lane j of group g gets D[4g to 4g + 3][j]. So
// a lane's D is, as it lies, its share of a B whose sum runs over those rows.
//
// LDS has 32 banks of 4 bytes and serves eight lanes' chunks at a time, so those must differ in
// their position mod 8. For a store they are eight neighbours. For a load they are lanes 0 to 3 of
// one group with lanes 4 to 7 of the next, and so on.
#pragma once

#include "kernels/mi300x/common/elements.h"

namespace attnd::mi300x {

inline constexpr int kBlock = 16;

// Sums over 16 elements: four from each group.
template <typename T>
ATTND_DEVICE Floats Mfma(Four<T> a, Four<T> b, Floats sums) {
  if constexpr (std::is_same_v<T, Half>) {
    return __builtin_amdgcn_mfma_f32_16x16x16f16(BitCast<Halves>(a), BitCast<Halves>(b), sums, 0, 0,
                                                 0);
  } else if constexpr (std::is_same_v<T, BFloat>) {
    using Shorts = int16_t __attribute__((vector_size(8)));
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(BitCast<Shorts>(a), BitCast<Shorts>(b), sums,
                                                     0, 0, 0);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums = __builtin_amdgcn_mfma_f32_16x16x4f32(BitCast<Floats>(a)[i], BitCast<Floats>(b)[i],
                                                  sums, 0, 0, 0);
    }
    return sums;
  }
}

template <typename T>
inline constexpr int kFoursInChunk = kInChunk<T> / 4;

template <typename T>
ATTND_DEVICE Four<T> FourOf(Chunk chunk, int index) {
  if constexpr (sizeof(T) == 4) {
    return chunk;
  } else {
    return HalfChunk{chunk[2 * index], chunk[2 * index + 1]};
  }
}

// Sums over a span: 64 bytes of a row, of which each group has one chunk.
template <typename T>
ATTND_DEVICE Floats MfmaSpan(Chunk a, Chunk b, Floats sums) {
#pragma unroll
  for (int i = 0; i < kFoursInChunk<T>; ++i) sums = Mfma<T>(FourOf<T>(a, i), FourOf<T>(b, i), sums);
  return sums;
}

// Calls use(i, get(i)) for each i below `Count`, with the loads some steps ahead. Left to itself, a
// compiler that is short of registers waits for each load from LDS as soon as it has issued it.
template <int Count, typename Get, typename Use>
ATTND_DEVICE void WithLoadsAhead(Get get, Use use) {
  constexpr int kAhead = 2;
  Chunk chunks[Count];
#pragma unroll
  for (int i = 0; i < Count + kAhead; ++i) {
    if (i < Count) chunks[i] = get(i);
    KeepOrder();
    if (i >= kAhead) use(i - kAhead, chunks[i - kAhead]);
    KeepOrder();
  }
}

// An operand whose sum runs along its rows. Each eight chunks are permuted by the row's number.
template <int Rows, int Chunks>
class RowTile {
 public:
  static_assert(Chunks % 8 == 0);

  // Eight neighbouring lanes should put eight neighbouring chunks of one row.
  ATTND_DEVICE void Put(uint32_t row, uint32_t chunk, Chunk data) {
    Store(&chunks_[row][chunk ^ row % 8], data);
  }

  // This lane's share of a span of a block of rows.
  ATTND_DEVICE Chunk Get(int block, int span) const {
    const int own = (span % 2 * 4 + Group()) ^ LaneInGroup() % 8;
    return Load<Chunk>(&chunks_[block * kBlock + LaneInGroup()][span / 2 * 8 + own]);
  }

 private:
  Chunk chunks_[Rows][Chunks];
};

// An operand whose sum runs down its columns. gfx942 has no transposing load, so each four rows are
// transposed on their way in: they become one line, in which a column is a Four.
template <typename T, int Rows, int Chunks>
class ColumnTile {
 public:
  // Puts one chunk of each of rows 4 * line to 4 * line + 3. Lanes should be arranged as for
  // RowTile.
  ATTND_DEVICE void Put(uint32_t line, uint32_t chunk, const Chunk (&rows)[4]) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      Chunk columns = {rows[0][word], rows[1][word], rows[2][word], rows[3][word]};
      if constexpr (sizeof(T) == 2) {
        columns = Chunk{PickBytes(columns[1], columns[0], 0x05040100),
                        PickBytes(columns[3], columns[2], 0x05040100),
                        PickBytes(columns[1], columns[0], 0x07060302),
                        PickBytes(columns[3], columns[2], 0x07060302)};
      }
      Store(&chunks_[line][Permuted(4 * chunk + word)], columns);
    }
  }

  // This lane's share of a block of rows: the columns that lay in its word of the span.
  ATTND_DEVICE Chunk Get(int block, int span) const {
    const uint32_t own = Permuted(span % 2 * kBlock + LaneInGroup());
    return Load<Chunk>(&chunks_[4 * block + Group()][span / 2 * 2 * kBlock + own]);
  }

 private:
  static ATTND_DEVICE uint32_t Permuted(uint32_t position) { return position ^ position / 8 % 4; }

  Chunk chunks_[Rows / 4][4 * Chunks];
};

}  // namespace attnd::mi300x
