#include "kernels/cpu/host/workspace.h"

#include <algorithm>

#include "kernels/cpu/host/memory.h"

namespace attnd::cpu {

class Workspace::Loan final : public Buffer {
 public:
  Loan(Workspace& owner, Buffers::node_type node) : owner_(owner), node_(std::move(node)) {}

  ~Loan() override {
    const std::lock_guard lock(owner_.mutex_);
    const bool fits = owner_.used_ + owner_.IdleBytes() <= owner_.limit_;
    owner_.used_ -= node_.key();
    if (fits) owner_.idle_.insert(std::move(node_));
  }

  void* data() const override { return node_.mapped()->data(); }

 private:
  Workspace& owner_;
  Buffers::node_type node_;
};

int64_t Workspace::room() const {
  const std::lock_guard lock(mutex_);
  return std::max<int64_t>(limit_ - used_, 0);
}

int64_t Workspace::held_bytes() const {
  const std::lock_guard lock(mutex_);
  return used_ + IdleBytes();
}

absl::StatusOr<std::unique_ptr<Buffer>> Workspace::Borrow(int64_t bytes) {
  return Lend(bytes, true);
}

std::unique_ptr<Buffer> Workspace::TryBorrow(int64_t bytes) {
  return Lend(bytes, false).value_or(nullptr);
}

absl::StatusOr<std::unique_ptr<Buffer>> Workspace::Lend(int64_t bytes, bool needed) {
  Buffers evicted;
  {
    const std::lock_guard lock(mutex_);
    if (const auto fitting = idle_.lower_bound(bytes); fitting != idle_.end()) {
      used_ += fitting->first;
      return std::make_unique<Loan>(*this, idle_.extract(fitting));
    }
    const int64_t room = limit_ - used_;
    if (bytes > room && !needed) return absl::ResourceExhaustedError("the workspace is full");
    // The room to spare keeps a growing batch from replacing it at every call.
    if (bytes < room / 3) bytes += bytes / 4;
    used_ += bytes;
    // One that is too small gives way, so there are never more than were once in use together.
    if (!idle_.empty()) evicted.insert(idle_.extract(idle_.begin()));
    EvictToLimit(evicted);
  }
  evicted.clear();
  absl::StatusOr<std::unique_ptr<Buffer>> buffer = AllocateResident(bytes);
  if (!buffer.ok()) {
    Count(-bytes);
    return buffer;
  }
  return std::make_unique<Loan>(*this, evicted.extract(evicted.emplace(bytes, *std::move(buffer))));
}

void Workspace::Count(int64_t bytes) {
  Buffers evicted;
  const std::lock_guard lock(mutex_);
  used_ += bytes;
  EvictToLimit(evicted);
}

bool Workspace::TryCount(int64_t bytes) {
  Buffers evicted;
  const std::lock_guard lock(mutex_);
  if (used_ + bytes > limit_) return false;
  used_ += bytes;
  EvictToLimit(evicted);
  return true;
}

int64_t Workspace::IdleBytes() const {
  int64_t total = 0;
  for (const auto& [bytes, buffer] : idle_) total += bytes;
  return total;
}

void Workspace::EvictToLimit(Buffers& evicted) {
  while (!idle_.empty() && used_ + IdleBytes() > limit_) {
    evicted.insert(idle_.extract(idle_.begin()));
  }
}

}  // namespace attnd::cpu
