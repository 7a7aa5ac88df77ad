// How a command reports failure: it throws Failure, which main prints as one line.
#pragma once

#include <stdexcept>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace attnd::cli {

class Failure : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Failure(const Parts&... parts) : std::runtime_error(absl::StrCat(parts...)) {}
};

// Throws unless `status` is OK.
inline void Check(const absl::Status& status) {
  if (status.ok()) return;
  if (absl::IsDeadlineExceeded(status)) {
    throw Failure("DEADLINE_EXCEEDED: the call took longer than --timeout");
  }
  throw Failure(absl::StatusCodeToString(status.code()), ": ", status.message());
}

template <typename T>
T ValueOf(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

}  // namespace attnd::cli
