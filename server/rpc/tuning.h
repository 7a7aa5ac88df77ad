// The Tune call, and the file that holds its results.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/tuning.h"

namespace attnd::rpc {

struct Method;

Method TuneMethod();

// Refuses the whole file if any of it is wrong.
absl::StatusOr<std::vector<engine::TunedClass>> ReadTuningFile(const std::string& path);

}  // namespace attnd::rpc
