// Paged K/V on the server.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "attnd/lease.h"

namespace attnd::client {

class Pool : public Leased {
 public:
  static absl::StatusOr<Pool> Create(const Lease& lease, const v1::PoolSpec& spec,
                                     const CallOptions& options = {});

  // A pool that someone else made. The object does not delete it.
  static absl::StatusOr<Pool> Borrow(const Lease& lease, uint64_t handle,
                                     const CallOptions& options = {});

  // The server's copy, which names the device that it chose.
  const v1::PoolSpec& spec() const { return spec_; }

  absl::StatusOr<v1::Pool> Inspect(const CallOptions& options = {}) const;

  // The rest are for a caller's pool. Too many pages for one message go in several, and those
  // before a failure have then been written.

  absl::StatusOr<v1::ReadPagesResponse> ReadPages(int64_t layer, std::span<const int64_t> pages,
                                                  const CallOptions& options = {}) const;

  // With v_in_k, `v` is an empty message. Tensors in a region are never split.
  absl::Status WritePages(int64_t layer, std::span<const int64_t> pages, const v1::Tensor& k,
                          const v1::Tensor& v, const CallOptions& options = {}) const;

  // In every layer of the group.
  absl::Status CopyPages(int64_t group, std::span<const int64_t> sources,
                         std::span<const int64_t> targets, const CallOptions& options = {}) const;

 private:
  Pool(const Lease& lease, Kind kind, const v1::Pool& pool);

  v1::PoolSpec spec_;
};

}  // namespace attnd::client
