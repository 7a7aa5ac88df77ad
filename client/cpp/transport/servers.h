// Which of a target's servers a call goes to.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/transport/connection.h"
#include "client/cpp/transport/target.h"

namespace attnd::client {

// Thread-safe. Stateless calls go through gRPC's resolver and balancer. State needs a connection to
// its server's own address, which outlasts that server's place in DNS.
class ServerSet {
 public:
  using Server = std::shared_ptr<Connection>;
  enum class Want : uint8_t { kNext, kAll, kAllWithDraining };

  ServerSet(Target target, std::shared_ptr<Secrets> secrets);

  const std::string& text() const { return target_.text; }

  // For stateless calls.
  Server Any();

  // One attempt to find servers that answer. It fails if there are none. kNext takes them in turn.
  // `silent` gets the error of another server that did not answer, but may still be there.
  absl::StatusOr<std::vector<Server>> Find(Want want, const Budget& budget,
                                           absl::Status* silent = nullptr);

  // Null unless the handle was made through this target, or has been noted.
  Server HolderOf(uint64_t handle);
  void NoteHolder(uint64_t handle, const Server& server);

 private:
  struct Known {
    Server server;
    uint64_t epoch = 0;
  };

  // There is at least one.
  absl::StatusOr<std::vector<std::string>> Addresses(const Budget& budget);
  Server At(const std::string& address);
  // One server may have several addresses, and keeps the first by which it was known.
  Server Identify(const Server& server, uint64_t epoch);

  const OwningProcess origin_;
  const Target target_;
  const std::shared_ptr<Secrets> secrets_;
  std::mutex mutex_;
  Server any_;
  std::vector<std::string> any_addresses_;
  absl::Time looked_up_at_ = absl::InfinitePast();
  std::map<std::string, Known> known_;
  std::map<uint64_t, Server> others_handles_;
  size_t turn_ = RandomId();
};

Endpoint EndpointOf(const Target& target, std::string address, std::shared_ptr<Secrets> secrets);

// One attempt to find servers, for any kind of client.
absl::StatusOr<std::vector<Client>> FindServers(const Client& client, ServerSet::Want want,
                                                const Budget& budget);

inline uint64_t AnyRegionOf(const v1::RegionUse& use) {
  return std::max({use.out().region(), use.lse().region(), use.await_event_of()});
}

// Runs `call` with a client of the server that holds `handle`, or of any server if that is 0.
// Another client's handle is offered to each server, as a refused call changes nothing. It is lost
// only if none is left that might hold it.
absl::Status OnHolder(const Client& client, uint64_t handle, const Budget& budget,
                      absl::FunctionRef<absl::Status(const Client&)> call);

// As OnHolder, for a call that has a response.
template <typename Call>
auto Route(const Client& client, uint64_t handle, const Budget& budget, const Call& call) {
  if (client.server_set() == nullptr) return call(client);
  decltype(call(client)) result;
  absl::Status status = OnHolder(client, handle, budget, [&](const Client& server) {
    result = call(server);
    return result.status();
  });
  if (!status.ok()) result = std::move(status);
  return result;
}

}  // namespace attnd::client
