// A client's memory, mapped into the server.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "kernels/api/backend.h"
#include "server/store/leases/lease.h"
#include "server/store/leases/quota.h"

namespace attnd::store {

inline constexpr int64_t kMaxRegionSize = int64_t{1} << 50;
// Pinning makes every page resident, and launches on the GPU wait for it.
inline constexpr int64_t kMaxPinnedRegionSize = int64_t{1} << 30;

struct RegionMemory {
  std::unique_ptr<Buffer> buffer;
  std::unique_ptr<Buffer> pinned;  // May be null. It ends before the mapping.
  int64_t size = 0;
  std::string device;              // Empty for host memory.
  std::unique_ptr<Signal> signal;  // May be null.
};

// Maps the first `size` bytes of a memfd that cannot shrink. The descriptor is not kept.
absl::StatusOr<RegionMemory> MapMemfd(int descriptor, int64_t size);

// Memory of the server's own. Its pages are taken as they are touched.
absl::StatusOr<RegionMemory> MapZeros(int64_t size);

// Thread-safe.
class Region {
 public:
  Region(RegionMemory memory, Charge charge)
      : charge_(std::move(charge)), memory_(std::move(memory)) {}

  const RegionMemory& memory() const { return memory_; }

  // Raises the generation, and calls `done`, on any thread, once the uses before now have ended.
  void Fence(uint64_t generation, std::function<void()> done);

  // Set once, by the store.
  Handle handle = 0;
  std::shared_ptr<Lease> lease;

 private:
  friend class RegionUse;

  struct Waiter {
    uint64_t before;  // It waits for the uses with lower serial numbers.
    std::function<void()> done;
  };

  const Charge charge_;
  const RegionMemory memory_;
  std::mutex mutex_;
  uint64_t generation_ = 0;
  uint64_t next_serial_ = 0;
  std::vector<uint64_t> uses_;  // Rising.
  std::vector<Waiter> fences_;
};

// One call's use of a region. It keeps the memory mapped and the lease alive, and holds up fences.
class RegionUse {
 public:
  explicit RegionUse(std::shared_ptr<Region> region);
  RegionUse(RegionUse&&) noexcept = default;
  ~RegionUse();

  const RegionMemory& memory() const { return region_->memory(); }
  Handle handle() const { return region_->handle; }
  // The region's, when the use began.
  uint64_t generation() const { return generation_; }

 private:
  std::shared_ptr<Region> region_;
  LeaseHold hold_;
  uint64_t serial_ = 0;
  uint64_t generation_ = 0;
};

}  // namespace attnd::store
