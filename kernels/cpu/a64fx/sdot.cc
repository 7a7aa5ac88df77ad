// The SDOT forms of cpu::VectorDots. A register tile is 6 or 5 rows by 64 columns.
//
// SDOT has a latency of 9 on two pipes, so 18 sums or more keep both busy. Its indexed form runs at
// half rate, so each row's group is broadcast from memory by LD1RW instead.
#include "kernels/cpu/a64fx/sdot.h"

#include "kernels/cpu/a64fx/sve_math.h"
#include "kernels/cpu/simd/vector/vector_dots.h"

namespace attnd::a64fx::sve {
namespace {

static_assert(__ARM_FEATURE_SVE_BITS == kSdotBits);

// At D = 512 a step's K is 32 KiB, and so is its V. Each stays in the 64 KiB of L1 while the 60
// rows of a band pass over it, in 10 blocks or 12. An item is then 180 rows, within a core's share
// of L2.
constexpr cpu::DotBlocking kBlocking = {.step_keys = 64, .band_rows = 60, .item_bytes = 480 << 10};

template <int Rows>
struct Sdot : cpu::RegisterTiles<Sdot<Rows>> {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  static constexpr int kLanes = cpu::kDotLanes;
  static constexpr bool kInt8 = true;
  static constexpr bool kBiasedRight = false;
  static constexpr bool kUnsignedProbabilities = false;  // A64FX has no product of mixed signs.
  static constexpr int kRows = Rows;
  static constexpr int kVectors = 4;
  static constexpr int kColumns = kVectors * kLanes;
  // The registers that are left for rows, beside the sums and a group of the panel. With 6 rows
  // there are 4, so rows 4 and 5 reuse the registers of rows 0 and 1.
  static constexpr int kHeld = Rows == 6 ? 4 : Rows;

  static Floats Exp(Floats x) { return sve::Exp(svfloat32_t(x)); }

  template <DType Type>
  static Floats Widen(const char* from) {
    if constexpr (Type == DType::kF32) return Load(reinterpret_cast<const float*>(from));
    const svuint32_t halves = svld1uh_u32(All(), reinterpret_cast<const uint16_t*>(from));
    if constexpr (Type == DType::kF16) return svcvt_f32_x(All(), svreinterpret_f16(halves));
    return svreinterpret_f32(svlsl_x(All(), halves, 16));
  }

  // The addition fuses with the product that comes before it.
  static Ints Round(Floats x) {
    const Floats rounder = Floats{} + 0x1.8p23F;
    return reinterpret_cast<Ints>(x + rounder) - reinterpret_cast<Ints>(rounder);
  }

  template <bool Unsigned>
  static void StoreBytes(Ints a, Ints b, Ints c, Ints d, char* to) {
    const auto halves = [](svint32_t first, svint32_t second) {
      return svreinterpret_s8(svuzp1(svreinterpret_s16(first), svreinterpret_s16(second)));
    };
    svst1(All(), reinterpret_cast<int8_t*>(to), svuzp1(halves(a, b), halves(c, d)));
  }

  template <bool Probabilities, typename Finish>
  ATTND_SHARED static void MultiplyTile(const cpu::DotProduct& product, int first, int column,
                                        Finish& finish) {
    const char* right = product.right + column / kColumns * product.panel_pitch;
    const char* const end = right + product.groups * sizeof(Ints[kVectors]);
    const char* left[Rows];
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      left[row] = Opaque(product.left + (first + row) * product.left_pitch);
    }
    Ints sums[Rows][kVectors] = {};
    do {
      AddGroup(left, right, sums);
      right += sizeof(Ints[kVectors]);
    } while (right != end);
#pragma GCC unroll 24
    for (int i = 0; i < Rows * kVectors; ++i) {
      finish(first + i / kVectors, column + i % kVectors * kLanes,
             sums[i / kVectors][i % kVectors]);
    }
  }

  // Makes 4 * Rows products from 4 + Rows loads. With 6 rows it takes all 32 registers, which holds
  // only in this order, so every instruction is volatile.
  ATTND_SHARED static void AddGroup(const char* (&left)[Rows], const char* right,
                                    Ints (&sums)[Rows][kVectors]) {
    const Ints panel[kVectors] = {PanelVector<0>(right), PanelVector<1>(right),
                                  PanelVector<2>(right), PanelVector<3>(right)};
    Ints held[kHeld];
#pragma GCC unroll 5
    for (int row = 0; row < kHeld; ++row) held[row] = NextGroup(left[row]);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i)
        sums[row][i] = Dot(sums[row][i], panel[i], held[row % kHeld]);
      if (row + kHeld < Rows) held[row] = NextGroup(left[row + kHeld]);
    }
  }

  ATTND_SHARED static Ints Dot(svint32_t sums, svint32_t a, svint32_t b) {
    asm volatile("sdot %0.s, %1.b, %2.b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }

  template <int Index>
  ATTND_SHARED static Ints PanelVector(const char* from) {
    svint32_t vector;
    asm volatile("ld1w %0.s, %1/z, [%2, %3, mul vl]"
                 : "=w"(vector)
                 : "Upl"(All()), "r"(from), "i"(Index),
                   "m"(reinterpret_cast<const Ints*>(from)[Index]));
    return vector;
  }

  ATTND_SHARED static Ints NextGroup(const char*& from) {
    svint32_t groups;
    asm volatile("ld1rw %0.s, %1/z, %2"
                 : "=w"(groups)
                 : "Upl"(All()), "Q"(*reinterpret_cast<const char(*)[cpu::kGroupBytes]>(from)));
    from += cpu::kGroupBytes;
    return groups;
  }
};

}  // namespace

cpu::DotKernels SixRowKernels() {
  return cpu::VectorDots<Sdot<6>>::Table("a64fx-int8-6row", kBlocking);
}

cpu::DotKernels FiveRowKernels() {
  return cpu::VectorDots<Sdot<5>>::Table("a64fx-int8-5row", kBlocking);
}

}  // namespace attnd::a64fx::sve
