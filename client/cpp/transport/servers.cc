#include "client/cpp/transport/servers.h"

#include <utility>

#include <google/protobuf/wrappers.pb.h>

namespace attnd::client {
namespace {

constexpr absl::Duration kLookupPeriod = absl::Seconds(30);
// How long a server that says nothing may keep a client from the next one.
constexpr absl::Duration kProbeTimeout = absl::Seconds(5);
// For how long an answer about a server's health stands.
constexpr absl::Duration kHealthPeriod = absl::Seconds(1);
constexpr size_t kMostOthersHandles = 4096;

// One attempt, which a silent server ends as UNAVAILABLE after `patience`.
absl::Status Ask(Connection& server, const char* method, const Message& request, Message& response,
                 absl::Duration patience, const Budget& budget) {
  Budget probe = budget;
  probe.deadline = std::min(budget.deadline, Now() + patience);
  Encoder encoder;
  encoder.AddFields(request);
  absl::Status status = server.Send(method, encoder, {response}, probe);
  if (!absl::IsDeadlineExceeded(status) || probe.deadline == budget.deadline) return status;
  return server.Failed(absl::UnavailableError("it does not answer"));
}

// Returns the server's epoch.
absl::StatusOr<uint64_t> Probe(Connection& server, bool with_draining, bool alone,
                               const Budget& budget) {
  v1::GetStatusResponse status;
  ATTND_TRY(Ask(server, "GetStatus", v1::GetStatusRequest(), status,
                alone ? absl::InfiniteDuration() : kProbeTimeout, budget));
  if (!status.draining() || with_draining) return status.epoch();
  return server.Failed(
      Tagged(ErrorTag::kDraining, absl::UnavailableError("it takes no new state")));
}

// Keeps the best reason why no server is to be had: a full one says the most, and that nothing
// listens the least.
void KeepTelling(const absl::Status& status, absl::Status& kept) {
  const auto rank = [](const absl::Status& error) {
    return error.ok() ? 0 : Has(ErrorTag::kGone, error) ? 1 : absl::IsUnavailable(error) ? 2 : 3;
  };
  if (rank(status) > rank(kept)) kept = status;
}

}  // namespace

ServerSet::ServerSet(std::shared_ptr<Settings> settings)
    : settings_(std::move(settings)),
      any_(std::make_shared<Connection>(settings_->target.text, settings_)) {}

absl::StatusOr<std::vector<std::string>> ServerSet::Addresses(const Budget& budget) {
  ATTND_TRY(settings_->valid);
  ATTND_ASSIGN(auto addresses, settings_->target.Addresses(budget));
  // State must stay with one address, unless only a proxy can resolve the name.
  if (addresses.empty() && !settings_->proxy.empty()) addresses = {any_->address()};
  if (addresses.empty()) return any_->Failed(absl::UnavailableError("its name cannot be resolved"));
  const std::lock_guard lock(mutex_);
  std::erase_if(known_, [&](const auto& entry) {
    return entry.second.server.use_count() == 1 && std::ranges::count(addresses, entry.first) == 0;
  });
  looked_up_at_ = Now();
  return addresses_ = addresses;
}

Server ServerSet::At(const std::string& address) {
  const std::lock_guard lock(mutex_);
  Server& server = known_[address].server;
  if (server == nullptr) server = std::make_shared<Connection>(address, settings_);
  return server;
}

absl::StatusOr<Server> ServerSet::Identify(const std::string& address, bool with_draining,
                                           bool alone, const Budget& budget) {
  Server server = At(address);
  ATTND_ASSIGN(const uint64_t epoch, Probe(*server, with_draining, alone, budget));
  const std::lock_guard lock(mutex_);
  for (const auto& [other, known] : known_) {
    if (known.epoch == epoch) return known.server;
  }
  known_[address] = {server, epoch};
  return server;
}

void ServerSet::NoteHealth(const std::string& address, const absl::Status& health,
                           absl::Duration stands) {
  const std::lock_guard lock(mutex_);
  if (const auto found = known_.find(address); found != known_.end()) {
    found->second.health = health;
    found->second.health_until = Now() + stands;
  }
}

absl::Status ServerSet::HealthOf(const std::string& address, const Budget& budget) {
  const Server server = At(address);
  if (const std::lock_guard lock(mutex_); Now() < known_[address].health_until) {
    return known_[address].health;
  }
  // These have the fields of the health service's messages, in which 1 is SERVING.
  google::protobuf::StringValue service;
  google::protobuf::Int32Value state;
  service.set_value("attnd.v1.Attnd");
  // Half the time at most, so that another server can still take the call.
  const absl::Time start = Now();
  absl::Status health = Ask(*server, "/grpc.health.v1.Health/Check", service, state,
                            std::min(kProbeTimeout, (budget.deadline - start) / 2), budget);
  if (health.ok() && state.value() != 1) {
    health = server->Failed(absl::UnavailableError("it fails its health check"));
  }
  // A silent server takes no more than a seventh of the client's time.
  if (health.ok() || absl::IsUnavailable(health)) {
    NoteHealth(address, health,
               health.ok() ? kHealthPeriod : std::max(kHealthPeriod, 6 * (Now() - start)));
  }
  return health;
}

absl::Status ServerSet::Balance(const Budget& budget, ServerCall call) {
  std::unique_lock lock(mutex_);
  std::vector<std::string> addresses = addresses_;
  // The last ones serve on while a lookup is slow, or if it fails.
  const bool due = addresses.empty() || Now() >= looked_up_at_ + kLookupPeriod;
  if (due) looked_up_at_ = Now();
  lock.unlock();
  if (due) addresses = Addresses(budget).value_or(addresses);
  if (!AreSeveralServers(addresses)) return call(any_, budget);
  return Retry(budget, [&] {
    absl::Status failure;
    for (size_t i = 0, first = next_call_; i < addresses.size(); ++i, ++next_call_) {
      const std::string& address = addresses[(first + i) % addresses.size()];
      absl::Status status = HealthOf(address, budget);
      if (status.ok()) {
        status = call(At(address), budget.Once());
        if (IsInDoubt(status)) NoteHealth(address, status, absl::ZeroDuration());
      }
      if (!absl::IsUnavailable(status)) return ++next_call_, status;
      KeepTelling(status, failure);
    }
    for (const std::string& address : addresses) NoteHealth(address, failure, absl::ZeroDuration());
    addresses = Addresses(budget).value_or(addresses);
    return failure;
  });
}

absl::StatusOr<std::vector<Server>> ServerSet::Find(bool with_draining, const Budget& budget,
                                                    absl::Status* silent) {
  ATTND_ASSIGN(const std::vector<std::string> addresses, Addresses(budget));
  const bool several = AreSeveralServers(addresses);
  std::vector<Server> found;
  absl::Status failure;
  for (const std::string& address : addresses) {
    const absl::StatusOr<Server> server = Identify(address, with_draining, !several, budget);
    if (!server.ok() && !absl::IsUnavailable(server.status())) return server.status();
    KeepTelling(server.status(), failure);
    if (server.ok() && std::ranges::count(found, *server) == 0) found.push_back(*server);
  }
  if (found.empty()) return failure;
  if (silent != nullptr && several && !Has(ErrorTag::kGone, failure)) *silent = failure;
  return found;
}

absl::Status ServerSet::OfferInTurn(const Budget& budget, ServerCall call) {
  ATTND_ASSIGN(const std::vector<std::string> addresses, Addresses(budget));
  absl::Status failure;
  for (size_t i = 0, first = next_state_++; i < addresses.size(); ++i, ++next_state_) {
    const absl::StatusOr<Server> server = Identify(addresses[(first + i) % addresses.size()], false,
                                                   !AreSeveralServers(addresses), budget);
    absl::Status status = server.ok() ? call(*server, budget.Once()) : server.status();
    if (!absl::IsUnavailable(status) && !absl::IsResourceExhausted(status)) return status;
    KeepTelling(status, failure);
  }
  return failure;
}

Server ServerSet::HolderOf(uint64_t handle) {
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

const std::shared_ptr<Settings>& SettingsOf(const Client& client) {
  return (client.server_set() ? client.server_set()->any() : client.connection())->settings();
}

absl::StatusOr<std::vector<Client>> Client::Servers(const CallOptions& options,
                                                    bool with_draining) const {
  ATTND_TRY(SettingsOf(*this)->origin.Check());
  const Budget budget = Budget::Stateless(options);
  absl::StatusOr<std::vector<Server>> found = std::vector{connection_};
  ATTND_TRY(Retry(budget, [&] {
    if (connection_ != nullptr) return Probe(*connection_, with_draining, true, budget).status();
    return (found = server_set_->Find(with_draining, budget)).status();
  }));
  return std::vector<Client>(found->begin(), found->end());
}

absl::Status Offer(const Client& client, const Server& near, const Budget& budget,
                   ServerCall call) {
  ATTND_TRY(SettingsOf(client)->origin.Check());
  ServerSet* const set = client.server_set().get();
  return Retry(budget, [&] {
    if (const Server& first = set == nullptr ? client.connection() : near) {
      absl::Status status = Probe(*first, false, set == nullptr, budget).status();
      if (status.ok()) status = call(first, budget.Once());
      if (set == nullptr || !absl::IsUnavailable(status)) return status;
    }
    return set->OfferInTurn(budget, call);
  });
}

absl::Status OnHolder(const Client& client, uint64_t handle, const Budget& budget,
                      ServerCall call) {
  ATTND_TRY(SettingsOf(client)->origin.Check());
  ServerSet* const set = client.server_set().get();
  if (set == nullptr) return call(client.connection(), budget);
  if (handle == 0) return set->Balance(budget, call);
  if (const Server server = set->HolderOf(handle)) return call(server, budget);
  absl::Status answer;  // The call has its own retries.
  ATTND_TRY(Retry(budget, [&]() -> absl::Status {
    absl::Status silent;
    ATTND_ASSIGN(const std::vector<Server> servers, set->Find(true, budget, &silent));
    for (const Server& server : servers) {
      answer = call(server, budget);
      if (answer.ok()) set->NoteHolder(handle, server);
      if (!IsCacheLost(answer)) return absl::OkStatus();
    }
    return silent;
  }));
  return answer;
}

}  // namespace attnd::client
