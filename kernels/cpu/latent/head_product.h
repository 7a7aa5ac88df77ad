// The products of a fused MLA layer with k_up and v_up.
#pragma once

#include <atomic>
#include <cstdint>
#include <stop_token>

#include "kernels/api/rules/head_parts.h"
#include "kernels/cpu/host/thread_pool.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

// One run of one product, shared by its workers. An item is some tokens of one head. Borrows all
// that it is given.
class HeadProductRun {
 public:
  HeadProductRun(const MicroKernels& micro, const HeadProduct& product, bool batch_invariant,
                 const std::stop_token& stop);

  int64_t items() const { return product_.heads * blocks_; }
  // Runs items until none is left, until a pause, or until a stop request, which leaves y
  // undefined.
  void Work(Worker& worker);

 private:
  template <typename Driver>
  void Drive(Worker& worker);

  const MicroKernels& micro_;
  const HeadProduct& product_;
  const std::stop_token& stop_;
  const bool streams_;
  const int32_t block_tokens_;
  const int64_t blocks_;
  std::atomic<int64_t> next_ = 0;
};

}  // namespace attnd::cpu
