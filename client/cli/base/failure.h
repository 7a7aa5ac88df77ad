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
void Check(const absl::Status& status);

template <typename T>
T ValueOf(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

}  // namespace attnd::cli
