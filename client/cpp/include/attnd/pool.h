// Paged K/V on the server.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/cache.h"
#include "attnd/lease.h"

namespace attnd::client {

class Sessions;

class Pool : public Leased, public Cache {
 public:
  using Leased::Release;

  static absl::StatusOr<Pool> Create(const Lease& lease, const v1::PoolSpec& spec,
                                     const CallOptions& options = {});

  // A pool that someone else made. The object does not delete it.
  static absl::StatusOr<Pool> Borrow(const Lease& lease, uint64_t handle,
                                     const CallOptions& options = {});

  // The server's copy, which names the device that it chose.
  const v1::PoolSpec& spec() const { return spec_; }

  absl::StatusOr<v1::Pool> Inspect(const CallOptions& options = {}) const;
  // Frees it, whoever made it.
  absl::Status Delete(const CallOptions& options = {}) const;

  absl::StatusOr<v1::Execution> Step(const Batch& batch, const v1::StepRequest& settings,
                                     const Tensors& tensors,
                                     const CallOptions& options = {}) const override;
  absl::StatusOr<Channel> OpenChannel(const ChannelOptions& wanted = {},
                                      const CallOptions& options = {}) const override;
  absl::StatusOr<std::vector<uint64_t>> CreateSequences(
      int64_t count, const CallOptions& options = {}) const override;
  absl::StatusOr<std::vector<uint64_t>> Fork(Handles parents,
                                             const CallOptions& options = {}) const override;
  absl::Status Truncate(Handles sequences, std::span<const int64_t> lengths,
                        const CallOptions& options = {}) const override;
  // These two need their options, or `{}` could mean the pool's own Inspect or Release.
  absl::StatusOr<v1::InspectSequencesResponse> Inspect(Handles sequences,
                                                       const CallOptions& options) const override;
  absl::Status Release(Handles sequences, const CallOptions& options) const override;
  void Discard(Handles sequences) const override;

  // As Client::Share, for this object's steps.
  absl::StatusOr<SharedBuffer> Share(int64_t bytes, int gpu = TensorView::kHost,
                                     const CallOptions& options = {}) const;

  // The rest are for a caller's pool. Too many pages for one message go in several, and those
  // before a failure have then been written. Their views must be on the host. A group that keeps
  // a scale for each token and head refuses the forms that have only `k` and `v`.

  absl::StatusOr<v1::ReadPagesResponse> ReadPages(int64_t layer, std::span<const int64_t> pages,
                                                  const CallOptions& options = {}) const;
  absl::Status ReadPages(int64_t layer, std::span<const int64_t> pages, const TensorView& k,
                         const TensorView& v, const CallOptions& options = {}) const;
  absl::Status ReadPages(int64_t layer, std::span<const int64_t> pages, const PageTensors& tensors,
                         const CallOptions& options = {}) const;

  // With v_in_k, `v` is an empty message. Tensors in a region are never split.
  absl::Status WritePages(int64_t layer, std::span<const int64_t> pages, const v1::Tensor& k,
                          const v1::Tensor& v, const CallOptions& options = {}) const;
  absl::Status WritePages(int64_t layer, std::span<const int64_t> pages, const TensorView& k,
                          const TensorView& v, const CallOptions& options = {}) const;
  absl::Status WritePages(int64_t layer, std::span<const int64_t> pages,
                          const v1::ReadPagesResponse& read, const CallOptions& options = {}) const;
  absl::Status WritePages(int64_t layer, std::span<const int64_t> pages, const PageTensors& tensors,
                          const CallOptions& options = {}) const;

  // In every layer of the group.
  absl::Status CopyPages(int64_t group, std::span<const int64_t> sources,
                         std::span<const int64_t> targets, const CallOptions& options = {}) const;

 private:
  Pool(const Lease& lease, Kind kind, const v1::Pool& pool);

  v1::PoolSpec spec_;
  std::shared_ptr<Sessions> sessions_;
};

}  // namespace attnd::client
