// The result of a Select, which stays on the device for the later layers of its step.
#pragma once

#include <memory>
#include <optional>

#include "server/store/kv/batch.h"
#include "server/store/pool_store.h"

namespace attnd::engine {

// A stream or a channel has one, and its memory serves step after step. It takes one layer at a
// time, in the order in which they will run. A failed layer ends its step or its stream, so a
// Select counts as done once it has been reserved, while it may still be on the device.
class KeptSelection {
 public:
  // A layer holds this until the device has ended it, as a later Select may need a larger one.
  using Storage = std::shared_ptr<const store::DeviceMemory>;

  // FAILED_PRECONDITION when nothing is kept.
  absl::StatusOr<KeyLists> Lists() const;
  void Forget() { lists_.reset(); }

  bool HasRoom(const store::Pool& pool, int64_t bytes) const;
  // It blocks, and forgets what is kept.
  absl::Status MakeRoom(store::PoolStore& pools, const store::Pool& pool, int64_t bytes);

  // These two need the turn of the batch's sequences.
  // For a Select on a layer of `group`, once there is room.
  Storage Keep(const store::Batch& batch, int32_t group, const KeyLists& lists);
  // FAILED_PRECONDITION unless it was kept for the batch's queries.
  absl::StatusOr<Storage> Use(const store::Batch& batch) const;

 private:
  Storage storage_;
  const Device* device_ = nullptr;

  std::optional<KeyLists> lists_;
  store::Handle pool_ = 0;
  int32_t rows_ = 0;
  uint64_t queries_digest_ = 0;
  // In a caller's pool, only their slots tell apart sequences of equal lengths.
  int32_t group_ = 0;
  std::optional<uint64_t> slots_digest_;
};

}  // namespace attnd::engine
