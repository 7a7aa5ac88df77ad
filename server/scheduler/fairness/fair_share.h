// Counts the device time that each identity has used. It reads no clock, and is not thread-safe.
#pragma once

#include <chrono>

#include "absl/container/flat_hash_map.h"

namespace attnd::scheduler {

// Tells identities apart, and is never dereferenced.
using IdentityKey = const void*;

// Start-time fair queuing: whoever has used least goes next. Use is counted from a floor that
// follows the identities being served, so one that was idle, or is new, has banked nothing.
class FairShare {
 public:
  using Seconds = std::chrono::duration<double>;

  // How long one identity may run ahead of another before they swap turns.
  static constexpr Seconds kQuantum{0.02};

  // Only differences between identities have a meaning.
  Seconds Used(IdentityKey identity) const;
  // Whether another identity has used the device lately.
  bool IsShared(IdentityKey identity) const;

  // Call when an idle identity gets work. It starts level with the one that was last chosen.
  void Wake(IdentityKey identity);
  // Call when the identity is chosen to run.
  void Serve(IdentityKey identity);
  void Charge(IdentityKey identity, Seconds time);

 private:
  Seconds floor_{};
  absl::flat_hash_map<IdentityKey, Seconds> used_;  // Only those above the floor.
};

}  // namespace attnd::scheduler
