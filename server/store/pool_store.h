// Makes, finds and frees pools and their sequences.
#pragma once

#include "server/store/kv/sequence_lock.h"
#include "server/store/registry.h"

namespace attnd::store {

enum class Lineage : uint8_t { kRoot, kFork };

class PoolStore {
 public:
  explicit PoolStore(Registry& registry) : registry_(registry) {}

  // It blocks, and belongs on the housekeeper's thread.
  absl::StatusOr<Handle> Create(const Request& request, const PoolSpec& spec);
  absl::StatusOr<Selection> Find(const Identity& caller, Handle handle);
  void Delete(const Identity& caller, Handle handle);
  // Room for a kept selection on the pool's device, which the pool's owner is charged for. It
  // blocks.
  absl::StatusOr<std::shared_ptr<DeviceMemory>> AllocateSelection(const Pool& pool, int64_t bytes);

  // Gives new sequences of one pool to the request's lease. It releases them if it cannot, or if
  // the request turns out to be a retry.
  absl::StatusOr<std::vector<Handle>> AddSequences(const Request& request,
                                                   const Sequences& sequences, Lineage lineage);
  // `handles`, which errors call `field`, must be of one pool. With no `pool` there must be one.
  absl::StatusOr<Selection> FindSequences(const Identity& caller, const char* field,
                                          std::span<const Handle> handles,
                                          std::shared_ptr<Pool> pool = nullptr);
  void ReleaseSequences(const Identity& caller, std::span<const Handle> handles);

 private:
  absl::StatusOr<Handle> CreateOn(DeviceQuota& target, const Request& request, PoolSpec spec);

  Registry& registry_;
};

}  // namespace attnd::store
