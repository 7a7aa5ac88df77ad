// Asynchronous products of a warpgroup: 64 rows, summed over 16 elements an instruction.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/nvidia/common/ptx/fragment.cuh"

namespace attnd::hopper {

using cuda::Fragment;

// Names a matrix in shared memory that lies in pieces of [rows][128 bytes], swizzled.
class Descriptor {
 public:
  // The whole warp calls this. Adding the lane keeps ptxas from dropping the shuffle, after which
  // it would hold the descriptor in ordinary registers and move it out of them for every product.
  __device__ __forceinline__ Descriptor(const void* start, uint32_t piece_bytes)
      : low_(cuda::Uniform(cuda::LaneIndex() + (cuda::SharedAddress(start) % (1 << 18) >> 4) +
                           (piece_bytes >> 4 << 16))) {}

  // A matrix of the same form, which lies that much later.
  __device__ __forceinline__ Descriptor After(uint32_t bytes) const {
    Descriptor later = *this;
    later.low_ += bytes >> 4;
    return later;
  }

  __device__ __forceinline__ uint64_t At(uint32_t offset_bytes) const {
    constexpr uint64_t kEightRows = uint64_t{1024 >> 4} << 32;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return kSwizzle128 | kEightRows | (low_ + (offset_bytes >> 4));
  }

 private:
  uint32_t low_;
};

__device__ __forceinline__ void BeginProducts() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Keeps the compiler from moving a use of `fragment` across the asynchronous product that owns it.
template <int Columns>
__device__ __forceinline__ void Pin(Fragment<Columns>& fragment) {
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i) asm volatile("" : "+f"(fragment.values[i])::"memory");
}

// Waits for all but the last `Pending` committed groups.
template <int Pending>
__device__ __forceinline__ void AwaitProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The same where `result`, which they wrote, is then used.
template <int Pending, int Columns>
__device__ __forceinline__ void AwaitProducts(Fragment<Columns>& result) {
  AwaitProducts<Pending>();
  Pin(result);
}

// clang-format off
#define ATTND_SUMS_8_AT(c, d, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), \
                            c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define ATTND_SUMS_32_AT(c, d, i) ATTND_SUMS_8_AT(c, d, i), ATTND_SUMS_8_AT(c, d, i + 8), \
                             ATTND_SUMS_8_AT(c, d, i + 16), ATTND_SUMS_8_AT(c, d, i + 24)
#define ATTND_SUMS_16(c, d) ATTND_SUMS_8_AT(c, d, 0), ATTND_SUMS_8_AT(c, d, 8)
#define ATTND_SUMS_32(c, d) ATTND_SUMS_32_AT(c, d, 0)
#define ATTND_SUMS_40(c, d) ATTND_SUMS_32(c, d), ATTND_SUMS_8_AT(c, d, 32)
#define ATTND_SUMS_48(c, d) ATTND_SUMS_40(c, d), ATTND_SUMS_8_AT(c, d, 40)
#define ATTND_SUMS_56(c, d) ATTND_SUMS_48(c, d), ATTND_SUMS_8_AT(c, d, 48)
#define ATTND_SUMS_64(c, d) ATTND_SUMS_32(c, d), ATTND_SUMS_32_AT(c, d, 32)
#define ATTND_SUMS_68(c, d) ATTND_SUMS_64(c, d), c(d[64]), c(d[65]), c(d[66]), c(d[67])
#define ATTND_SUMS_96(c, d) ATTND_SUMS_64(c, d), ATTND_SUMS_32_AT(c, d, 64)
#define ATTND_SUMS_128(c, d) ATTND_SUMS_96(c, d), ATTND_SUMS_32_AT(c, d, 96)
#define ATTND_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define ATTND_NAMES_16 ATTND_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define ATTND_NAMES_32 ATTND_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ATTND_NAMES_40 ATTND_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define ATTND_NAMES_48 ATTND_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define ATTND_NAMES_56 ATTND_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define ATTND_NAMES_64 ATTND_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define ATTND_NAMES_68 ATTND_NAMES_64 ", %64, %65, %66, %67"
#define ATTND_NAMES_96 ATTND_NAMES_68 \
  ", %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83" \
  ", %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define ATTND_NAMES_128 ATTND_NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110" \
  ", %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125" \
  ", %126, %127"

// A product into a thread's `n` accumulators. The inputs are numbered from n on, and `flag` is the
// one that says whether to add. Without Reads, the compiler may take the accumulators to be dead.
#define ATTND_ASM(n, form, flag, operands, ...)                                                \
  if constexpr (Reads) {                                                                       \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0;\n"                           \
                 "wgmma.mma_async.sync.aligned." form " {" ATTND_NAMES_##n "}, " operands "; }" \
                 : ATTND_SUMS_##n("+f", d.values) : __VA_ARGS__);                                   \
  } else {                                                                                     \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0;\n"                           \
                 "wgmma.mma_async.sync.aligned." form " {" ATTND_NAMES_##n "}, " operands "; }" \
                 : ATTND_SUMS_##n("=f", d.values) : __VA_ARGS__);                                   \
  }
#define ATTND_WGMMA(n, shape, flag, operands, ...)                              \
  if constexpr (std::is_same_v<T, __half>) {                                    \
    ATTND_ASM(n, shape ".f32.f16.f16", flag, operands, __VA_ARGS__)             \
  } else {                                                                      \
    ATTND_ASM(n, shape ".f32.bf16.bf16", flag, operands, __VA_ARGS__)           \
  }
