// Errors whose messages are joined from parts.
#pragma once

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace attnd {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status Unmet(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status Exhausted(const Parts&... parts) {
  return absl::ResourceExhaustedError(absl::StrCat(parts...));
}

}  // namespace attnd
