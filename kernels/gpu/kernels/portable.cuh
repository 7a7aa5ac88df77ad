// What the kernels in this folder, which both vendors compile, need of each:
//
//   Half, BFloat                  Two bytes, which a static_cast widens, or rounds to from a float.
//   Quantize(type, value)         A float as an fp8 or int8 cache holds it.
//   Dequantize(type, code)        The value of such a code.
//   FromLane(word, lane)          Another lane's word. All kWarpLanes lanes call it together.
//   SumOfLanes(word)              Likewise, the sum of all lanes' words.
//   LetNextStart, AwaitPrevious   Dependent launch, or nothing.
//   LaunchInTurn<Kernel>(blocks, threads, stream, parameters...)
//   LaunchOverlapped<Kernel>      The same for a kernel that calls AwaitPrevious.
//   __grid_constant__
#pragma once

#include <cstdint>

#include ATTND_VENDOR_KERNEL_HEADER  // The module's build names it.

namespace attnd::gpu {

// HIP counts a grid's threads in 32 bits.
inline constexpr int64_t kMostBlocks = 1 << 24;

}  // namespace attnd::gpu
