// Decode's arithmetic for bf16 queries with VDPBF16PS, which halves the multiplications and widens
// nothing. Probabilities are rounded to bf16, as in prefill. It needs AVX-512 BF16 and VBMI.
#include <bit>

#include <immintrin.h>

#include "kernels/api/problem.h"
#include "kernels/cpu/simd/vector/vector_decode.h"
#include "kernels/cpu/x86/bf16_dots.h"
#include "kernels/cpu/x86/micro_kernels.h"

namespace attnd::x86 {
namespace {

struct PairIsa {
  static constexpr int kLanes = 16;
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
};

using Floats = PairIsa::Floats;
using Pairs = PairIsa::Ints;
constexpr int kLanes = PairIsa::kLanes;
constexpr int kChunk = 2 * kLanes;

// Elements that a permutation or a look-up reads as a vector, or as two.
template <typename Element, int Vectors = 1>
struct Table {
  template <typename Make>
  constexpr explicit Table(Make make) {
    for (int i = 0; Element & element : elements) element = static_cast<Element>(make(i++));
  }
  ATTND_SHARED __m512i operator[](int index) const {
    return reinterpret_cast<const __m512i*>(elements)[index];
  }

  alignas(__m512i) Element elements[Vectors * sizeof(__m512i) / sizeof(Element)] = {};
};

// The bf16 of a code's magnitude, by its low seven bits. For int8 they are those of the absolute
// value, so 0 stands for 128.
template <DType Type>
constexpr uint32_t MagnitudeOf(int bits) {
  float value = bits == 0 ? 128 : static_cast<float>(bits);
  if constexpr (Type == DType::kFp8) {
    if (bits == 0x7f) return 0x7fc0;
    const int steps = bits < 8 ? bits : (8 + bits % 8) << (bits / 8 - 1);
    value = static_cast<float>(steps) * 0x1p-9F / cpu::kFp8Unit;
  }
  return std::bit_cast<uint32_t>(value) >> 16;
}

// These give the code, among two rows' chunks, that becomes element i of one of two vectors. For
// keys, a vector is a key, and a pair is a lane of both halves of its chunk. For values, a vector
// is a half of the chunk, and a pair is a lane of both values.
constexpr int KeyOrder(int vector, int i) { return vector * kChunk + i % 2 * kLanes + i / 2; }
constexpr int ValueOrder(int vector, int i) { return i % 2 * kChunk + vector * kLanes + i / 2; }

struct TwoVectors {
  Pairs vectors[2];
};

// Every fp8 and int8 code is exact in bf16, and its two bytes are looked up apart.
template <DType Type, auto Order>
ATTND_SHARED TwoVectors FromCodes(const char* a, const char* b) {
  static constexpr Table<uint8_t, 2> kLow([](int i) { return MagnitudeOf<Type>(i); });
  static constexpr Table<uint8_t, 2> kHigh([](int i) { return MagnitudeOf<Type>(i) >> 8; });
  // Unpacking takes the first or the second half of every 16 bytes.
  static constexpr Table<uint8_t> kOrder(
      [](int i) { return Order(i / 8 % 2, i / 16 * 8 + i % 8); });
  const auto half = [](const char* from) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  };
  const __m512i both = _mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(half(a)), half(b), 1);
  const __m512i codes = _mm512_maskz_permutexvar_epi8(~0ULL, kOrder[0], both);
  const __m512i index = Type == DType::kInt8 ? _mm512_abs_epi8(codes) : codes;
  const __mmask64 counts = Type == DType::kInt8 ? _mm512_test_epi8_mask(codes, codes) : ~0ULL;
  const __m512i low = _mm512_permutex2var_epi8(kLow[0], index, kLow[1]);
  const __m512i high = _mm512_maskz_permutex2var_epi8(counts, kHigh[0], index, kHigh[1]) |
                       (codes & _mm512_set1_epi8(-128));
  return {reinterpret_cast<Pairs>(_mm512_unpacklo_epi8(low, high)),
          reinterpret_cast<Pairs>(_mm512_unpackhi_epi8(low, high))};
}

