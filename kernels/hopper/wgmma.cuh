// Asynchronous products of a warpgroup: 64 rows, summed over 16 elements an instruction.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/fragment.cuh"

namespace attnd::hopper {

using cuda::Fragment;

// Names a matrix in shared memory that lies in pieces of [rows][128 bytes], swizzled.
class Descriptor {
 public:
  __device__ __forceinline__ Descriptor(const void* start, uint32_t piece_bytes)
      : low_((cuda::SharedAddress(start) & 0x3ffff) >> 4 | piece_bytes >> 4 << 16) {}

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

// Waits for all but the last `Pending` committed groups. `result` is what they wrote.
template <int Pending, int Columns>
__device__ __forceinline__ void AwaitProducts(Fragment<Columns>& result) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  Pin(result);
}

// clang-format off
#define ATTND_8(c, d, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), \
                         c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define ATTND_32(c, d, i) ATTND_8(c, d, i), ATTND_8(c, d, i + 8), \
                          ATTND_8(c, d, i + 16), ATTND_8(c, d, i + 24)
#define ATTND_64(c, d) ATTND_32(c, d, 0), ATTND_32(c, d, 32)
#define ATTND_LOW "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, " \
                  "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ATTND_HIGH "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, " \
                   "%47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, " \
                   "%62, %63"
// `flag` names the operand that says whether to add to the accumulators.
#define ATTND_WGMMA(shape, flag, operands, ...)                                       \
  if constexpr (std::is_same_v<T, __half>) {                                          \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0;\n"                  \
                 "wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands "; }" \
                 : __VA_ARGS__);                                                      \
  } else {                                                                            \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0;\n"                  \
                 "wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands "; }" \
                 : __VA_ARGS__);                                                      \
  }

// d = a b^T, or d += a b^T. Both operands lie in shared memory with the summed dimension innermost.
template <typename T, bool Add>
__device__ __forceinline__ void MultiplyTransposed(Fragment<128>& d, uint64_t a, uint64_t b) {
  if constexpr (Add) {
    ATTND_WGMMA("m64n128k16", "1", "{" ATTND_LOW ", " ATTND_HIGH "}, %64, %65, add, 1, 1, 0, 0",
                ATTND_64("+f", d.values) : "l"(a), "l"(b))
  } else {
    ATTND_WGMMA("m64n128k16", "0", "{" ATTND_LOW ", " ATTND_HIGH "}, %64, %65, add, 1, 1, 0, 0",
                ATTND_64("=f", d.values) : "l"(a), "l"(b))
  }
}

// d = a b, or d += a b. a is four registers, and b lies in shared memory with its columns innermost.
template <typename T, int Columns>
__device__ __forceinline__ void Multiply(Fragment<Columns>& d, const uint32_t* a, uint64_t b,
                                         int add) {
  if constexpr (Columns == 128) {
    ATTND_WGMMA("m64n128k16", "%69",
                "{" ATTND_LOW ", " ATTND_HIGH "}, {%64, %65, %66, %67}, %68, add, 1, 1, 1",
                ATTND_64("+f", d.values)
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add))
  } else {
    static_assert(Columns == 64);
    ATTND_WGMMA("m64n64k16", "%37", "{" ATTND_LOW "}, {%32, %33, %34, %35}, %36, add, 1, 1, 1",
                ATTND_32("+f", d.values, 0)
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add))
  }
}
// clang-format on

#undef ATTND_WGMMA
#undef ATTND_HIGH
#undef ATTND_LOW
#undef ATTND_64
#undef ATTND_32
#undef ATTND_8

}  // namespace attnd::hopper
