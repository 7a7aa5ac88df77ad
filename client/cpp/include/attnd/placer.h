// Chooses servers for pools and weights, and opens their leases.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "attnd/pool.h"
#include "attnd/weight.h"

namespace attnd::client {

// Thread-safe. New state goes to each server in turn, but not to one that is draining or full. A
// fused step needs its pool and weights together, so a weight goes beside the last pool or weight,
// and a pool beside live weights.
class Placer {
 public:
  explicit Placer(Client client) : client_(std::move(client)) {}
  // Frees the weights that it has uploaded.
  ~Placer();

  // Each pool has a lease of its own, which ends with the pointer's last copy. It also numbers its
  // own writes, so to take a sequence over from another object, inspect it first.
  absl::StatusOr<std::shared_ptr<const Pool>> CreatePool(const v1::PoolSpec& spec,
                                                         const CallOptions& options = {});
  // Finds a pool that someone else made, and which stays theirs.
  absl::StatusOr<std::shared_ptr<const Pool>> OpenPool(uint64_t handle,
                                                       const CallOptions& options = {});

  // As Weight::UploadViews. Tensors on one of the server's GPUs stay on that GPU by default.
  absl::StatusOr<std::shared_ptr<const Weight>> Upload(const v1::WeightSpec& spec,
                                                       std::span<const TensorView> tensors,
                                                       const CallOptions& options = {});

 private:
  std::shared_ptr<const Pool> Keep(Lease lease, Pool pool);

  const Client client_;
  std::mutex mutex_;
  std::shared_ptr<Connection> home_;           // Where the last pool or weight went.
  std::shared_ptr<Lease> lease_;               // Of the last weight.
  std::vector<std::weak_ptr<Lease>> weights_;  // Each one's lease, for as long as the weight lives.
};

}  // namespace attnd::client
