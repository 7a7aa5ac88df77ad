#include "client/cpp/state/sessions.h"

#include <list>
#include <vector>

namespace attnd::client {
namespace {

struct IdleSession {
  Sessions* owner;
  absl::Time since;
  std::unique_ptr<Session> session;
};

struct IdleSessions {
  std::mutex mutex;
  std::list<IdleSession> latest_first;
};

// Destroying them calls their servers, and so is left to the caller, outside the lock.
std::list<IdleSession> RemoveIdle(absl::FunctionRef<bool(const IdleSession&)> chosen) {
  auto& [mutex, idle] = OfThisProcess<IdleSessions>();
  std::list<IdleSession> removed;
  const std::lock_guard lock(mutex);
  for (auto next = idle.begin(); next != idle.end();) {
    if (const auto each = next++; chosen(*each)) removed.splice(removed.end(), idle, each);
  }
  return removed;
}

}  // namespace

Sessions::~Sessions() {
  sharing_.Close();
  RemoveIdle([&](const IdleSession& each) { return each.owner == this; });
}

std::shared_ptr<Session> Sessions::Take() {
  bool found = false;
  auto idle = RemoveIdle(
      [&](const IdleSession& each) { return each.owner == this && !std::exchange(found, true); });
  Session* const session = found ? idle.front().session.release()
                                 : new Session{Staging(sharing_), Stepper(sharing_.server(), true)};
  const auto put_back = [this](Session* used) {
    auto& [mutex, list] = OfThisProcess<IdleSessions>();
    const std::lock_guard lock(mutex);
    list.push_front({this, Now(), std::unique_ptr<Session>(used)});
  };
  return {session, put_back};
}

void ExpireIdleSessions(const Connection& server) {
  RemoveIdle([&, since = Now() - absl::Seconds(10)](const IdleSession& each) {
    return each.owner->sharing().server().get() == &server && each.since <= since &&
           !each.session->staging.uses_gpu();
  });
}

absl::Status CallForState(Connection& server, const char* method, const Message& request,
                          Message& response, const Budget& budget) {
  absl::Status status = server.Call(method, request, {response}, budget);
  const auto all = [](const IdleSession&) { return true; };
  if (!absl::IsResourceExhausted(status) || RemoveIdle(all).empty()) return status;
  return server.Call(method, request, {response}, budget);
}

absl::StatusOr<std::shared_ptr<Sessions>> StatelessSessions::Of(const Server& server,
                                                                const Budget& budget,
                                                                const Sessions* lost) {
  ATTND_ASSIGN(const auto status, server->Status(budget));
  const uint64_t epoch = status->epoch();
  std::vector<std::shared_ptr<Sessions>> old;  // Closing them must not hold the lock.
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_[server.get()];
  entry.used_at = Now();
  if (entry.epoch == epoch && entry.sessions.get() != lost && entry.sessions) return entry.sessions;
  old.push_back(std::exchange(entry.sessions, std::make_shared<Sessions>(server, nullptr)));
  entry.epoch = epoch;
  // A new server may have taken the place of one that has left the target.
  std::erase_if(entries_, [&](const auto& other) {
    const bool idle = other.second.used_at < entry.used_at - absl::Minutes(1);
    if (idle) old.push_back(other.second.sessions);
    return idle;
  });
  return entry.sessions;
}

absl::StatusOr<v1::Execution> StatelessSessions::With(
    const Server& server, const Budget& budget,
    absl::FunctionRef<absl::StatusOr<v1::Execution>(Sessions&)> call) {
  for (std::shared_ptr<Sessions> lost;;) {
    ATTND_ASSIGN(const auto sessions, Of(server, budget, lost.get()));
    absl::StatusOr<v1::Execution> result = call(*sessions);
    if (lost || !absl::IsNotFound(result.status()) || !sessions->sharing().Lost(budget))
      return result;
    lost = sessions;
  }
}

}  // namespace attnd::client
