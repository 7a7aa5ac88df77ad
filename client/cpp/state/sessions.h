// What callers need to send views, one set for each caller at a time.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "client/cpp/state/stepper.h"

namespace attnd::client {

struct Session {
  Staging staging;
  Stepper stepper;
};

// As many sessions as there have been callers at once, on one server. The last to be used is taken
// first, so consecutive calls share a stream and its batch. Thread-safe.
class Sessions {
 public:
  // As in Sharing.
  Sessions(Server server, std::shared_ptr<LeaseState> lease)
      : sharing_(std::move(server), std::move(lease)) {}
  ~Sessions() { sharing_.Close(); }

  Sharing& sharing() { return sharing_; }
  absl::Status With(absl::FunctionRef<absl::Status(Session&)> call);

 private:
  Sharing sharing_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Session>> idle_;
};

// Those of a client's Attend and Project, for each server. Thread-safe.
class StatelessSessions {
 public:
  // If the regions turn out to be lost, it runs `call` again with new ones.
  absl::Status With(const Server& server, const Budget& budget,
                    absl::FunctionRef<absl::Status(Sessions&)> call);

 private:
  struct Entry {
    std::shared_ptr<Sessions> sessions;
    uint64_t epoch = 0;
    absl::Time used_at;
  };

  std::shared_ptr<Sessions> Of(const Server& server, uint64_t epoch, const Sessions* lost);

  std::mutex mutex_;
  std::map<Connection*, Entry> entries_;
};

}  // namespace attnd::client
