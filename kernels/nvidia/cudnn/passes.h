// The passes before and after cuDNN's kernel.
#pragma once

#include <cstdint>

#include "kernels/nvidia/common/launch.h"

namespace attnd::cudnn {

// Where a batch's sequences lie. These lists are at the start of Arguments::scratch.
struct Lists {
  // For `sequences`, which is at least the problem's count.
  Lists(void* memory, int64_t sequences)
      : pitch(PitchFor(sequences)),
        starts(static_cast<int64_t*>(memory)),
        counts(reinterpret_cast<int32_t*>(starts + kTensors * pitch)),
        tickets(reinterpret_cast<uint32_t*>(counts + 2 * pitch)),
        to_repair(reinterpret_cast<WorkItem*>(tickets + pitch)) {}

  static constexpr int kTensors = 5;  // q, k, v, out and lse.

  // Keeps each list, and what follows them, aligned to 256 bytes.
  static int64_t PitchFor(int64_t sequences) { return RoundUp<int64_t>(sequences + 1, 64); }
  static int64_t BytesFor(int64_t sequences, int64_t items) {
    return PitchFor(sequences) * (kTensors * 8 + 3 * 4) +
           RoundUp<int64_t>(items * sizeof(WorkItem), 256);
  }

  int64_t pitch;
  int64_t* starts;      // [kTensors, pitch]
  int32_t* counts;      // [2, pitch]: queries, and keys. 0 for a sequence that the plan leaves out.
  uint32_t* tickets;    // For LaunchRepair: the first item to repair.
  WorkItem* to_repair;  // [items], filled from the end.
};

cudaError_t LaunchLists(const Problem& problem, const cuda::Arguments& arguments,
                        const Lists& lists, cudaStream_t stream);

// cuDNN rounds a row's scaled maximum before it subtracts it, which overflows at huge scores. Where
// an lse shows such scores, the general kernel does that item again. The others keep their bits.
cudaError_t LaunchRepair(const Problem& problem, const cuda::Arguments& arguments,
                         const Lists& lists, cudaStream_t stream);

}  // namespace attnd::cudnn
