// Lets one thread sleep until another, of any process that maps the doorbell, has news for it.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

namespace attnd::dataplane {

class alignas(64) Doorbell {
 public:
  // It makes no system call unless the other thread sleeps.
  void Ring() {
    ++rings_;
    if (sleeping_ != 0) syscall(SYS_futex, &rings_, FUTEX_WAKE, 1);
  }

  // Returns at a ring, after `limit`, or at once if ready().
  void Sleep(absl::FunctionRef<bool()> ready, std::chrono::nanoseconds limit) {
    const uint32_t seen = rings_;
    sleeping_ = 1;
    const timespec time = absl::ToTimespec(absl::FromChrono(limit));
    if (!ready()) syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, &time);
    sleeping_ = 0;
  }

 private:
  std::atomic<uint32_t> rings_ = 0;
  std::atomic<uint32_t> sleeping_ = 0;
};

// A GPU rings no doorbell, so a thread that has waited this long for one looks again after this
// much more.
inline std::chrono::nanoseconds NapAfter(std::chrono::nanoseconds waited) {
  using std::chrono_literals::operator""us;
  return std::clamp<std::chrono::nanoseconds>(waited / 32, 20us, 1000us);
}

}  // namespace attnd::dataplane
