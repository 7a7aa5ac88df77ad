#include "kernels/cpu/projection/shared_packing.h"

namespace attnd::cpu {

bool SharedPacking::Share(int64_t pieces, const std::function<void(int64_t)>& pack, Worker& worker,
                          const std::stop_token& stop) {
  while (taken_.load(std::memory_order_relaxed) < pieces) {
    if (!worker.Proceed(stop)) return false;
    const int64_t piece = taken_.fetch_add(1, std::memory_order_relaxed);
    if (piece >= pieces) break;
    pack(piece);
    if (++filled_ == pieces) waiters_.Notify();
    if (worker.ShouldPause()) return false;
  }
  // A worker holds no piece while it yields to other work, so the wait is for one piece at most.
  waiters_.Await([&] { return filled_ == pieces; });
  return true;
}

}  // namespace attnd::cpu
