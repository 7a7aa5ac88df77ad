// The AMX forms of cpu::VectorDots.
//
// `Tiles` gives the instructions, on tiles of 16 rows by 64 bytes: Configure(), Release(),
// Zero<T>(), Load<T>(from, pitch), Store<T>(to, pitch), and
// Dot<Kind, Sums, Left, Right>(). The tests give a model of them.
#pragma once

#include <type_traits>

#include "kernels/cpu/simd/prefetch.h"
#include "kernels/cpu/simd/vector/vector_dots.h"
#include "kernels/cpu/x86/dot_vectors.h"

namespace attnd::x86 {

// The elements of a product's left and right operands.
enum class TileDot : uint8_t { kBf16, kSigned, kUnsignedBySigned };

// Four tiles of sums, from two of each operand: there are only eight.
template <typename Tiles, bool Int8>
struct Amx : DotVectors<Amx<Tiles, Int8>> {
  using Floats = typename DotVectors<Amx>::Floats;
  using Ints = typename DotVectors<Amx>::Ints;
  using Sums = std::conditional_t<Int8, Ints, Floats>;
  static constexpr bool kInt8 = Int8;
  static constexpr bool kBiasedRight = false;
  static constexpr int kRows = 32;
  static constexpr int kColumns = 32;
  static constexpr int kGroups = 16;

  static void Enter() { Tiles::Configure(); }
  static void Leave() { Tiles::Release(); }

  // A block's sums are finished a few rows at a time between the next block's products, so that
  // the vector units work while the tile unit does.
  template <bool Probabilities, typename Finish>
  ATTND_SHARED static void Multiply(const cpu::DotProduct product, Finish finish) {
    constexpr TileDot kKind =
        Int8 ? (Probabilities ? TileDot::kUnsignedBySigned : TileDot::kSigned) : TileDot::kBf16;
    const int turns = product.groups / kGroups;
    const int rows_a_turn = (kRows + turns - 1) / turns;
    cpu::Prefetcher prefetcher(
        product.ahead, int64_t{product.columns / kColumns} * (product.rows / kRows) * turns);
    Sums sums[kRows][2];
    int done = kRows;  // The rows of `sums` that are finished.
    int last_first = 0;
    int last_column = 0;
    const auto finish_rows = [&](int count) {
      for (const int end = done + count < kRows ? done + count : kRows; done < end; ++done) {
        finish(last_first + done, last_column, sums[done][0]);
        finish(last_first + done, last_column + kColumns / 2, sums[done][1]);
      }
    };
    for (int column = 0; column < product.columns; column += kColumns) {
      for (int first = 0; first < product.rows; first += kRows) {
        const char* left = product.left + first * product.left_pitch;
        const char* right = product.right + column / kColumns * product.panel_pitch;
        ZeroSums();
        for (int turn = 0; turn < turns; ++turn, left += kTileBytes, right += kGroups * kPitch) {
          AddProducts<kKind>(left, product.left_pitch, right);
          prefetcher.Turn();
          finish_rows(rows_a_turn);
        }
        StoreSums(sums);
        done = 0;
        last_first = first;
        last_column = column;
      }
    }
    finish_rows(kRows);
  }

 private:
  static constexpr int64_t kTileBytes = 64;
  static constexpr int64_t kPitch = 2 * kTileBytes;  // The pitch of a panel, and of the sums.

  ATTND_SHARED static void ZeroSums() {
    Tiles::template Zero<0>();
    Tiles::template Zero<1>();
    Tiles::template Zero<2>();
    Tiles::template Zero<3>();
  }

  template <TileDot Kind>
  ATTND_SHARED static void AddProducts(const char* left, int64_t pitch, const char* right) {
    Tiles::template Load<6>(right, kPitch);
    Tiles::template Load<4>(left, pitch);
    Tiles::template Dot<Kind, 0, 4, 6>();
    PrefetchQuarter(right, 0);
    Tiles::template Load<5>(left + kRows / 2 * pitch, pitch);
    Tiles::template Dot<Kind, 2, 5, 6>();
    PrefetchQuarter(right, 1);
    Tiles::template Load<7>(right + kTileBytes, kPitch);
    Tiles::template Dot<Kind, 1, 4, 7>();
    PrefetchQuarter(right, 2);
    Tiles::template Dot<Kind, 3, 5, 7>();
    PrefetchQuarter(right, 3);
  }

  // The processor does not rename tile registers, so a load cannot start early and would wait out
  // L2's latency. The panel is therefore brought into L1 two turns ahead.
  ATTND_SHARED static void PrefetchQuarter(const char* right, int64_t quarter) {
    constexpr int64_t kQuarter = kGroups * kPitch / 4;
#pragma GCC unroll 8
    for (int64_t at = 0; at < kQuarter; at += cpu::kCacheLine) {
      __builtin_prefetch(right + (8 + quarter) * kQuarter + at);
    }
  }

  ATTND_SHARED static void StoreSums(Sums (&sums)[kRows][2]) {
    Tiles::template Store<0>(&sums[0][0], kPitch);
    Tiles::template Store<2>(&sums[kRows / 2][0], kPitch);
    Tiles::template Store<1>(&sums[0][1], kPitch);
    Tiles::template Store<3>(&sums[kRows / 2][1], kPitch);
  }
};

template <typename Tiles>
cpu::DotKernels AmxInt8Table(const char* name) {
  return cpu::VectorDots<Amx<Tiles, true>>::Table(
      name, {.step_keys = 512, .band_rows = 32, .item_bytes = 768 << 10});
}

template <typename Tiles>
cpu::DotKernels AmxBf16Table(const char* name) {
  return cpu::VectorDots<Amx<Tiles, false>>::Table(
      name, {.step_keys = 256, .band_rows = 32, .item_bytes = 768 << 10});
}

}  // namespace attnd::x86
