// Whether and where the calls on one server can share memory with it.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/state/shared_memory.h"
#include "client/cpp/transport/servers.h"

namespace attnd::client {

// The server's name for the GPU of that ordinal, if it is `wanted` or that is empty. Otherwise "".
absl::StatusOr<std::string> NameOfGpu(Connection& server, int gpu, const std::string& wanted,
                                      const Budget& budget);

// One attempt to open a lease for the library's own use.
inline absl::StatusOr<Lease> LeaseOn(const Server& server, const Budget& budget) {
  return Lease::Open(Client(server), server->settings()->options.lease_ttl, budget.Once().Left());
}

// Thread-safe.
class Sharing {
 public:
  // With no `lease`, it opens one when it first has something to share.
  Sharing(Server server, std::shared_ptr<LeaseState> lease)
      : server_(std::move(server)), lease_(std::move(lease)) {}

  const Server& server() const { return server_; }
  // Null until it has shared something, unless it was given one.
  std::shared_ptr<LeaseState> lease();

  // Whether so much memory there has not been refused lately.
  bool MayShare(int gpu, int64_t bytes);
  // Memory on the host, or on a GPU that is the server's `device`, or any of its devices if that is
  // empty. Null if it cannot be had.
  absl::StatusOr<std::shared_ptr<SharedMemory>> Share(int gpu, const std::string& device,
                                                      int64_t bytes, const Budget& budget);

  // Memory on a GPU that the server's `device`, another GPU of the machine, maps as its peer. Null
  // if it cannot.
  std::shared_ptr<SharedMemory> ShareWithPeer(int gpu, const std::string& device, int64_t bytes,
                                              const Budget& budget);
  // Why Share last gave null there.
  absl::Status RefusalOn(int gpu);

  // As Share, for the caller to keep its tensors in.
  absl::StatusOr<SharedBuffer> Expose(int gpu, const std::string& device, int64_t bytes,
                                      const Budget& budget);
  // Such memory that the server can use `view` in, or null.
  std::shared_ptr<SharedMemory> Holding(const TensorView& view);

  // Whether the server has forgotten the lease.
  bool Lost(const Budget& budget);
  // Closes a lease of its own, so that the regions need no calls to free them.
  void Close() { own_lease_.reset(); }

 private:
  struct Refusal {
    int64_t bytes = 0;
    absl::Time until = absl::InfinitePast();
    bool reported = false;
    absl::Status why = absl::FailedPreconditionError("the server shares no memory there");
  };

  uint64_t LeaseHandle();  // 0 if it has none yet.
  absl::StatusOr<SharedMemory> TryShare(int gpu, const std::string& device, int64_t bytes,
                                        const Budget& budget);

  const Server server_;
  std::mutex mutex_;
  std::shared_ptr<LeaseState> lease_;
  std::optional<Lease> own_lease_;
  std::map<int, Refusal> refusals_;  // By GPU.
  std::vector<std::weak_ptr<SharedMemory>> exposed_;
};

}  // namespace attnd::client
