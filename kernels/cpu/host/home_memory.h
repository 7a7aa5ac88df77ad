// Puts the parts of a buffer in the NUMA nodes that they belong in.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kernels/api/backend.h"
#include "kernels/cpu/host/host.h"

namespace attnd::cpu {

// Asks that whole pages, which nothing has touched, come from one node or from several in turn.
// When those are full, others serve.
absl::Status BindToNodes(std::span<std::byte> pages, std::span<const int> nodes);

// Thread-safe.
class HomeMemory {
 public:
  using Binder = std::function<absl::Status(std::span<std::byte>, std::span<const int>)>;

  // Each bound segment is a mapping, of which Linux gives a process 65,530 for all purposes.
  static constexpr int64_t kMostBoundSegments = 1 << 13;

  explicit HomeMemory(std::vector<NumaNode> homes, Binder bind = BindToNodes);

  // Why memory is not bound, and what happens instead.
  const absl::Status& refusal() const { return refusal_; }

  // As Device::AllocateInHomes. A system page that holds the end of a segment goes with it. Each
  // page is first touched from its own home, which by Linux's default places it even if unbound.
  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes,
                                                   std::span<const Segment> segments) const;

  // Memory that the calling thread first touches in `work` comes from all homes in turn.
  void Interleaving(const std::function<void()>& work) const;

 private:
  absl::Status TryBinding() const;
  std::vector<int> NodesOf(Homes homes) const;
  void Bind(std::byte* data, std::span<const Segment> segments) const;
  void TouchFromHomes(std::byte* data, std::span<const Segment> segments) const;

  const std::vector<NumaNode> homes_;
  const Binder bind_;
  const absl::Status refusal_;
  const std::shared_ptr<std::atomic<int64_t>> bound_segments_ =
      std::make_shared<std::atomic<int64_t>>();
};

}  // namespace attnd::cpu
