// The failure of a device, after which the process can only be restarted.
#pragma once

#include <mutex>
#include <stop_token>

#include "absl/status/status.h"

namespace attnd::engine {

// All methods are thread-safe.
class Fault {
 public:
  // Only the first counts. The token's callbacks run on this thread, so they must not block.
  void Declare(const absl::Status& cause) {
    {
      const std::lock_guard lock(mutex_);
      cause_.Update(cause);
    }
    declared_.request_stop();
  }

  bool declared() const { return declared_.stop_requested(); }
  std::stop_token token() const { return declared_.get_token(); }
  // OK until one is declared.
  absl::Status cause() const {
    const std::lock_guard lock(mutex_);
    return cause_;
  }

 private:
  mutable std::mutex mutex_;
  absl::Status cause_;
  std::stop_source declared_;
};

}  // namespace attnd::engine
