// Sequences, in a pool whose pages are the server's.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/lease.h"
#include "attnd/pool.h"

namespace attnd::client {

class Sequence : public Leased {
 public:
  static absl::StatusOr<std::vector<Sequence>> Create(const Lease& lease, const Pool& pool,
                                                      int64_t count,
                                                      const CallOptions& options = {});

  // The child shares this one's pages until either writes there, and has the same lease.
  absl::StatusOr<Sequence> Fork(const CallOptions& options = {}) const;

  // Cuts every layer to `length` tokens.
  absl::Status Truncate(int64_t length, const CallOptions& options = {}) const;

  absl::StatusOr<v1::SequenceState> Inspect(const CallOptions& options = {}) const;

  // The same for many sequences of one pool, in one call that takes effect whole or not at all.
  using Handles = std::span<const uint64_t>;
  static absl::StatusOr<std::vector<Sequence>> ForkAll(const Lease& lease, Handles parents,
                                                       const CallOptions& options = {});
  static absl::Status TruncateAll(const Client& client, Handles sequences,
                                  std::span<const int64_t> lengths,
                                  const CallOptions& options = {});
  static absl::StatusOr<v1::InspectSequencesResponse> InspectAll(const Client& client,
                                                                 Handles sequences,
                                                                 const CallOptions& options = {});
  static absl::Status ReleaseAll(std::span<Sequence> sequences, const CallOptions& options = {});

 private:
  using Leased::Leased;

  static absl::StatusOr<std::vector<Sequence>> Own(
      const std::shared_ptr<LeaseState>& lease, const absl::StatusOr<std::vector<uint64_t>>& made);
};

}  // namespace attnd::client
