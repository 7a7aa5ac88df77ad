// The door: turns requests into plain structs, or into an INVALID_ARGUMENT that names the field.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/v1/attnd.pb.h"
#include "kernels/api/problem.h"
#include "server/engine/engine.h"

namespace attnd::rpc {

inline constexpr int64_t kMaxSequences = 1 << 16;
inline constexpr int64_t kMaxHeads = 1 << 12;

absl::StatusOr<Problem> ReadProblem(const v1::AttendRequest& request);
absl::StatusOr<Problem> ReadProblem(const v1::ExplainPlanRequest& request);
absl::StatusOr<engine::Placement> ReadPlacement(const v1::Placement& placement);

// Moves the masks of a request that ReadProblem accepted into the buffer that the Problem indexes.
std::vector<uint8_t> TakeMasks(v1::AttendRequest& request);

}  // namespace attnd::rpc
