// A tile of K and V in LDS, and attention's two products over it.
//
// Both are transposed: scores = K · Qᵀ and output = Vᵀ · probabilitiesᵀ. A lane then holds one
// query row throughout, so softmax needs one maximum and one sum a lane, and the probabilities go
// from one product into the next without leaving their registers.
#pragma once

#include "kernels/mi300x/common/mfma.h"

namespace attnd::mi300x {

// `Dim` columns of as many keys as give each thread one chunk of four. That is 32 KiB, so two
// workgroups share a compute unit and one multiplies while the other waits.
template <typename T, int Dim>
struct KeyTiles {
  using Element = T;
  static constexpr int kDim = Dim;
  static constexpr int kChunks = Dim / kInChunk<T>;
  static constexpr int kSpans = kChunks / 4;
  static constexpr int kKeys = 4 * kThreads / kChunks;
  static constexpr int kKeyBlocks = kKeys / kBlock;

  // The keys and the chunk that this thread loads.
  static ATTND_DEVICE int FirstKey() { return threadIdx.x / kChunks * 4; }
  static ATTND_DEVICE int FirstColumn() { return threadIdx.x % kChunks * kInChunk<T>; }

  ATTND_DEVICE void PutKeys(const Chunk (&chunks)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) keys.Put(FirstKey() + i, threadIdx.x % kChunks, chunks[i]);
  }

  ATTND_DEVICE void PutValues(const Chunk (&chunks)[4]) {
    values.Put(threadIdx.x / kChunks, threadIdx.x % kChunks, chunks);
  }

  RowTile<kKeys, kChunks> keys;
  ColumnTile<T, kKeys, kChunks> values;
};

// This lane's share of a row of q.
template <typename Tiles>
struct Query {
  using T = typename Tiles::Element;

  // Columns from `count` on are zeros. Unless `Ragged`, the row is whole aligned chunks.
  template <bool Ragged>
  ATTND_DEVICE void Read(const T* row, int count) {
#pragma unroll
    for (int span = 0; span < Tiles::kSpans; ++span) {
      const int column = (4 * span + Group()) * kInChunk<T>;
      if constexpr (Ragged) {
        spans[span] = LoadPadded<Chunk>(row + column, count - column);
      } else {
        spans[span] = column < count ? Load<Chunk>(row + column) : Chunk{};
      }
    }
  }

  Chunk spans[Tiles::kSpans];
};

// This lane's share of a row's scores: four keys of each block.
template <int Blocks>
struct Scores {
  // Score n is of the key that lies this far after the lane's first.
  static ATTND_DEVICE int OffsetOf(int n) { return n / 4 * kBlock + n % 4; }

  // Replaces score n with change(score, n).
  template <typename Change>
  ATTND_DEVICE void Map(Change change) {
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) blocks[block][i] = change(blocks[block][i], 4 * block + i);
    }
  }

  Floats blocks[Blocks];
};

template <typename T, int Blocks>
struct Probabilities {
  Four<T> blocks[Blocks];
};

// This lane's share of a row's weighted sum of values: one chunk's columns of each span.
template <typename Tiles>
struct Output {
  using T = typename Tiles::Element;
  static constexpr int kFours = kFoursInChunk<T>;
  static constexpr int kBlocks = Tiles::kSpans * kFours;

  ATTND_DEVICE void Scale(float factor) {
#pragma unroll
    for (Floats& block : blocks) block *= factor;
  }

  // Calls take(column, the values of four columns from there).
  template <typename Take>
  ATTND_DEVICE void ForEachFour(Take take) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int span = block / kFours;
      Floats values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int in_chunk = block % kFours * 4 + i;
        values[i] = blocks[span * kFours + in_chunk % kFours][in_chunk / kFours];
      }
      take((4 * span + Group()) * kInChunk<T> + block % kFours * 4, values);
    }
  }

  Floats blocks[kBlocks];
};

// Adds q.k over the key blocks from `first` on. A lane's `Rows` rows share each load.
template <typename Tiles, int Rows, int Blocks>
ATTND_DEVICE void Dot(Scores<Blocks> (&scores)[Rows], const Query<Tiles> (&queries)[Rows],
                      const Tiles& tiles, int first = 0) {
  using T = typename Tiles::Element;
  const auto get = [&](int step) { return tiles.keys.Get(first + step % Blocks, step / Blocks); };
  WithLoadsAhead<Tiles::kSpans * Blocks>(get, [&](int step, Chunk keys) {
#pragma unroll
    for (int i = 0; i < Rows * kFoursInChunk<T>; ++i) {
      const int row = i % Rows;
      const int four = i / Rows;
      Floats& sums = scores[row].blocks[step % Blocks];
      sums =
          Mfma<T>(FourOf<T>(keys, four), FourOf<T>(queries[row].spans[step / Blocks], four), sums);
    }
  });
}

// Adds the weighted values of the key blocks from `first` on.
template <typename Tiles, typename T, int Rows, int Blocks>
ATTND_DEVICE void Accumulate(Output<Tiles> (&outputs)[Rows],
                             const Probabilities<T, Blocks> (&probabilities)[Rows],
                             const Tiles& tiles, int first = 0) {
  constexpr int kSpans = Tiles::kSpans;
  const auto get = [&](int step) { return tiles.values.Get(first + step / kSpans, step % kSpans); };
  WithLoadsAhead<Blocks * kSpans>(get, [&](int step, Chunk values) {
#pragma unroll
    for (int i = 0; i < Rows * kFoursInChunk<T>; ++i) {
      const int row = i % Rows;
      const int four = i / Rows;
      Floats& sums = outputs[row].blocks[step % kSpans * kFoursInChunk<T> + four];
      sums = Mfma<T>(FourOf<T>(values, four), probabilities[row].blocks[step / kSpans], sums);
    }
  });
}

}  // namespace attnd::mi300x
