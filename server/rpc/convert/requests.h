// Turns requests into plain structs, or into an INVALID_ARGUMENT that names the field.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/api/problem.h"
#include "server/engine/engine.h"
#include "server/rpc/convert/checks.h"
#include "server/rpc/convert/operands.h"

namespace attnd::rpc {

absl::StatusOr<Problem> ReadProblem(const v1::AttendRequest& request);
absl::StatusOr<Problem> ReadProblem(const v1::ExplainPlanRequest& request);
absl::StatusOr<engine::Placement> ReadPlacement(const v1::Placement& placement);

// `problem` must have its heads and sizes, and its lists if the request has indices.
absl::Status ReadOptions(const v1::AttentionOptions& options, Problem& problem);

// These two check only shapes. The entries are for the device to check, as they may lie there.
absl::StatusOr<KeyLists> ReadLists(const v1::Tensor& indices, int64_t rows, int32_t kv_heads);
// `problem` must have its type and heads. Each of `sequences` has all its keys.
absl::StatusOr<Bias> ReadBias(const v1::Tensor& bias, const Problem& problem,
                              std::span<const Sequence> sequences);

// Call it after the request's other inputs have been found.
template <typename Request>
absl::Status FindListsAndBias(const Request& request, Operands& operands, Tensors& tensors) {
  if (request.has_bias()) {
    ATTND_ASSIGN(tensors.bias, operands.Input("bias", request.bias()));
  }
  if (!request.has_indices()) return absl::OkStatus();
  ATTND_ASSIGN(const void* const indices, operands.Input("indices", request.indices()));
  tensors.indices = static_cast<const int32_t*>(indices);
  tensors.indices_memory = operands.memory();
  return absl::OkStatus();
}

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
