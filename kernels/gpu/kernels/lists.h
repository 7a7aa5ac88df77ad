// The kernel that checks index lists and resolves them, as kernels/api/rules/lists.h describes.
#pragma once

#include <cstdint>

#include "kernels/gpu/kernels/launch.h"

namespace attnd::gpu {

// An entry that is out of range. It is one word, so that several threads may write theirs.
struct alignas(8) BadEntry {
  int32_t query_row;  // -1 while there is none.
  int32_t entry;
};

struct ListInputs {
  KeyLists shape;
  const int32_t* indices;
  const int32_t* sequence_of_row;
  int64_t count;  // Of lists.
  BadEntry* bad;
};

// Fills arguments.lists, for at least one list. An entry that is out of range names no key. With
// `after_append`, it runs beside the LaunchAppend before it, and ends after that.
Error LaunchResolve(const Arguments& arguments, const ListInputs& inputs, bool after_append,
                    StreamHandle stream);

}  // namespace attnd::gpu
