#include "client/cli/base/failure.h"

namespace attnd::cli {

void Check(const absl::Status& status) {
  if (status.ok()) return;
  if (absl::IsDeadlineExceeded(status)) {
    throw Failure("DEADLINE_EXCEEDED: the call took longer than --timeout");
  }
  throw Failure(absl::StatusCodeToString(status.code()), ": ", status.message());
}

}  // namespace attnd::cli