#define ATTND_SHARED_INPUTS "l"(a), "l"(b), "r"(add), "n"(Layout == kByColumn ? 0 : 1)
#define ATTND_REGISTER_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), \
                              "n"(Layout == kByColumn ? 0 : 1)

// How b lies in shared memory: as K does, with each column's summed elements together, or as V does.
enum LayoutOfB { kByColumn, kByRow };

// d = a b, or d += a b, with a in shared memory.
template <typename T, LayoutOfB Layout, bool Reads = true, int Columns>
__device__ __forceinline__ void Multiply(Fragment<Columns>& d, uint64_t a, uint64_t b,
                                         int add = Reads) {
  if constexpr (Columns == 32) {
    ATTND_WGMMA(16, "m64n32k16", "%18", "%16, %17, add, 1, 1, 0, %19", ATTND_SHARED_INPUTS)
  } else if constexpr (Columns == 64) {
    ATTND_WGMMA(32, "m64n64k16", "%34", "%32, %33, add, 1, 1, 0, %35", ATTND_SHARED_INPUTS)
  } else if constexpr (Columns == 80) {
    ATTND_WGMMA(40, "m64n80k16", "%42", "%40, %41, add, 1, 1, 0, %43", ATTND_SHARED_INPUTS)
  } else if constexpr (Columns == 96) {
    ATTND_WGMMA(48, "m64n96k16", "%50", "%48, %49, add, 1, 1, 0, %51", ATTND_SHARED_INPUTS)
  } else if constexpr (Columns == 112) {
    ATTND_WGMMA(56, "m64n112k16", "%58", "%56, %57, add, 1, 1, 0, %59", ATTND_SHARED_INPUTS)
  } else if constexpr (Columns == 128) {
    ATTND_WGMMA(64, "m64n128k16", "%66", "%64, %65, add, 1, 1, 0, %67", ATTND_SHARED_INPUTS)
  } else if constexpr (Columns == 192) {
    ATTND_WGMMA(96, "m64n192k16", "%98", "%96, %97, add, 1, 1, 0, %99", ATTND_SHARED_INPUTS)
  } else {
    static_assert(Columns == 256);
    ATTND_WGMMA(128, "m64n256k16", "%130", "%128, %129, add, 1, 1, 0, %131", ATTND_SHARED_INPUTS)
  }
}

// The same with a in four registers.
template <typename T, LayoutOfB Layout, bool Reads = true, int Columns>
__device__ __forceinline__ void Multiply(Fragment<Columns>& d, const uint32_t* a, uint64_t b,
                                         int add = Reads) {
  if constexpr (Columns == 32) {
    ATTND_WGMMA(16, "m64n32k16", "%21", "{%16, %17, %18, %19}, %20, add, 1, 1, %22",
                ATTND_REGISTER_INPUTS)
  } else if constexpr (Columns == 64) {
    ATTND_WGMMA(32, "m64n64k16", "%37", "{%32, %33, %34, %35}, %36, add, 1, 1, %38",
                ATTND_REGISTER_INPUTS)
  } else if constexpr (Columns == 96) {
    ATTND_WGMMA(48, "m64n96k16", "%53", "{%48, %49, %50, %51}, %52, add, 1, 1, %54",
                ATTND_REGISTER_INPUTS)
  } else if constexpr (Columns == 128) {
    ATTND_WGMMA(64, "m64n128k16", "%69", "{%64, %65, %66, %67}, %68, add, 1, 1, %70",
                ATTND_REGISTER_INPUTS)
  } else if constexpr (Columns == 192) {
    ATTND_WGMMA(96, "m64n192k16", "%101", "{%96, %97, %98, %99}, %100, add, 1, 1, %102",
                ATTND_REGISTER_INPUTS)
  } else {
    static_assert(Columns == 256);
    ATTND_WGMMA(128, "m64n256k16", "%133", "{%128, %129, %130, %131}, %132, add, 1, 1, %134",
                ATTND_REGISTER_INPUTS)
  }
}

// Both again in e4m3, summed over 32 elements. b must lie by column.
template <bool Reads>
__device__ __forceinline__ void MultiplyFp8(Fragment<128>& d, uint64_t a, uint64_t b) {
  ATTND_ASM(64, "m64n128k32.f32.e4m3.e4m3", "%66", "%64, %65, add, 1, 1",
            "l"(a), "l"(b), "n"(Reads ? 1 : 0))
}

template <bool Reads>
__device__ __forceinline__ void MultiplyFp8(Fragment<136>& d, const uint32_t* a, uint64_t b) {
  ATTND_ASM(68, "m64n136k32.f32.e4m3.e4m3", "%73", "{%68, %69, %70, %71}, %72, add, 1, 1",
            "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(Reads ? 1 : 0))
}
// clang-format on

// scores = queries keys^T, for a warpgroup's rows. Each matrix lies in pieces of that many rows.
template <typename T, int Dim, int QueryRows, int Keys>
__device__ __forceinline__ void MultiplyScores(Fragment<Keys>& scores, Descriptor queries,
                                               Descriptor keys) {
  Multiply<T, kByColumn, false>(scores, queries.At(0), keys.At(0));
#pragma unroll
  for (int d = 16; d < Dim; d += 16) {
    const int piece = d / 64 * 128;
    const int within = d % 64 * 2;
    Multiply<T, kByColumn>(scores, queries.At(piece * QueryRows + within),
                           keys.At(piece * Keys + within));
  }
}

}  // namespace attnd::hopper
