// Decode's two products, which read K and V where they lie and widen them in registers.
//
// A panel's rows share each load. Both products keep one sum for each lane of a vector, which is
// enough to hide the latency of a multiply-add and leaves half of the registers for operands.
//
// Beyond what vector_elements.h asks, `Isa` gives InRegister, which returns its argument and keeps
// the compiler from loading it again for each use.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cpu/simd/vector/vector_elements.h"

namespace attnd::cpu {

template <typename Isa>
class VectorDecode {
 public:
  static void Score(const Panel& panel, StoredRows keys, float scale, Upcoming lines) {
    WithShape(panel, kLanes, keys.type,
              [&]<DType Type, int Rows>() { ScoreAs<Type, Rows>(panel, keys, scale, lines); });
  }

  static void Accumulate(const Panel& panel, StoredRows values, Upcoming lines) {
    WithShape(panel, kLanes, values.type,
              [&]<DType Type, int Rows>() { AccumulateAs<Type, Rows>(panel, values, lines); });
  }

  // Takes a line from each quarter of the rows in turn. Memory serves several streams faster than
  // one, and each fastest when it is read in order.
  static void ListLines(const char* const* rows, int count, int row_lines, const char** lines) {
    using Four = uintptr_t __attribute__((vector_size(4 * sizeof(uintptr_t))));
    const int quarter = count / 4;
    for (int row = 0; row < quarter; ++row) {
      const auto at = [&](int i) { return reinterpret_cast<uintptr_t>(rows[i * quarter + row]); };
      Four four = {at(0), at(1), at(2), at(3)};
      for (int line = 0; line < row_lines; ++line, lines += 4, four += kCacheLine) {
        std::memcpy(static_cast<void*>(lines), &four, sizeof(four));
      }
    }
  }

 private:
  using Floats = typename Isa::Floats;
  using Math = VectorMath<Isa>;
  using Elements = VectorElements<Isa>;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kChunk = Elements::kChunk;

  class Prefetcher {
   public:
    explicit Prefetcher(Upcoming lines) : lines_(lines) {}

    // Prefetches as many cache lines as are due after reading Bytes more bytes.
    template <int Bytes>
    ATTND_SHARED void Advance() {
      if constexpr (Bytes < kCacheLine) {
        __builtin_prefetch(lines_[odd_bytes_ / kCacheLine], 0, kIntoL2);
        odd_bytes_ += Bytes;
      } else {
#pragma GCC unroll 32
        for (int i = 0; i < Bytes / kCacheLine; ++i) __builtin_prefetch(*lines_++, 0, kIntoL2);
      }
    }

   private:
    Upcoming lines_;
    uint64_t odd_bytes_ = 0;
  };

  // Adds neighbouring runs of Unit lanes. In each Span lanes, a's sums come first and then b's.
  template <int Unit, int Span>
  ATTND_SHARED static Floats AddPairs(Floats a, Floats b) {
    constexpr auto kEven = [](int i) {
      const int within = i % (Span / 2);
      return i % Span / (Span / 2) * kLanes + i / Span * Span + within + within / Unit * Unit;
    };
    return Math::Shuffle(a, b, kEven) +
           Math::Shuffle(a, b, [](int i) { return decltype(kEven)()(i) + Unit; });
  }

  // With Count = kLanes, lane i of the result is the total of sums[i]'s lanes.
  template <int Count>
  ATTND_SHARED static Floats Totals(const Floats* sums) {
    if constexpr (Count == 1) {
      return sums[0];
    } else {
      // Shuffles are cheapest within four lanes, or of whole fours.
      return AddPairs<(Count <= 4 ? 1 : 4), (Count <= 4 ? 4 : kLanes)>(
          Totals<Count / 2>(sums), Totals<Count / 2>(sums + Count / 2));
    }
  }

