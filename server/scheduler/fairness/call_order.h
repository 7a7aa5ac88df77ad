// Decides which of a device's long calls start, and which of those computes. It has no device,
// clock or lock in it.
#pragma once

#include <cstdint>
#include <vector>

#include "server/scheduler/fairness/fair_share.h"

namespace attnd::scheduler {

struct LongCall {
  enum class State : uint8_t {
    kQueued,
    kStarted,  // It has a thread, and is planning or copying.
    kReady,    // It is computing, or is waiting to.
  };

  IdentityKey identity = nullptr;
  FairShare::Seconds estimate{};
  State state = State::kQueued;
  FairShare::Seconds served{};
  FairShare::Seconds owed{};  // Time owed to it for being overtaken by its own identity's calls.
};

// Between identities, the one that has used the least device time goes first. Within one, calls go
// in order of arrival, but a call overtakes those that are at least twice as long. An identity's
// oldest call gets a ninth of its time however many calls overtake it, so every call ends.
class CallOrder {
 public:
  using Seconds = FairShare::Seconds;

  // A started call holds a thread and memory, so there are at most this many.
  static constexpr int kMostStarted = 32;

  // `concurrent_calls` calls of one size may be started at once, so that some copy while another
  // computes.
  explicit CallOrder(int concurrent_calls) : concurrent_calls_(concurrent_calls) {}

  // The call is borrowed until it is removed. Its owner changes its state.
  void Add(LongCall& call);
  void Remove(const LongCall& call) { std::erase(calls_, &call); }
  const std::vector<LongCall*>& calls() const { return calls_; }

  // A queued call that should start now, or null.
  LongCall* NextToStart() const;
  // The ready call that should compute for the next quantum, or null.
  LongCall* NextToRun() const;
  // Whether the identity's short call may overtake the long one that is computing, which may be
  // null.
  bool MayPass(IdentityKey identity, const LongCall* running) const;

  const FairShare& share() const { return share_; }
  // Call when the identity is chosen to run.
  void Serve(IdentityKey identity) { share_.Serve(identity); }
  void Charge(LongCall& call, Seconds time);
  // Charges the time of a short call. `running` is as in MayPass.
  void Charge(IdentityKey identity, Seconds time, const LongCall* running);

 private:
  // The identity's oldest call, or null if it has none.
  LongCall* OldestOf(IdentityKey identity) const;

  int concurrent_calls_;
  FairShare share_;
  std::vector<LongCall*> calls_;  // In order of arrival.
};

}  // namespace attnd::scheduler
