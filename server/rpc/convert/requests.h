// Turns requests into plain structs, or into an INVALID_ARGUMENT that names the field.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/api/problem.h"
#include "server/engine/engine.h"
#include "server/rpc/convert/checks.h"
#include "server/rpc/convert/operands.h"

namespace attnd::rpc {

absl::StatusOr<Problem> ReadProblem(const v1::AttendRequest& request);
absl::StatusOr<Problem> ReadProblem(const v1::ExplainPlanRequest& request);
absl::StatusOr<engine::Placement> ReadPlacement(const v1::Placement& placement);

// `problem` must have its heads and sizes.
absl::Status ReadOptions(const v1::AttentionOptions& options, Problem& problem);

// Checks a sequence's mask and places it after `mask_bytes` of earlier ones, which it adds to.
absl::Status ReadMask(const Field& field, const v1::Tensor& mask, Sequence& sequence,
                      int64_t& mask_bytes);

// Moves the masks that ReadMask accepted into the buffer that their sequences index.
template <typename WireSequence>
absl::StatusOr<std::vector<uint8_t>> TakeMasks(
    const Field& list, google::protobuf::RepeatedPtrField<WireSequence>& sequences,
    Operands& operands) {
  std::vector<uint8_t> masks;
  for (int i = 0; i < sequences.size(); ++i) {
    if (!sequences[i].has_mask()) continue;
    const v1::Tensor& mask = sequences[i].mask();
    ATTND_ASSIGN(const void* data, operands.OnHost(list[i].Dot("mask"), mask));
    const auto* first = static_cast<const uint8_t*>(data);
    masks.insert(masks.end(), first, first + mask.shape(0) * mask.shape(1));
    sequences[i].clear_mask();
  }
  return masks;
}

}  // namespace attnd::rpc
