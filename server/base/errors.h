// Errors whose messages are joined from parts.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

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

// A refusal has this payload when the same call can succeed once others have ended.
inline constexpr const char* kBusy = "attnd-busy";

template <typename... Parts>
absl::Status Busy(const Parts&... parts) {
  absl::Status refusal = Exhausted(parts...);
  refusal.SetPayload(kBusy, absl::Cord());
  return refusal;
}

// A refusal has this payload when the server has been told to stop, and another could take the
// call.
inline constexpr const char* kDraining = "attnd-draining";

inline absl::Status ShuttingDown(const char* message = "the server is shutting down") {
  absl::Status refusal = absl::UnavailableError(message);
  refusal.SetPayload(kDraining, absl::Cord());
  return refusal;
}

inline absl::Status Unknown(const char* field, const std::string& value,
                            const std::vector<std::string>& known) {
  return Invalid(field, " is \"", value, "\", but must be one of: ", absl::StrJoin(known, ", "));
}

}  // namespace attnd
