// The packing of a projection's x, which all of a run's workers take part in.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <stop_token>

#include "kernels/cpu/host/thread_pool.h"
#include "kernels/cpu/host/waiters.h"

namespace attnd::cpu {

class SharedPacking {
 public:
  // Together they call pack(piece) once for each piece. Each returns true once all are done, or
  // false after a stop request or a pause.
  bool Share(int64_t pieces, const std::function<void(int64_t)>& pack, Worker& worker,
             const std::stop_token& stop);

 private:
  std::atomic<int64_t> taken_ = 0;
  std::atomic<int64_t> filled_ = 0;
  Waiters waiters_;
};

}  // namespace attnd::cpu
