// The kernels that write and move pages.
#pragma once

#include <cstdint>

#include "kernels/gpu/kernels/launch.h"

namespace attnd::gpu {

// Rows of K and V in Arguments::dtype. `v` is null when V lies in K.
struct NewTokens {
  const void* k;
  const void* v;
  const Slot* slots;
  int64_t count;
  // That of the projection which made the rows, if any. Once it is raised, they may be stale
  // memory.
  const uint32_t* cancel;
};

// Stores at least one token in the caches that `arguments` describes.
Error LaunchAppend(const Arguments& arguments, const NewTokens& tokens, StreamHandle stream);

// Block i is at list[i], or with no list at first + i * bytes.
struct Blocks {
  void* const* list = nullptr;
  void* first = nullptr;
};

// Copies at least one block, of any size and alignment.
Error LaunchCopy(Blocks targets, Blocks sources, int64_t count, int64_t bytes, StreamHandle stream);

// Bytes that one block of threads copies, with any alignment.
struct ByteRange {
  static constexpr int64_t kMostBytes = 16 << 10;

  char* to;
  const char* from;
  int64_t bytes;
};

// Copies at least one range. The device must be able to read the list.
Error LaunchCopyRanges(const ByteRange* ranges, uint32_t count, StreamHandle stream);

}  // namespace attnd::gpu
