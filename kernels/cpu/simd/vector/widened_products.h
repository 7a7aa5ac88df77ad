// Decode's arithmetic in f32: K and V are widened in registers. vector_decode.h says what it gives.
//
// Beyond what vector_elements.h asks, `Isa` gives InRegister, which returns its argument and keeps
// the compiler from loading it again for each use.
#pragma once

#include <cstdint>

#include "kernels/cpu/simd/vector/vector_elements.h"

namespace attnd::cpu {

template <typename Isa>
struct WidenedProducts {
  using Floats = typename Isa::Floats;
  using Elements = VectorElements<Isa>;
  static constexpr bool kBf16Queries = false;

  template <DType Type, int Rows>
  class Queries {
   public:
    Queries(const Panel& panel, int /*chunks*/)
        : vectors_(reinterpret_cast<const Floats*>(panel.queries)) {}

    template <int Keys>
    ATTND_SHARED void Score(const char* const* keys, int64_t at, int64_t chunk,
                            Floats* sums) const {
      typename Elements::Chunk chunks[Keys];
#pragma GCC unroll 4
      for (int i = 0; i < Keys; ++i) chunks[i] = Elements::template Load<Type>(keys[i] + at);
#pragma GCC unroll 8
      for (int j = 0; j < 2 * Rows; ++j) {
        const int row = j % Rows;
        const Floats query = Isa::InRegister(vectors_[2 * (chunk * Rows + row) + j / Rows]);
#pragma GCC unroll 4
        for (int i = 0; i < Keys; ++i) {
          sums[i * Rows + row] += (j < Rows ? chunks[i].first : chunks[i].second) * query;
        }
      }
    }

   private:
    const Floats* vectors_;
  };

  template <DType Type, int Rows>
  class Probabilities {
   public:
    static constexpr int kKeys = 1;

    Probabilities(const Panel& panel, int /*keys*/) : floats_(panel.scores) {}

    ATTND_SHARED void Add(StoredRows values, int64_t key, int64_t at,
                          Floats (&sums)[Rows][2]) const {
      const auto chunk = Elements::template Load<Type>(values.rows[key] + at);
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        sums[row][0] += floats_[key * Rows + row] * chunk.first;
        sums[row][1] += floats_[key * Rows + row] * chunk.second;
      }
    }

    ATTND_SHARED static Floats Half(const Floats (&sums)[2], int half) { return sums[half]; }

   private:
    const float* floats_;
  };
};

}  // namespace attnd::cpu
