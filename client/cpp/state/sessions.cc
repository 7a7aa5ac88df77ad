#include "client/cpp/state/sessions.h"

namespace attnd::client {

absl::Status Sessions::With(absl::FunctionRef<absl::Status(Session&)> call) {
  const Server& server = sharing_.server();
  ATTND_TRY(server->settings()->origin.Check());
  std::unique_ptr<Session> session;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    session = std::move(idle_.back());
    idle_.pop_back();
  } else {
    session = std::make_unique<Session>(Session{Staging(sharing_), Stepper(server, true)});
  }
  absl::Status status = call(*session);
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(session));
  return status;
}

std::shared_ptr<Sessions> StatelessSessions::Of(const Server& server, uint64_t epoch,
                                                const Sessions* lost) {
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

absl::Status StatelessSessions::With(const Server& server, const Budget& budget,
                                     absl::FunctionRef<absl::Status(Sessions&)> call) {
  for (std::shared_ptr<Sessions> lost;;) {
    ATTND_ASSIGN(const auto known, server->Status(budget));
    const std::shared_ptr<Sessions> sessions = Of(server, known->epoch(), lost.get());
    absl::Status status = call(*sessions);
    if (lost || !absl::IsNotFound(status) || !sessions->sharing().Lost(budget)) return status;
    lost = sessions;
  }
}

}  // namespace attnd::client