template <DType Type>
ATTND_SHARED TwoVectors LoadKeys(const char* a, const char* b) {
  if constexpr (Type != DType::kBF16) return FromCodes<Type, KeyOrder>(a, b);
  return {reinterpret_cast<Pairs>(_mm512_loadu_si512(a)),
          reinterpret_cast<Pairs>(_mm512_loadu_si512(b))};
}

template <DType Type>
ATTND_SHARED TwoVectors LoadValues(const char* a, const char* b) {
  if constexpr (Type != DType::kBF16) return FromCodes<Type, ValueOrder>(a, b);
  const __m512i first = _mm512_loadu_si512(a);
  const __m512i second = _mm512_loadu_si512(b);
  return {reinterpret_cast<Pairs>(_mm512_unpacklo_epi16(first, second)),
          reinterpret_cast<Pairs>(_mm512_unpackhi_epi16(first, second))};
}

// The partner of an odd tile's last value.
constexpr char kZeros[kMaxHeadDim * SizeOf(DType::kBF16)] = {};

struct PairProducts {
  using Dots = Bf16Dots<PairProducts>;
  static constexpr bool kBf16Queries = true;

  template <DType Type, int Rows>
  class Queries {
   public:
    ATTND_SHARED Queries(const cpu::Panel& panel, int chunks) {
      const auto* halves = reinterpret_cast<const Pairs*>(panel.queries);
      for (int i = 0; i < chunks * Rows; ++i, halves += 2) {
        pairs_[i] = ((halves[0] >> 16) & 0xffff) | halves[1];
      }
    }

    template <int Keys>
    ATTND_SHARED void Score(const char* const* keys, int64_t at, int64_t chunk,
                            Floats* sums) const {
#pragma GCC unroll 2
      for (int key = 0; key < Keys; key += 2) {
        const TwoVectors two = LoadKeys<Type>(keys[key] + at, keys[key + 1] + at);
#pragma GCC unroll 8
        for (int i = 0; i < 2 * Rows; ++i) {
          Dots::Add(sums[key * Rows + i], two.vectors[i / Rows], pairs_[chunk * Rows + i % Rows]);
        }
      }
    }

   private:
    Pairs pairs_[kMaxHeadDim / kChunk * Rows];
  };

  template <DType Type, int Rows>
  class Probabilities {
   public:
    static constexpr int kKeys = 2;

    ATTND_SHARED Probabilities(const cpu::Panel& panel, int keys) {
      static constexpr Table<uint16_t> kOrder(
          [](int i) { return (i / (2 * Rows) * 2 + i % 2) * Rows + i / 2 % Rows; });
      const auto* lines = reinterpret_cast<const Floats*>(panel.scores);
      for (int i = 0; i * kChunk < keys * Rows; ++i, lines += 2) {
        const auto rounded = reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(lines[1], lines[0]));
        _mm512_store_si512(pairs_ + i * kLanes, _mm512_permutexvar_epi16(kOrder[0], rounded));
      }
    }

    ATTND_SHARED void Add(cpu::StoredRows values, int64_t key, int64_t at,
                          Floats (&sums)[Rows][2]) const {
      const char* second = key + 1 < values.count ? values.rows[key + 1] : kZeros;
      const TwoVectors two = LoadValues<Type>(values.rows[key] + at, second + at);
#pragma GCC unroll 8
      for (int i = 0; i < 2 * Rows; ++i) {
        Dots::Add(sums[i / 2][i % 2], two.vectors[i % 2], Pairs{} + pairs_[key / 2 * Rows + i / 2]);
      }
    }

    // In bf16, the sums are in the order that unpacking gives.
    ATTND_SHARED static Floats Half(const Floats (&sums)[2], int half) {
      if constexpr (Type != DType::kBF16) return sums[half];
      return half == 0 ? _mm512_shuffle_ps(sums[0], sums[1], 0x88)
                       : _mm512_shuffle_ps(sums[0], sums[1], 0xdd);
    }

   private:
    alignas(Pairs) int32_t pairs_[cpu::kMostStoredRows / 2 * Rows];  // [key / 2][row]
  };
};

}  // namespace

cpu::DecodeProducts Avx512Bf16DecodeProducts() {
  using Decode = cpu::VectorDecode<PairIsa, PairProducts>;
  return {.name = "x86-avx512-bf16", .score = Decode::Score, .accumulate = Decode::Accumulate};
}

}  // namespace attnd::x86
