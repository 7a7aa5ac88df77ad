// Reads the small files that an operator writes.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace attnd {

// With "\n" for each line end, and without byte-order marks, of which joined files have several.
// Errors leave out the path.
absl::StatusOr<std::string> ReadTextFile(const std::string& path);

// "+1_000" becomes "1000", as TOML allows both marks.
std::string WithoutNumberMarks(const std::string& text);

}  // namespace attnd
