// The size of the four warps that issue a wgmma together.
#pragma once

namespace attnd::hopper {

inline constexpr int kGroupThreads = 128;
inline constexpr int kGroupRows = 64;  // Of a product's left operand.
inline constexpr int kWarpRows = 16;

}  // namespace attnd::hopper
