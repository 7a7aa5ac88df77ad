// For a build that had no headers for UCX.
#include "dataplane/ucx.h"

namespace attnd::dataplane {
namespace {

absl::Status NotBuilt() {
  return absl::FailedPreconditionError("this build has no UCX: install libucx-dev and build again");
}

}  // namespace

absl::StatusOr<std::unique_ptr<UcxListener>> ListenForUcx(const std::string& /*host*/,
                                                          int /*port*/) {
  return NotBuilt();
}

absl::StatusOr<std::unique_ptr<UcxLink>> ConnectByUcx(const std::string& /*host*/, int /*port*/,
                                                      uint64_t /*key*/) {
  return NotBuilt();
}

}  // namespace attnd::dataplane
