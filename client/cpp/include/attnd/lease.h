// Leases, which own all that the server keeps between calls.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/client.h"

namespace attnd::client {

class LeaseState;

// Renews itself on a thread of its own. Its const functions, and those of what it owns, are
// thread-safe.
class Lease {
 public:
  // Takes the next of the client's servers that answers and is not draining. If this process dies,
  // the server frees what the lease owns after `ttl`.
  static absl::StatusOr<Lease> Open(const Client& client, absl::Duration ttl = absl::Seconds(60),
                                    const CallOptions& options = {});

  Lease(Lease&&) noexcept = default;
  Lease& operator=(Lease&& other) noexcept;
  // Closes it. If the server does not answer within a second, the lease is left to expire.
  ~Lease();

  uint64_t handle() const;

  // A client of the lease's server alone.
  const Client& client() const;

  // "cache lost" once a renewal finds the lease gone or it is closed, and for as long as nothing
  // has listened at its server's address for `ttl`. Renewals go on through any outage.
  absl::Status status() const;

  // Frees all that it owns. Objects that outlive it get "cache lost".
  absl::Status Close(const CallOptions& options = {});

  // Leaves it to expire, as if this process had died.
  void StopRenewing() { renewer_ = {}; }

  // For the library's other classes.
  const std::shared_ptr<LeaseState>& state() const { return state_; }

 private:
  explicit Lease(std::shared_ptr<LeaseState> state);

  std::shared_ptr<LeaseState> state_;
  std::jthread renewer_;
};

// A pool, a sequence, a region or a weight. It is freed with the object. If the server does not
// answer within a second, the lease's thread takes that over.
class Leased {
 public:
  enum class Kind : uint8_t { kBorrowed, kPool, kSequence, kRegion, kWeight };

  uint64_t handle() const { return handle_; }
  // Of its server.
  const std::string& address() const;

  // Frees it now, and returns the outcome. Later calls on it get "cache lost".
  absl::Status Release(const CallOptions& options = {});

 protected:
  Leased(std::shared_ptr<LeaseState> lease, Kind kind, uint64_t handle);
  Leased(Leased&& other) noexcept;
  Leased& operator=(Leased&& other) noexcept;
  ~Leased();

  const std::shared_ptr<LeaseState>& lease() const { return lease_; }
  void Disown() { kind_ = Kind::kBorrowed; }

 private:
  std::shared_ptr<LeaseState> lease_;
  Kind kind_;
  uint64_t handle_;
};

}  // namespace attnd::client
