// Decode's two products, which read K and V where they lie.
//
// A panel's rows share each load. Both products keep one sum for each lane of a vector, which is
// enough to hide the latency of a multiply-add and leaves half of the registers for operands.
//
// `Isa` is as in vector_math.h. `Products` gives the arithmetic on chunks, which start `at` bytes
// into their rows:
//   kBf16Queries                 Whether it takes no other queries.
//   Queries<Type, Rows>(panel, chunks)
//     .Score<Keys>(keys, at, chunk, sums)   Adds to sums[key][row].
//   Probabilities<Type, Rows>(panel, keys)
//     .Add(values, key, at, sums)           Adds kKeys values to sums[row][2].
//     ::Half(sums[row], half)               Half of those, in the form that StoredRows describes.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cpu/simd/micro_kernels.h"
#include "kernels/cpu/simd/vector/vector_math.h"
#include "kernels/cpu/simd/with_type.h"

namespace attnd::cpu {

template <typename Isa, typename Products>
class VectorDecode {
 public:
  static void Score(const Panel& panel, StoredRows keys, float scale, Upcoming& ahead) {
    WithShape<Products::kBf16Queries>(panel, kLanes, keys.type, [&]<DType Type, int Rows>() {
      ScoreAs<Type, Rows>(panel, keys, scale, ahead);
    });
  }

  static void Accumulate(const Panel& panel, StoredRows values, Upcoming& ahead) {
    WithShape<Products::kBf16Queries>(panel, kLanes, values.type, [&]<DType Type, int Rows>() {
      AccumulateAs<Type, Rows>(panel, values, ahead);
    });
  }

  // Takes a piece from each quarter of the rows in turn. Memory serves several streams faster than
  // one, and each fastest when it is read in order.
  static void ListPieces(const char* const* rows, int count, int row_pieces, const char** pieces) {
    using Four = uintptr_t __attribute__((vector_size(4 * sizeof(uintptr_t))));
    const int quarter = count / 4;
    for (int row = 0; row < quarter; ++row) {
      const auto at = [&](int i) { return reinterpret_cast<uintptr_t>(rows[i * quarter + row]); };
      Four four = {at(0), at(1), at(2), at(3)};
      for (int i = 0; i < row_pieces; ++i, pieces += 4, four += Upcoming::kPieceBytes) {
        std::memcpy(static_cast<void*>(pieces), &four, sizeof(four));
      }
    }
  }

 private:
  using Floats = typename Isa::Floats;
  using Math = VectorMath<Isa>;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kChunk = 2 * kLanes;

  template <int Locality>
  ATTND_SHARED static void Request(const char* const* run) {
#pragma GCC unroll 4
    for (int at = 0; at < Upcoming::kRunBytes; at += kCacheLine) {
      __builtin_prefetch(run[at / Upcoming::kPieceBytes] + at % Upcoming::kPieceBytes, 0, Locality);
    }
  }

  // Prefetches what is due on reading Bytes more bytes. Repeated requests go to L1, since a read
  // from L2 would wait for room beside them.
  template <int Bytes>
  ATTND_SHARED static void Prefetch(Upcoming& upcoming) {
    constexpr int kRuns = (Bytes + Upcoming::kRunBytes - 1) / Upcoming::kRunBytes;
#pragma GCC unroll 2
    for (int i = 0; i < kRuns; ++i) {
      if (!upcoming.Earn(Bytes / kRuns)) continue;
      const char* const* run = upcoming.TakeRun();
      if (upcoming.repeats) {
        Request<kIntoL1>(run);
        Request<kIntoL1>(run - Upcoming::kBehind / 2);
        Request<kIntoL1>(run - Upcoming::kBehind);
      } else {
        Request<kIntoL2>(run);
      }
    }
  }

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

  template <DType Type, int Rows>
  [[gnu::noinline]] static void ScoreAs(const Panel& panel, StoredRows keys, float scale,
                                        Upcoming& ahead) {
    constexpr int kKeys = kLanes / Rows;
    constexpr int kGroup = kLanes / kDecodePanelRows;  // Keys that are in registers at once.
    constexpr int64_t kChunkBytes = kChunk * SizeOf(Type);
    const int chunks = (keys.dim + kChunk - 1) / kChunk;
    const int64_t last = int64_t{keys.dim - kChunk} * SizeOf(Type);
    const typename Products::template Queries<Type, Rows> queries(panel, chunks);
    auto* scores = reinterpret_cast<Floats*>(panel.scores);
    Upcoming upcoming = ahead;
    for (int first = 0; first < keys.count; first += kKeys) {
      Floats sums[kLanes] = {};
      int64_t chunk = 0;
      do {
        const int64_t at = chunk * kChunkBytes < last ? chunk * kChunkBytes : last;
#pragma GCC unroll 4
        for (int key = 0; key < kKeys; key += kGroup) {
          Prefetch<kGroup * kChunkBytes>(upcoming);
          queries.template Score<kGroup>(keys.rows + first + key, at, chunk, sums + key * Rows);
        }
      } while (++chunk < chunks);
      *scores++ = Totals<kLanes>(sums) * scale;
    }
    ahead = upcoming;
  }

  // Adds Chunks chunks of every value, starting `at` bytes into it, to `output`. A tile's sum
  // starts from zero, so rounding errors grow with the tiles and not with the keys.
  template <DType Type, int Rows, int Chunks, typename Probabilities>
  ATTND_SHARED static void AccumulateChunks(const Panel& panel, const Probabilities& probabilities,
                                            StoredRows values, int64_t at, Floats* output,
                                            Upcoming& upcoming) {
    constexpr int kChunkBytes = kChunk * SizeOf(Type);
    Floats sums[Chunks][Rows][2] = {};
    for (int64_t key = 0; key < values.count; key += Probabilities::kKeys) {
      Prefetch<Probabilities::kKeys * Chunks * kChunkBytes>(upcoming);
#pragma GCC unroll 4
      for (int i = 0; i < Chunks; ++i)
        probabilities.Add(values, key, at + i * kChunkBytes, sums[i]);
    }
#pragma GCC unroll 32
    for (int i = 0; i < Chunks * Rows * 2; ++i) {
      output[i] = output[i] * panel.decay[i / 2 % Rows] +
                  Probabilities::Half(sums[i / 2 / Rows][i / 2 % Rows], i % 2);
    }
  }

  template <DType Type, int Rows>
  [[gnu::noinline]] static void AccumulateAs(const Panel& panel, StoredRows values,
                                             Upcoming& ahead) {
    constexpr int kFit = kLanes / Rows / 2;
    constexpr int kChunks = kFit < 1 ? 1 : (kFit > 4 ? 4 : kFit);
    constexpr int64_t kSize = SizeOf(Type);
    const typename Products::template Probabilities<Type, Rows> probabilities(panel, values.count);
    const int wide = values.dim / (kChunks * kChunk);
    auto* output = reinterpret_cast<Floats*>(panel.output);
    Upcoming upcoming = ahead;
    int d = 0;
    for (int pass = 0; pass < wide; ++pass, d += kChunks * kChunk, output += kChunks * Rows * 2) {
      AccumulateChunks<Type, Rows, kChunks>(panel, probabilities, values, d * kSize, output,
                                            upcoming);
    }
    for (; d < values.dim; d += kChunk, output += Rows * 2) {
      const int start = d + kChunk < values.dim ? d : values.dim - kChunk;
      AccumulateChunks<Type, Rows, 1>(panel, probabilities, values, start * kSize, output,
                                      upcoming);
    }
    ahead = upcoming;
  }
};

}  // namespace attnd::cpu
