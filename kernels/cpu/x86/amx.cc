#include "kernels/cpu/x86/amx.h"

#include "kernels/cpu/x86/micro_kernels.h"

namespace attnd::x86 {
namespace {

struct alignas(64) TileConfig {
  uint8_t palette;
  uint8_t reserved[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

constexpr TileConfig kWholeTiles = {.palette = 1,
                                    .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                    .rows = {16, 16, 16, 16, 16, 16, 16, 16}};

// GCC 12's intrinsics do not tell the compiler that a load reads memory.
struct Tiles {
  static void Configure() { asm volatile("ldtilecfg %0" : : "m"(kWholeTiles)); }
  // Tiles that are in use make every switch of thread save 8 KiB more.
  static void Release() { asm volatile("tilerelease"); }

  template <int Tile>
  ATTND_SHARED static void Zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }

  template <int Tile>
  ATTND_SHARED static void Load(const void* from, int64_t pitch) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(pitch) : "memory");
  }

  template <int Tile>
  ATTND_SHARED static void Store(void* to, int64_t pitch) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(Tile), "r"(to), "r"(pitch) : "memory");
  }

  template <TileDot Kind, int Sums, int Left, int Right>
  ATTND_SHARED static void Dot() {
    if constexpr (Kind == TileDot::kBf16) {  // NOLINT(bugprone-branch-clone): the opcodes differ.
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
    } else if constexpr (Kind == TileDot::kSigned) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
    } else {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
    }
  }
};

}  // namespace

cpu::DotKernels AmxInt8Kernels() { return AmxInt8Table<Tiles>("x86-amx-int8"); }
cpu::DotKernels AmxBf16Kernels() { return AmxBf16Table<Tiles>("x86-amx-bf16"); }

}  // namespace attnd::x86
