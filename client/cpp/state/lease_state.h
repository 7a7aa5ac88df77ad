// What a lease shares with its thread and with the objects that it owns.
#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "attnd/lease.h"
#include "client/cpp/transport/connection.h"

namespace attnd::client {

class LeaseState {
 public:
  LeaseState(Client client, const v1::Lease& lease)
      : client_(std::move(client)),
        handle_(lease.lease()),
        ttl_(absl::Seconds(lease.ttl_seconds())),
        region_key_(lease.region_key()) {}

  const Client& client() const { return client_; }
  Connection& connection() const { return *client_.connection(); }
  uint64_t handle() const { return handle_; }
  const std::string& region_key() const { return region_key_; }
  const OwningProcess& origin() const { return connection().settings()->origin; }
  absl::Status status() const;

  // For the calls of its pools. They are the process's, unless it has been given its own.
  WriteNumbers& numbers() const { return numbers_ ? *numbers_ : WriteNumbers::OfProcess(); }
  void NumberSeparately() { numbers_ = WriteNumbers::Separate(); }

  // Renews the lease, and frees what destructors could not, until it is stopped or the server says
  // that it is lost.
  void Keep(const std::stop_token& stop);
  absl::Status Close(const CallOptions& options);

  // Only sequences may be several.
  absl::Status Free(Leased::Kind kind, std::span<const uint64_t> handles,
                    const CallOptions& options) const;
  // Frees from a destructor. After one such call gets no answer, later ones are queued for the
  // lease's thread, so that their waits do not add up.
  void Drop(Leased::Kind kind, std::span<const uint64_t> handles);

 private:
  void End(absl::Status why);
  void FreeDropped(const CallOptions& options);

  const Client client_;
  const uint64_t handle_;
  const absl::Duration ttl_;
  const std::string region_key_;
  std::unique_ptr<WriteNumbers> numbers_;
  mutable std::mutex mutex_;
  absl::Status ended_;
  absl::Status refused_;  // Set while connections have been refused for a whole TTL.
  std::deque<std::pair<Leased::Kind, std::vector<uint64_t>>> dropped_;
};

}  // namespace attnd::client
