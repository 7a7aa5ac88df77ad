#include "kernels/gpu/stream_pool.h"

#include "kernels/base/status_macros.h"

namespace attnd::gpu {
namespace {

// The tables that a stream context keeps, on the GPU and on the host. Spare stream contexts may be
// many.
constexpr int64_t kTableBytes = int64_t{32} << 20;
constexpr int64_t kSpareTableBytes = int64_t{1} << 20;

}  // namespace

absl::Status StreamPool::Open(int count, bool high_priority, bool poison) {
  poison_ = poison;
  for (int i = 0; i < count; ++i) {
    ATTND_ASSIGN(std::unique_ptr<StreamContext> context,
                 StreamContext::Open(high_priority, poison));
    idle_.push_back(std::make_unique<StreamSlot>(std::move(context)));
  }
  return absl::OkStatus();
}

absl::StatusOr<StreamPool::Loan> StreamPool::Borrow(int device, bool has_turn) {
  ATTND_GPU_TRY(SetDevice(device));
  return Loan((has_turn ? TakeOrOpen() : Take()).release(), {this});
}

StreamPool::Loan StreamPool::TryBorrow(int device) {
  if (!ToStatus(ATTND_GPU(SetDevice)(device), "choosing the device").ok()) return {nullptr, {this}};
  const absl::MutexLock lock(&mutex_);
  return Loan(idle_.empty() ? nullptr : Pop().release(), {this});
}

void StreamPool::GiveBack::operator()(StreamSlot* slot) const {
  slot->context->Reset();
  slot->tables.Trim(slot->spare ? kSpareTableBytes : kTableBytes);
  const absl::MutexLock lock(&pool->mutex_);
  pool->idle_.emplace(slot->spare ? pool->idle_.begin() : pool->idle_.end(), slot);
}

std::unique_ptr<StreamSlot> StreamPool::Take() {
  const auto has_slot = [this] { return !idle_.empty(); };
  const absl::MutexLock lock(&mutex_, absl::Condition(&has_slot));
  return Pop();
}

std::unique_ptr<StreamSlot> StreamPool::TakeOrOpen() {
  if (const absl::MutexLock lock(&mutex_); !idle_.empty()) return Pop();
  absl::StatusOr<std::unique_ptr<StreamContext>> context = StreamContext::Open(false, poison_);
  if (!context.ok()) return Take();
  auto slot = std::make_unique<StreamSlot>(*std::move(context));
  slot->spare = true;
  return slot;
}

std::unique_ptr<StreamSlot> StreamPool::Pop() {
  std::unique_ptr<StreamSlot> slot = std::move(idle_.back());
  idle_.pop_back();
  return slot;
}

}  // namespace attnd::gpu