  // Adds one chunk's products to sums[key][row], for a line's keys.
  template <DType Type, int Rows>
  ATTND_SHARED static void ScoreChunk(const char* const* keys, int64_t at, const Floats* queries,
                                      Floats* sums) {
    constexpr int kGroup = kLanes / kDecodePanelRows;  // Keys that are in registers at once.
#pragma GCC unroll 4
    for (int first = 0; first < kLanes / Rows; first += kGroup) {
      typename Elements::Chunk chunks[kGroup];
#pragma GCC unroll 4
      for (int i = 0; i < kGroup; ++i) {
        chunks[i] = Elements::template Load<Type>(keys[first + i] + at);
      }
#pragma GCC unroll 8
      for (int j = 0; j < 2 * Rows; ++j) {
        const int row = j % Rows;
        const Floats query = Isa::InRegister(queries[2 * row + j / Rows]);
#pragma GCC unroll 4
        for (int i = 0; i < kGroup; ++i) {
          sums[(first + i) * Rows + row] += (j < Rows ? chunks[i].first : chunks[i].second) * query;
        }
      }
    }
  }

  template <DType Type, int Rows>
  [[gnu::noinline]] static void ScoreAs(const Panel& panel, StoredRows keys, float scale,
                                        Upcoming lines) {
    constexpr int kKeys = kLanes / Rows;
    constexpr int64_t kChunkBytes = kChunk * SizeOf(Type);
    const int64_t last = int64_t{keys.dim - kChunk} * SizeOf(Type);
    auto* scores = reinterpret_cast<Floats*>(panel.scores);
    Prefetcher prefetcher(lines);
    for (int first = 0; first < keys.count; first += kKeys) {
      const auto* queries = reinterpret_cast<const Floats*>(panel.queries);
      Floats sums[kLanes] = {};
      for (int64_t at = 0; at < last; at += kChunkBytes, queries += 2 * Rows) {
        prefetcher.template Advance<kKeys * kChunkBytes>();
        ScoreChunk<Type, Rows>(keys.rows + first, at, queries, sums);
      }
      prefetcher.template Advance<kKeys * kChunkBytes>();
      ScoreChunk<Type, Rows>(keys.rows + first, last, queries, sums);
      *scores++ = Totals<kLanes>(sums) * scale;
    }
  }

  // Adds Chunks chunks of every value, starting `at` bytes into it, to `output`. A tile's sum
  // starts from zero, so rounding errors grow with the tiles and not with the keys.
  template <DType Type, int Rows, int Chunks>
  ATTND_SHARED static void AccumulateChunks(const Panel& panel, StoredRows values, int64_t at,
                                            Floats* output, Prefetcher& prefetcher) {
    constexpr int kChunkBytes = kChunk * SizeOf(Type);
    constexpr int kStep = 4;
    Floats sums[Chunks][Rows][2] = {};
    const auto add = [&](int64_t key) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int i = 0; i < Chunks; ++i) {
        const auto chunk = Elements::template Load<Type>(values.rows[key] + at + i * kChunkBytes);
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          sums[i][row][0] += panel.scores[key * Rows + row] * chunk.first;
          sums[i][row][1] += panel.scores[key * Rows + row] * chunk.second;
        }
      }
    };
    int64_t key = 0;
    for (; key + kStep <= values.count; key += kStep) {
      prefetcher.template Advance<kStep * Chunks * kChunkBytes>();
#pragma GCC unroll 4
      for (int i = 0; i < kStep; ++i) add(key + i);
    }
    for (; key < values.count; ++key) add(key);
#pragma GCC unroll 32
    for (int i = 0; i < Chunks * Rows * 2; ++i) {
      output[i] = output[i] * panel.decay[i / 2 % Rows] + sums[i / 2 / Rows][i / 2 % Rows][i % 2];
    }
  }

  template <DType Type, int Rows>
  static void AccumulateAs(const Panel& panel, StoredRows values, Upcoming lines) {
    constexpr int kFit = kLanes / Rows / 2;
    constexpr int kChunks = kFit < 1 ? 1 : (kFit > 4 ? 4 : kFit);
    constexpr int64_t kSize = SizeOf(Type);
    const int wide = values.dim / (kChunks * kChunk);
    auto* output = reinterpret_cast<Floats*>(panel.output);
    Prefetcher prefetcher(lines);
    int d = 0;
    for (int pass = 0; pass < wide; ++pass, d += kChunks * kChunk, output += kChunks * Rows * 2) {
      AccumulateChunks<Type, Rows, kChunks>(panel, values, d * kSize, output, prefetcher);
    }
    for (; d < values.dim; d += kChunk, output += Rows * 2) {
      const int start = d + kChunk < values.dim ? d : values.dim - kChunk;
      AccumulateChunks<Type, Rows, 1>(panel, values, start * kSize, output, prefetcher);
    }
  }
};

}  // namespace attnd::cpu
