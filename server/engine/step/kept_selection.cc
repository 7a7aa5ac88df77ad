#include "server/engine/step/kept_selection.h"

#include <algorithm>
#include <bit>

#include "absl/hash/hash.h"
#include "kernels/base/status_macros.h"
#include "server/base/errors.h"

namespace attnd::engine {
namespace {

constexpr int64_t kLeastBytes = 1 << 12;

uint64_t DigestOfQueries(const store::Batch& batch) {
  uint64_t digest = 0;
  for (const auto& stored : batch.selection.sequences) {
    digest = absl::HashOf(digest, stored->handle, stored->truncations);
  }
  for (const Sequence& sequence : batch.sequences) {
    digest = absl::HashOf(digest, sequence.queries, sequence.query_position);
  }
  return digest;
}

std::optional<uint64_t> DigestOfSlots(const store::Batch& batch, int32_t group) {
  if (batch.caller_tables.empty() || !batch.caller_tables[group].slots) return std::nullopt;
  return batch.caller_tables[group].slots_digest;
}

absl::Status Stale() {
  return Unmet(
      "use_selection is set, but the last Select was kept for other sequences, queries or "
      "positions: select again");
}

}  // namespace

absl::StatusOr<KeyLists> KeptSelection::Lists() const {
  if (lists_) return *lists_;
  return Unmet("use_selection is set, but no Select of this step has had select.keep");
}

bool KeptSelection::HasRoom(const store::Pool& pool, int64_t bytes) const {
  return storage_ != nullptr && device_ == pool.device.get() && bytes <= storage_->charge.amount();
}

absl::Status KeptSelection::MakeRoom(store::PoolStore& pools, const store::Pool& pool,
                                     int64_t bytes) {
  Forget();
  storage_ = nullptr;
  // Batches that grow a little at a time then seldom allocate.
  const auto size = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(bytes, kLeastBytes)));
  ATTND_ASSIGN(storage_, pools.AllocateSelection(pool, size));
  device_ = pool.device.get();
  return absl::OkStatus();
}

KeptSelection::Storage KeptSelection::Keep(const store::Batch& batch, int32_t group,
                                           const KeyLists& lists) {
  lists_ = lists;
  pool_ = batch.selection.pool->handle;
  rows_ = batch.queries();
  queries_digest_ = DigestOfQueries(batch);
  group_ = group;
  slots_digest_ = DigestOfSlots(batch, group);
  return storage_;
}

absl::StatusOr<KeptSelection::Storage> KeptSelection::Use(const store::Batch& batch) const {
  ATTND_TRY(Lists().status());
  // The sizes are compared too, so that no read rests on a digest alone.
  if (batch.selection.pool->handle != pool_ || batch.queries() != rows_ ||
      DigestOfQueries(batch) != queries_digest_) {
    return Stale();
  }
  const std::optional<uint64_t> slots = DigestOfSlots(batch, group_);
  if (slots && slots_digest_ && slots != slots_digest_) return Stale();
  return storage_;
}

}  // namespace attnd::engine
