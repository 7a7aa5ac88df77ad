// Reads the file that holds the results of Tune.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/planning/tuned_setting.h"

namespace attnd::rpc {

inline constexpr int64_t kTuningVersion = 1;

// Refuses the whole file if any of it is wrong.
absl::StatusOr<std::vector<engine::TunedClass>> ReadTuningFile(const std::string& path);

}  // namespace attnd::rpc
