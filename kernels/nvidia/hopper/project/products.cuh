// wgmma with both operands in shared memory, at every width from 32 to 256 that is a multiple of 8.
#pragma once

#include <type_traits>

#include "kernels/nvidia/hopper/wgmma.cuh"

namespace attnd::hopper {

// clang-format off
// Applies f to the operand numbers of a thread's sums, after the first, which is 3. The inputs are
// declared as outputs too, which gives them the same numbers at every width.
#define ATTND_COLUMNS_8(f) f(4) f(5) f(6)
#define ATTND_COLUMNS_16(f) ATTND_COLUMNS_8(f) f(7) f(8) f(9) f(10)
#define ATTND_COLUMNS_24(f) ATTND_COLUMNS_16(f) f(11) f(12) f(13) f(14)
#define ATTND_COLUMNS_32(f) ATTND_COLUMNS_24(f) f(15) f(16) f(17) f(18)
#define ATTND_COLUMNS_40(f) ATTND_COLUMNS_32(f) f(19) f(20) f(21) f(22)
#define ATTND_COLUMNS_48(f) ATTND_COLUMNS_40(f) f(23) f(24) f(25) f(26)
#define ATTND_COLUMNS_56(f) ATTND_COLUMNS_48(f) f(27) f(28) f(29) f(30)
#define ATTND_COLUMNS_64(f) ATTND_COLUMNS_56(f) f(31) f(32) f(33) f(34)
#define ATTND_COLUMNS_72(f) ATTND_COLUMNS_64(f) f(35) f(36) f(37) f(38)
#define ATTND_COLUMNS_80(f) ATTND_COLUMNS_72(f) f(39) f(40) f(41) f(42)
#define ATTND_COLUMNS_88(f) ATTND_COLUMNS_80(f) f(43) f(44) f(45) f(46)
#define ATTND_COLUMNS_96(f) ATTND_COLUMNS_88(f) f(47) f(48) f(49) f(50)
#define ATTND_COLUMNS_104(f) ATTND_COLUMNS_96(f) f(51) f(52) f(53) f(54)
#define ATTND_COLUMNS_112(f) ATTND_COLUMNS_104(f) f(55) f(56) f(57) f(58)
#define ATTND_COLUMNS_120(f) ATTND_COLUMNS_112(f) f(59) f(60) f(61) f(62)
#define ATTND_COLUMNS_128(f) ATTND_COLUMNS_120(f) f(63) f(64) f(65) f(66)
#define ATTND_COLUMNS_136(f) ATTND_COLUMNS_128(f) f(67) f(68) f(69) f(70)
#define ATTND_COLUMNS_144(f) ATTND_COLUMNS_136(f) f(71) f(72) f(73) f(74)
#define ATTND_COLUMNS_152(f) ATTND_COLUMNS_144(f) f(75) f(76) f(77) f(78)
#define ATTND_COLUMNS_160(f) ATTND_COLUMNS_152(f) f(79) f(80) f(81) f(82)
#define ATTND_COLUMNS_168(f) ATTND_COLUMNS_160(f) f(83) f(84) f(85) f(86)
#define ATTND_COLUMNS_176(f) ATTND_COLUMNS_168(f) f(87) f(88) f(89) f(90)
#define ATTND_COLUMNS_184(f) ATTND_COLUMNS_176(f) f(91) f(92) f(93) f(94)
#define ATTND_COLUMNS_192(f) ATTND_COLUMNS_184(f) f(95) f(96) f(97) f(98)
#define ATTND_COLUMNS_200(f) ATTND_COLUMNS_192(f) f(99) f(100) f(101) f(102)
#define ATTND_COLUMNS_208(f) ATTND_COLUMNS_200(f) f(103) f(104) f(105) f(106)
#define ATTND_COLUMNS_216(f) ATTND_COLUMNS_208(f) f(107) f(108) f(109) f(110)
#define ATTND_COLUMNS_224(f) ATTND_COLUMNS_216(f) f(111) f(112) f(113) f(114)
#define ATTND_COLUMNS_232(f) ATTND_COLUMNS_224(f) f(115) f(116) f(117) f(118)
#define ATTND_COLUMNS_240(f) ATTND_COLUMNS_232(f) f(119) f(120) f(121) f(122)
#define ATTND_COLUMNS_248(f) ATTND_COLUMNS_240(f) f(123) f(124) f(125) f(126)
#define ATTND_COLUMNS_256(f) ATTND_COLUMNS_248(f) f(127) f(128) f(129) f(130)
#define ATTND_SUM_NAME(i) ", %" #i
#define ATTND_SUM_OPERAND(i) , "+f"(sums.values[(i) - 3])
#define ATTND_PRODUCT(n, types)                                                               \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0;\n"                                  \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types                        \
               " {%3" ATTND_COLUMNS_##n(ATTND_SUM_NAME) "}, %0, %1, add, 1, 1, 0, 0; }"       \
               : "+l"(a), "+l"(b), "+r"(add), "+f"(sums.values[0])                            \
                 ATTND_COLUMNS_##n(ATTND_SUM_OPERAND));
#define ATTND_WIDTH(n)                                     \
  if constexpr (Width == n && std::is_same_v<T, __half>) { \
    ATTND_PRODUCT(n, "f16.f16")                            \
  } else if constexpr (Width == n) {                       \
    ATTND_PRODUCT(n, "bf16.bf16")                          \
  }

// sums = a b^T, or sums += a b^T.
template <typename T, int Width>
__device__ __forceinline__ void MultiplyRows(Fragment<Width>& sums, uint64_t a, uint64_t b,
                                             int add) {
  static_assert(Width >= 32 && Width <= 256 && Width % 8 == 0);
  ATTND_WIDTH(32) ATTND_WIDTH(40) ATTND_WIDTH(48) ATTND_WIDTH(56) ATTND_WIDTH(64)
  ATTND_WIDTH(72) ATTND_WIDTH(80) ATTND_WIDTH(88) ATTND_WIDTH(96) ATTND_WIDTH(104)
  ATTND_WIDTH(112) ATTND_WIDTH(120) ATTND_WIDTH(128) ATTND_WIDTH(136) ATTND_WIDTH(144)
  ATTND_WIDTH(152) ATTND_WIDTH(160) ATTND_WIDTH(168) ATTND_WIDTH(176) ATTND_WIDTH(184)
  ATTND_WIDTH(192) ATTND_WIDTH(200) ATTND_WIDTH(208) ATTND_WIDTH(216) ATTND_WIDTH(224)
  ATTND_WIDTH(232) ATTND_WIDTH(240) ATTND_WIDTH(248) ATTND_WIDTH(256)
}
// clang-format on

}  // namespace attnd::hopper
