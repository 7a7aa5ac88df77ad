// Which of a target's servers a call goes to.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/cpp/transport/connection.h"

namespace attnd::client {

using Server = std::shared_ptr<Connection>;
using ServerCall = absl::FunctionRef<absl::Status(const Server&, const Budget&)>;

// Thread-safe. State needs a connection to its server's own address, which outlasts that server's
// place in DNS.
class ServerSet {
 public:
  explicit ServerSet(std::shared_ptr<Settings> settings);

  // To whichever of the target's addresses answers first.
  const Server& any() const { return any_; }

  // Runs a stateless call on the next server that passes its health check.
  absl::Status Balance(const Budget& budget, ServerCall call);

  // One attempt to find the servers that answer. It fails if there are none. `silent` gets the
  // error of another server that did not answer, but may still be there.
  absl::StatusOr<std::vector<Server>> Find(bool with_draining, const Budget& budget,
                                           absl::Status* silent = nullptr);

  // One attempt of Offer.
  absl::Status OfferInTurn(const Budget& budget, ServerCall call);

  // Null unless the handle was made through this target, or has been noted.
  Server HolderOf(uint64_t handle);
  void NoteHolder(uint64_t handle, const Server& server);

 private:
  struct Known {
    Server server;
    uint64_t epoch = 0;
    absl::Status health;
    absl::Time health_until = absl::InfinitePast();
  };

  // There is at least one.
  absl::StatusOr<std::vector<std::string>> Addresses(const Budget& budget);
  Server At(const std::string& address);
  // One server may have several addresses, and keeps the first by which it was known.
  absl::StatusOr<Server> Identify(const std::string& address, bool with_draining, bool alone,
                                  const Budget& budget);
  absl::Status HealthOf(const std::string& address, const Budget& budget);
  void NoteHealth(const std::string& address, const absl::Status& health, absl::Duration stands);

  const std::shared_ptr<Settings> settings_;
  const Server any_;
  std::mutex mutex_;
  std::vector<std::string> addresses_;  // As last looked up.
  absl::Time looked_up_at_ = absl::InfinitePast();
  std::map<std::string, Known> known_;
  std::map<uint64_t, Server> others_handles_;
  std::atomic<size_t> next_call_ = RandomId();
  std::atomic<size_t> next_state_ = RandomId();
};

const std::shared_ptr<Settings>& SettingsOf(const Client& client);

// Has `call` make state on `near`, unless that is null, gone or draining, or else on the next
// server that answers, is not draining and has room.
absl::Status Offer(const Client& client, const Server& near, const Budget& budget, ServerCall call);

inline uint64_t AnyRegionOf(const v1::RegionUse& use) {
  return std::max({use.out().region(), use.lse().region(), use.await_event_of()});
}

// Runs `call` on the server that holds `handle`, or on any server if that is 0. Another client's
// handle is offered to each server, as a refused call changes nothing. It is lost only if none is
// left that might hold it.
absl::Status OnHolder(const Client& client, uint64_t handle, const Budget& budget, ServerCall call);

// As OnHolder, for a call that has a result.
template <typename Call>
auto Route(const Client& client, uint64_t handle, const Budget& budget, const Call& call) {
  decltype(call(Server(), budget)) result;
  absl::Status status =
      OnHolder(client, handle, budget, [&](const Server& server, const Budget& own) {
        result = call(server, own);
        return result.status();
      });
  if (!status.ok()) result = std::move(status);
  return result;
}

}  // namespace attnd::client
