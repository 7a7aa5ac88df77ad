// Opens and closes leases, and ends those that go unused.
#pragma once

#include <thread>

#include "server/store/registry.h"

namespace attnd::store {

class LeaseStore {
 public:
  explicit LeaseStore(Registry& registry);

  absl::StatusOr<Handle> Open(Identity& caller, Clock::duration ttl);
  absl::StatusOr<std::shared_ptr<Lease>> Find(const Identity& caller, Handle handle);
  // Whose the lease is, whoever asks. It is not renewed.
  absl::StatusOr<Identity*> OwnerOf(Handle handle);
  void Close(const Identity& caller, Handle handle);

  // What an earlier `request` made, or nothing if it is new.
  absl::StatusOr<std::vector<Handle>> Recall(const Request& request) {
    return registry_.Recall(request);
  }

  // A client could not connect, so every lease gets its whole time again.
  void ReportUnreachable() { unreachable_ = true; }

 private:
  void Reap(const std::stop_token& closing);
  // Unfinished uploads expire too. `lost` is time in which no client could have renewed.
  void EndExpired(Clock::time_point now, Clock::duration lost);

  Registry& registry_;
  std::atomic<bool> unreachable_ = false;
  std::jthread reaper_;
};

}  // namespace attnd::store
