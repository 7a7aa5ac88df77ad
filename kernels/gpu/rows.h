// Makes one dense x and one dense y of the tokens of several callers, wherever they lie.
#pragma once

#include <span>

#include "kernels/gpu/call.h"
#include "kernels/gpu/kernels/pages.h"

namespace attnd::gpu {

// A lone caller's rows on the device are used in place. Otherwise the rows that are on the host lie
// end to end in a stage, which is in the stream context's window if it fits. One kernel then moves
// rows between the dense tensor and the stage or the callers' own device memory, unless the stage
// can be the dense tensor. x is read many times, so it cannot be used from the window.
class DenseRows {
 public:
  // Borrows `call` and `rows`. It must be the call's only user of the window.
  DenseRows(const Call& call, std::span<const TokenRows> rows, int64_t x_row_bytes,
            int64_t y_row_bytes);

  bool CopiesIn() const { return !x_.in_window; }
  absl::Status Prepare();
  // Valid after Prepare.
  const void* x() const { return x_.dense; }
  void* y() const { return y_.dense; }

  absl::Status EnqueueGather(StreamHandle stream) const;
  absl::Status EnqueueScatter(StreamHandle stream) const;
  absl::Status Fetch() const;

 private:
  struct Operand {
    char* (*of)(const TokenRows& caller);
    int64_t row_bytes;
    bool in_window = false;
    char* stage = nullptr;
    void* dense = nullptr;
    Blocks apart;  // Each token's row outside `dense`. Empty when no kernel has to move them.

    bool moves() const { return apart.list != nullptr || apart.first != nullptr; }
  };

  int64_t StageBytes(const Operand& operand) const { return host_tokens_ * operand.row_bytes; }
  absl::Status Place(Operand& operand, bool usable_in_window);
  // Calls copy(the callers' memory, offset from `begin`, bytes) for each run of the stage's bytes
  // [begin, begin + size).
  template <typename Copy>
  void ForEachRun(const Operand& operand, int64_t begin, int64_t size, Copy copy) const;

  const Call& call_;
  std::span<const TokenRows> rows_;
  int64_t tokens_ = 0;
  int64_t host_tokens_ = 0;
  Operand x_;
  Operand y_;
};

}  // namespace attnd::gpu
