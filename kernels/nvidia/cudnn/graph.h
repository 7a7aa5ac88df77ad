// Ragged attention as a graph of cuDNN's operations, which it fuses into one kernel.
#pragma once

#include <array>
#include <compare>
#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/api/dtype.h"
#include "kernels/nvidia/cudnn/library.h"

namespace attnd::cudnn {

// All that a plan is compiled for. A batch may have fewer and shorter sequences.
struct GraphShape {
  DType dtype;
  bool causal;
  int64_t q_heads;
  int64_t kv_heads;
  int64_t key_dim;
  int64_t value_dim;
  int64_t sequences;
  int64_t queries;
  int64_t keys;

  auto operator<=>(const GraphShape&) const = default;
};

// What a plan reads and writes. The scalars are on the host, and the rest on the device.
enum Operand : uint8_t {
  kQ,
  kK,
  kV,
  kOut,
  kLse,
  // int64 [sequences + 1]: where each sequence starts in the five above, in elements.
  kQStarts,
  kKStarts,
  kVStarts,
  kOutStarts,
  kLseStarts,
  // int32 [sequences]
  kQueryCounts,
  kKeyCounts,
  // float
  kScale,
  kPaddingScore,
  kFutureScore,  // The last, as only a causal plan has it.
  kOperands,
};

class GraphPlan {
 public:
  // Takes about a second.
  static absl::StatusOr<GraphPlan> Compile(cudnnHandle_t handle, const GraphShape& shape);

  int64_t workspace_bytes() const { return workspace_bytes_; }
  // On the handle's stream.
  absl::Status Enqueue(cudnnHandle_t handle, const std::array<const void*, kOperands>& operands,
                       void* workspace) const;

 private:
  GraphPlan(Descriptor plan, int64_t workspace_bytes, bool causal)
      : plan_(std::move(plan)), workspace_bytes_(workspace_bytes), causal_(causal) {}

  Descriptor plan_;
  int64_t workspace_bytes_;
  bool causal_;
};

}  // namespace attnd::cudnn
