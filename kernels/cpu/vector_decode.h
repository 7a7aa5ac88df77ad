// Decode's two products, which read K and V where they lie and widen them in registers.
//
// A panel's rows share each load. Both products keep one sum for each lane of a vector, which is
// enough to hide the latency of a multiply-add and leaves half of the registers for operands.
#pragma once

#include <cstdint>

#include "kernels/cpu/vector_elements.h"

namespace attnd::cpu {

template <typename Isa>
class VectorDecode {
 public:
  static void Score(const Panel& panel, StoredRows keys, float scale, Upcoming upcoming) {
    WithShape(panel, keys.type,
              [&]<DType Type, int Rows>() { ScoreAs<Type, Rows>(panel, keys, scale, upcoming); });
  }

  static void Accumulate(const Panel& panel, StoredRows values, Upcoming upcoming) {
    WithShape(panel, values.type,
              [&]<DType Type, int Rows>() { AccumulateAs<Type, Rows>(panel, values, upcoming); });
  }

 private:
  using Floats = typename Isa::Floats;
  using Math = VectorMath<Isa>;
  using Elements = VectorElements<Isa>;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kChunk = Elements::kChunk;

  template <typename Body>
  static void WithShape(const Panel& panel, DType type, Body body) {
    Elements::WithType(type, [&]<DType Type>() {
      if (panel.line_keys == kLanes) return body.template operator()<Type, 1>();
      if (panel.line_keys == kLanes / 2) return body.template operator()<Type, 2>();
      return body.template operator()<Type, kDecodePanelRows>();
    });
  }

  // Asks for the next `rows` upcoming rows. Hardware cannot guess which page comes next.
  ATTND_SHARED static void Prefetch(Upcoming& upcoming, int rows) {
    for (; rows > 0 && upcoming.count > 0; --rows, --upcoming.count) {
      const char* row = *upcoming.rows++;
      const char* end = row + upcoming.bytes;
      for (row -= reinterpret_cast<uintptr_t>(row) % 64; row < end; row += 64) {
        __builtin_prefetch(row, 0, 2);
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
  static void ScoreAs(const Panel& panel, StoredRows keys, float scale, Upcoming upcoming) {
    constexpr int kKeys = kLanes / Rows;
    constexpr int64_t kSize = SizeOf(Type);
    const int64_t last = (keys.dim - kChunk) * kSize;
    auto* scores = reinterpret_cast<Floats*>(panel.scores);
    for (int first = 0; first < keys.count; first += kKeys) {
      Prefetch(upcoming, kKeys);
      const auto* queries = reinterpret_cast<const Floats*>(panel.queries);
      Floats sums[kLanes] = {};
      for (int64_t at = 0; at < last + kChunk * kSize; at += kChunk * kSize, queries += 2 * Rows) {
#pragma GCC unroll 16
        for (int key = 0; key < kKeys; ++key) {
          const auto chunk =
              Elements::template Load<Type>(keys.rows[first + key] + (at < last ? at : last));
#pragma GCC unroll 4
          for (int row = 0; row < Rows; ++row) {
            sums[key * Rows + row] += chunk.first * queries[2 * row];
            sums[key * Rows + row] += chunk.second * queries[2 * row + 1];
          }
        }
      }
      *scores++ = Totals<kLanes>(sums) * scale;
    }
    Prefetch(upcoming, upcoming.count);
  }

  // Adds Chunks chunks of every value, starting `at` bytes into it, to `output`. A tile's sum
  // starts from zero, so rounding errors grow with the tiles and not with the keys.
  template <DType Type, int Rows, int Chunks>
  ATTND_SHARED static void AccumulateChunks(const Panel& panel, StoredRows values, int64_t at,
                                            Floats* output, Upcoming& upcoming, int period) {
    constexpr int64_t kChunkBytes = kChunk * SizeOf(Type);
    Floats sums[Chunks][Rows][2] = {};
    const float* weights = panel.scores;
    for (int first = 0; first < values.count; first += period) {
      Prefetch(upcoming, 1);
      const int end = first + period < values.count ? first + period : values.count;
      for (int key = first; key < end; ++key, weights += Rows) {
#pragma GCC unroll 4
        for (int i = 0; i < Chunks; ++i) {
          const auto chunk = Elements::template Load<Type>(values.rows[key] + at + i * kChunkBytes);
#pragma GCC unroll 4
          for (int row = 0; row < Rows; ++row) {
            sums[i][row][0] += weights[row] * chunk.first;
            sums[i][row][1] += weights[row] * chunk.second;
          }
        }
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < Chunks * Rows * 2; ++i) {
      output[i] = output[i] * panel.decay[i / 2 % Rows] + sums[i / 2 / Rows][i / 2 % Rows][i % 2];
    }
  }

  template <DType Type, int Rows>
  static void AccumulateAs(const Panel& panel, StoredRows values, Upcoming upcoming) {
    constexpr int kFit = kLanes / Rows / 2;
    constexpr int kChunks = kFit < 1 ? 1 : (kFit > 4 ? 4 : kFit);
    constexpr int64_t kSize = SizeOf(Type);
    const int wide = values.dim / (kChunks * kChunk);
    const int passes = wide + (values.dim % (kChunks * kChunk) + kChunk - 1) / kChunk;
    auto* output = reinterpret_cast<Floats*>(panel.output);
    int d = 0;
    for (int pass = 0; pass < wide; ++pass, d += kChunks * kChunk, output += kChunks * Rows * 2) {
      AccumulateChunks<Type, Rows, kChunks>(panel, values, d * kSize, output, upcoming, passes);
    }
    for (; d < values.dim; d += kChunk, output += Rows * 2) {
      const int start = d + kChunk < values.dim ? d : values.dim - kChunk;
      AccumulateChunks<Type, Rows, 1>(panel, values, start * kSize, output, upcoming, passes);
    }
    Prefetch(upcoming, upcoming.count);
  }
};

}  // namespace attnd::cpu
