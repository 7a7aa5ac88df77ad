// The pass that turns a plan's items into tasks, before the Tile kernel runs.
#pragma once

#include <cstdint>

#include "kernels/nvidia/blackwell/task.h"
#include "kernels/nvidia/common/launch.h"

namespace attnd::blackwell {

struct TaskRules {
  int32_t tile_rows;
  bool split_loop;     // Without it, every tile counts as lying on an edge.
  bool longest_first;  // Without it, the plan runs backwards.
};

// Arguments::scratch holds the tasks, and then their rows' key ranges.
inline int64_t TaskBytes(int64_t items, int32_t tile_rows) {
  return items * static_cast<int64_t>(sizeof(Task) + 2 * sizeof(int32_t) * tile_rows);
}

// Pages must have been widened.
cudaError_t LaunchDescribe(const cuda::Arguments& arguments, TaskRules rules, cudaStream_t stream);

}  // namespace attnd::blackwell
