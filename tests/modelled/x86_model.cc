#include "tests/modelled/x86_model.h"

#include <cstdlib>
#include <cstring>

#include "tests/modelled/avx512_model.h"
// The kernels come after the model of their intrinsics.
#include "kernels/cpu/simd/vector/vector_products.h"
#include "kernels/cpu/x86/amx.h"
#include "kernels/cpu/x86/avx512_dots.h"

namespace attnd::test {
namespace {

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using x86::TileDot;
using x86::model::ByHalves;

// The even and the odd bytes of some groups, each widened to 16 bits.
struct Bytes {
  __m256i even;
  __m256i odd;
};

template <bool Signed>
ATTND_SHARED Bytes Spread(__m256i groups) {
  const auto upper = [](__m256i x) {
    return Signed ? _mm256_srai_epi16(x, 8) : _mm256_srli_epi16(x, 8);
  };
  return {upper(_mm256_slli_epi16(groups, 8)), upper(groups)};
}

// Adds each lane's four products to its sum, which wraps.
ATTND_SHARED __m256i AddBytes(__m256i sums, Bytes a, Bytes b) {
  return _mm256_add_epi32(
      sums, _mm256_add_epi32(_mm256_madd_epi16(a.even, b.even), _mm256_madd_epi16(a.odd, b.odd)));
}

// Denormals count as 0.
ATTND_SHARED __m256 Bf16At(__m256i groups, int index) {
  const __m256i bits = _mm256_slli_epi32(_mm256_srli_epi32(groups, 16 * index), 16);
  const __m256i tiny = _mm256_cmpeq_epi32(bits & _mm256_set1_epi32(0x7f800000), __m256i{});
  return _mm256_castsi256_ps(_mm256_andnot_si256(tiny, bits));
}

struct Dots {
  using Sums = Ints;

  // Not inlined, which keeps the unrolled register tile quick to compile.
  __attribute__((noinline)) static void Add(Ints& sums, const Ints& unsigned_bytes,
                                            const Ints& signed_bytes) {
    const auto add = [](__m256i sum, __m256i a, __m256i b) {
      return AddBytes(sum, Spread<false>(a), Spread<true>(b));
    };
    sums = ByHalves<Ints>(add, reinterpret_cast<__m512i>(sums),
                          reinterpret_cast<__m512i>(unsigned_bytes),
                          reinterpret_cast<__m512i>(signed_bytes));
  }
};

struct PairDots {
  using Sums = Floats;

  // The second element of a pair is added first.
  __attribute__((noinline)) static void Add(Floats& sums, const Ints& left, const Ints& right) {
    const auto add = [](__m256 sum, __m256i a, __m256i b) {
      for (const int index : {1, 0}) sum = _mm256_fmadd_ps(Bf16At(a, index), Bf16At(b, index), sum);
      return sum;
    };
    sums = ByHalves<Floats>(add, sums, reinterpret_cast<__m512i>(left),
                            reinterpret_cast<__m512i>(right));
  }
};

constexpr int kTileRows = 16;
using Tile = __m256i[kTileRows][2];

thread_local Tile tiles[8];
thread_local bool configured = false;

// The hardware faults on a tile that is not configured.
Tile& TileAt(int index) {
  if (!configured) std::abort();
  return tiles[index];
}

// Group k of each of `left`'s rows meets row k of `right`. `spread` makes operands of groups.
template <typename SpreadLeft, typename SpreadRight, typename Add>
void AddProduct(Tile& sums, const Tile& left, const Tile& right, SpreadLeft spread_left,
                SpreadRight spread_right, Add add) {
  for (int k = 0; k < kTileRows; ++k) {
    const auto low = spread_right(right[k][0]);
    const auto high = spread_right(right[k][1]);
    for (int row = 0; row < kTileRows; ++row) {
      int32_t group = 0;
      std::memcpy(&group, reinterpret_cast<const char*>(left[row]) + k * sizeof(group),
                  sizeof(group));
      const auto factor = spread_left(_mm256_set1_epi32(group));
      sums[row][0] = add(sums[row][0], factor, low);
      sums[row][1] = add(sums[row][1], factor, high);
    }
  }
}

template <TileDot Kind>
__attribute__((noinline)) void AddTileProduct(Tile& sums, const Tile& left, const Tile& right) {
  if constexpr (Kind == TileDot::kBf16) {
    for (const int index : {0, 1}) {
      const auto spread = [=](__m256i groups) { return Bf16At(groups, index); };
      AddProduct(sums, left, right, spread, spread, [](__m256i sum, __m256 a, __m256 b) {
        return _mm256_castps_si256(_mm256_fmadd_ps(a, b, _mm256_castsi256_ps(sum)));
      });
    }
  } else {
    AddProduct(
        sums, left, right, [](__m256i x) { return Spread < Kind == TileDot::kSigned > (x); },
        [](__m256i x) { return Spread<true>(x); },
        [](__m256i sum, Bytes a, Bytes b) { return AddBytes(sum, a, b); });
  }
}

struct Tiles {
  static void Configure() {
    configured = true;
    std::memset(tiles, 0, sizeof(tiles));
  }
  static void Release() { configured = false; }

  template <int Index>
  static void Zero() {
    std::memset(TileAt(Index), 0, sizeof(Tile));
  }

  template <int Index>
  static void Load(const void* from, int64_t pitch) {
    Tile& tile = TileAt(Index);
    for (int row = 0; row < kTileRows; ++row) {
      std::memcpy(tile[row], static_cast<const char*>(from) + row * pitch, sizeof(tile[row]));
    }
  }

  template <int Index>
  static void Store(void* to, int64_t pitch) {
    const Tile& tile = TileAt(Index);
    for (int row = 0; row < kTileRows; ++row) {
      std::memcpy(static_cast<char*>(to) + row * pitch, tile[row], sizeof(tile[row]));
    }
  }

  template <TileDot Kind, int Sums, int Left, int Right>
  static void Dot() {
    AddTileProduct<Kind>(TileAt(Sums), TileAt(Left), TileAt(Right));
  }
};

// What cpu::VectorProducts needs. Its strip is short, since each length is compiled apart.
struct Wide {
  static constexpr int kLanes = 16;
  static constexpr int kStrip = 2;
  using Floats = test::Floats;
  using Ints = test::Ints;
  using Halves = uint16_t __attribute__((vector_size(32)));
  using Shorts = int16_t __attribute__((vector_size(64)));

  static Floats InRegister(Floats x) { return x; }

  static Floats FromF16(Halves halves) {
    return x86::_mm512_maskz_cvtph_ps(0xffff, reinterpret_cast<__m256i>(halves));
  }

  static Halves ToF16(Floats floats) {
    return ByHalves<Halves>(
        [](__m256 half) { return _mm256_cvtps_ph(half, _MM_FROUND_TO_NEAREST_INT); }, floats);
  }
};

}  // namespace

std::array<cpu::DotKernels, 4> ModelledDotKernels() {
  return {x86::AmxInt8Table<Tiles>("modelled-amx-int8"),
          x86::AmxBf16Table<Tiles>("modelled-amx-bf16"), x86::VnniTable<Dots>("modelled-vnni-int8"),
          x86::Avx512Bf16Table<PairDots>("modelled-avx512-bf16")};
}

cpu::ProductKernels ModelledProducts() { return cpu::VectorProducts<Wide>::Table(); }

}  // namespace attnd::test
