#include "client/cpp/transport/servers.h"

#include <algorithm>
#include <utility>

namespace attnd::client {
namespace {

// gRPC resolves a name again only when a connection ends, so it would never see a new server.
constexpr absl::Duration kLookupPeriod = absl::Seconds(30);
// How long a server that says nothing may keep a client from the next one.
constexpr absl::Duration kProbeTimeout = absl::Seconds(5);
constexpr size_t kMostOthersHandles = 4096;

// Returns the server's epoch.
absl::StatusOr<uint64_t> Probe(Connection& server, ServerSet::Want want, const Budget& budget) {
  v1::GetStatusResponse status;
  absl::Status sent = server.Send("GetStatus", Encoder(), status, budget);
  if (!sent.ok()) return sent;
  if (status.draining() && want != ServerSet::Want::kAllWithDraining) {
    return Tagged(ErrorTag::kDraining,
                  absl::UnavailableError(absl::StrCat("attnd at ", server.transport().address(),
                                                      " is draining, and takes no new state")));
  }
  return status.epoch();
}

}  // namespace

Endpoint EndpointOf(const Target& target, std::string address, std::shared_ptr<Secrets> secrets) {
  const std::string& name = secrets->given().server_name;
  const std::string& host = name.empty() ? target.host : name;
  std::string authority;
  if (!host.empty()) {
    const bool ipv6 = host.find(':') != std::string::npos;
    authority = absl::StrCat(ipv6 ? "[" : "", host, ipv6 ? "]:" : ":", target.port);
  }
  return {.address = std::move(address),
          .authority = authority,
          .secrets = std::move(secrets),
          .direct = target.BypassesProxies()};
}

ServerSet::ServerSet(Target target, std::shared_ptr<Secrets> secrets)
    : target_(std::move(target)), secrets_(std::move(secrets)) {}

ServerSet::Server ServerSet::Any() {
  std::unique_lock lock(mutex_);
  if (any_ != nullptr && absl::Now() < looked_up_at_ + kLookupPeriod) return any_;
  looked_up_at_ = absl::Now();
  lock.unlock();
  std::vector<std::string> addresses = target_.Addresses();
  lock.lock();
  if (any_ == nullptr || (!addresses.empty() && addresses != any_addresses_)) {
    Endpoint endpoint = EndpointOf(target_, target_.text, secrets_);
    endpoint.origin = origin_;
    endpoint.balanced = target_.custom || AreSeveralServers(addresses);
    any_ = std::make_shared<Connection>(std::move(endpoint));
    any_addresses_ = std::move(addresses);
  }
  return any_;
}

absl::StatusOr<std::vector<std::string>> ServerSet::Addresses(const Budget& budget) {
  if (absl::Status status = origin_.Check(); !status.ok()) return status;
  std::vector<std::string> addresses = target_.Addresses();
  absl::Status failure = absl::UnavailableError(
      absl::StrCat("attnd at ", target_.text, " is unavailable: its name cannot be resolved"));
  // If only gRPC can resolve the target, its servers are found by noting each peer that answers as
  // the balancer rotates.
  for (size_t repeats = 0; target_.custom && repeats < addresses.size() + 8; ++repeats) {
    v1::GetStatusResponse status;
    std::string peer;
    if (absl::Status sent = Any()->transport().Send("GetStatus", {}, status, budget, &peer);
        !sent.ok()) {
      failure = std::move(sent);
      break;
    }
    if (std::ranges::count(addresses, peer) > 0) continue;
    addresses.insert(std::ranges::upper_bound(addresses, peer), peer);
    repeats = 0;
  }
  if (!addresses.empty()) return addresses;
  // State must stay with one address, unless only a proxy can resolve the name.
  if (target_.UsesProxy()) return std::vector{target_.text};
  return failure;
}

ServerSet::Server ServerSet::At(const std::string& address) {
  const std::lock_guard lock(mutex_);
  Server& server = known_[address].server;
  if (server == nullptr) {
    server = std::make_shared<Connection>(EndpointOf(target_, address, secrets_));
  }
  return server;
}

ServerSet::Server ServerSet::Identify(const Server& server, uint64_t epoch) {
  const std::lock_guard lock(mutex_);
  for (const auto& [address, known] : known_) {
    if (known.epoch == epoch) return known.server;
  }
  known_[server->transport().address()] = {server, epoch};
  return server;
}

absl::StatusOr<std::vector<ServerSet::Server>> ServerSet::Find(Want want, const Budget& budget,
                                                               absl::Status* silent) {
  const absl::StatusOr<std::vector<std::string>> listed = Addresses(budget);
  if (!listed.ok()) return listed.status();
  const std::vector<std::string>& addresses = *listed;
  std::unique_lock lock(mutex_);
  std::erase_if(known_, [&](const auto& entry) {
    return entry.second.server.use_count() == 1 && std::ranges::count(addresses, entry.first) == 0;
  });
  const size_t first = want == Want::kNext ? turn_++ % addresses.size() : 0;
  lock.unlock();

  std::vector<Server> found;
  absl::Status failure;
  for (size_t i = 0; i < addresses.size(); ++i) {
    const Server server = At(addresses[(first + i) % addresses.size()]);
    Budget probe = budget;
    if (AreSeveralServers(addresses)) {
      probe.deadline = std::min(budget.deadline, absl::Now() + kProbeTimeout);
    }
    const absl::StatusOr<uint64_t> epoch = Probe(*server, want, probe);
    absl::Status status = epoch.status();
    if (absl::IsDeadlineExceeded(status) && probe.deadline < budget.deadline) {
      status = absl::UnavailableError(absl::StrCat("attnd at ", server->transport().address(),
                                                   " is unavailable: it does not answer"));
    }
    if (!status.ok() && !absl::IsUnavailable(status)) return status;
    // "Connection refused" is the least informative failure, so any other replaces it.
    if (!status.ok() && (failure.ok() || !Has(ErrorTag::kGone, status))) failure = status;
    if (!status.ok()) continue;
    const Server same = Identify(server, *epoch);
    if (std::ranges::count(found, same) == 0) found.push_back(same);
    if (want != Want::kNext) continue;
    lock.lock();
    turn_ += i;
    break;
  }
  if (found.empty()) return failure;
  if (silent != nullptr && AreSeveralServers(addresses) && !Has(ErrorTag::kGone, failure)) {
    *silent = failure;
  }
  return found;
}

ServerSet::Server ServerSet::HolderOf(uint64_t handle) {
  const std::lock_guard lock(mutex_);
  for (const auto& [address, known] : known_) {
    if (known.server->Holds(handle)) return known.server;
  }
  const auto noted = others_handles_.find(handle);
  return noted == others_handles_.end() ? nullptr : noted->second;
}

void ServerSet::NoteHolder(uint64_t handle, const Server& server) {
  const std::lock_guard lock(mutex_);
  if (others_handles_.size() >= kMostOthersHandles) others_handles_.erase(others_handles_.begin());
  others_handles_[handle] = server;
}

absl::StatusOr<std::vector<Client>> FindServers(const Client& client, ServerSet::Want want,
                                                const Budget& budget) {
  if (client.server_set() == nullptr) {
    const absl::StatusOr<uint64_t> epoch = Probe(*client.connection(), want, budget);
    if (!epoch.ok()) return epoch.status();
    return std::vector{client};
  }
  const auto servers = client.server_set()->Find(want, budget);
  if (!servers.ok()) return servers.status();
  return std::vector<Client>(servers->begin(), servers->end());
}

absl::Status OnHolder(const Client& client, uint64_t handle, const Budget& budget,
                      absl::FunctionRef<absl::Status(const Client&)> call) {
  ServerSet* const set = client.server_set().get();
  if (set == nullptr) return call(client);
  if (const auto server = handle == 0 ? set->Any() : set->HolderOf(handle)) {
    return call(Client(server));
  }
  absl::Status answer;  // The call has its own retries.
  const absl::Status searched = Retry(budget, [&] {
    absl::Status silent;
    const auto servers = set->Find(ServerSet::Want::kAllWithDraining, budget, &silent);
    if (!servers.ok()) return servers.status();
    for (const ServerSet::Server& server : *servers) {
      answer = call(Client(server));
      if (answer.ok()) set->NoteHolder(handle, server);
      if (!IsCacheLost(answer)) return absl::OkStatus();
    }
    return silent;
  });
  return searched.ok() ? answer : searched;
}

}  // namespace attnd::client
