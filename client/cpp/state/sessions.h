// What callers need to send views, one set for each caller at a time.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "client/cpp/state/stepper.h"

namespace attnd::client {

struct Session {
  Staging staging;
  Stepper stepper;
  std::map<int, std::shared_ptr<void>> in_stream;  // What RunInStream keeps for each GPU.
};

// A session for each caller at once, on one server. The last to be used is taken first, so
// consecutive calls share a stream and its batch. Thread-safe.
class Sessions {
 public:
  // As in Sharing.
  Sessions(Server server, std::shared_ptr<LeaseState> lease)
      : sharing_(std::move(server), std::move(lease)) {}
  ~Sessions();

  Sharing& sharing() { return sharing_; }
  // It is kept for the next caller when the pointer goes.
  std::shared_ptr<Session> Take();

 private:
  Sharing sharing_;
};

// Regions count against an identity's memory, so this frees those that a connection has not used
// for 10 s. It leaves a GPU's alone, as freeing them would break a graph that the program is
// capturing.
void ExpireIdleSessions(const Connection& server);

// Makes state, and if there is no room for it, tries again without the process's idle sessions.
absl::Status CallForState(Connection& server, const char* method, const Message& request,
                          Message& response, const Budget& budget);

// Those of a client's Attend and Project, for each server. Thread-safe.
class StatelessSessions {
 public:
  // If the regions turn out to be lost, it runs `call` again with new ones.
  absl::StatusOr<v1::Execution> With(
      const Server& server, const Budget& budget,
      absl::FunctionRef<absl::StatusOr<v1::Execution>(Sessions&)> call);

  // New ones take the place of those that are `lost`.
  absl::StatusOr<std::shared_ptr<Sessions>> Of(const Server& server, const Budget& budget,
                                               const Sessions* lost = nullptr);

 private:
  struct Entry {
    std::shared_ptr<Sessions> sessions;
    uint64_t epoch = 0;
    absl::Time used_at;
  };

  std::mutex mutex_;
  std::map<Connection*, Entry> entries_;
};

}  // namespace attnd::client
