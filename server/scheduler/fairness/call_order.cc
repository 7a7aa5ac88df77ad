#include "server/scheduler/fairness/call_order.h"

#include <algorithm>
#include <cmath>

namespace attnd::scheduler {
namespace {

using Seconds = FairShare::Seconds;
using State = LongCall::State;

// A call that is overtaken is owed this fraction of the time of the calls that overtake it.
constexpr double kOwedShare = 1.0 / 8;
// Up to this many calls of one size class may be started, which leaves room for shorter calls.
constexpr int kMostOfOneSize = 8;

// A call's size is its estimated time, or a fraction of the time that it has run if that is more.
// Estimates are rough. If the time run counted sooner, equal calls that were all underestimated
// would overtake each other, and all end late.
Seconds SizeOf(const LongCall& call) {
  constexpr int kWorstEstimate = 16;
  return std::max(call.estimate, call.served / kWorstEstimate);
}

bool Passes(const LongCall& call, const LongCall& earlier) {
  return 2 * SizeOf(call) < SizeOf(earlier);
}

// Sizes within one power of four form one size class.
double SizeClassOf(const LongCall& call) { return std::floor(std::log2(SizeOf(call).count()) / 2); }

}  // namespace

void CallOrder::Add(LongCall& call) {
  if (OldestOf(call.identity) == nullptr) share_.Wake(call.identity);
  calls_.push_back(&call);
}

LongCall* CallOrder::NextToStart() const {
  std::vector<const LongCall*> started;
  for (const LongCall* call : calls_) {
    if (call->state != State::kQueued) started.push_back(call);
  }
  if (std::ssize(started) >= kMostStarted) return nullptr;
  // Each identity's leader is its oldest call, or the latest call that overtakes the previous
  // leader.
  absl::flat_hash_map<IdentityKey, const LongCall*> leaders;
  LongCall* best = nullptr;
  for (LongCall* call : calls_) {
    const LongCall*& leader = leaders[call->identity];
    if (leader == nullptr || Passes(*call, *leader)) leader = call;
    if (call->state != State::kQueued) continue;
    if (best != nullptr && share_.Used(call->identity) >= share_.Used(best->identity)) continue;
    const auto is_rival = [call](const LongCall* other) { return !Passes(*call, *other); };
    const auto is_alike = [call](const LongCall* other) {
      return SizeClassOf(*call) == SizeClassOf(*other);
    };
    if (std::ranges::count_if(started, is_rival) < concurrent_calls_ ||
        (leader == call && std::ranges::count_if(started, is_alike) < kMostOfOneSize)) {
      best = call;
    }
  }
  return best;
}

LongCall* CallOrder::NextToRun() const {
  LongCall* best = nullptr;
  for (LongCall* call : calls_) {
    if (call->state != State::kReady) continue;
    if (call->owed >= FairShare::kQuantum) return call;
    if (best == nullptr || (call->identity == best->identity
                                ? Passes(*call, *best)
                                : share_.Used(call->identity) < share_.Used(best->identity))) {
      best = call;
    }
  }
  return best;
}

bool CallOrder::MayPass(IdentityKey identity, const LongCall* running) const {
  return running == nullptr ||
         share_.Used(identity) <= share_.Used(running->identity) + FairShare::kQuantum;
}

void CallOrder::Charge(LongCall& call, Seconds time) {
  share_.Charge(call.identity, time);
  call.served += time;
  LongCall& oldest = *OldestOf(call.identity);
  if (&oldest == &call) {
    call.owed = std::max(call.owed - time, Seconds());
  } else if (oldest.state == State::kReady) {
    oldest.owed += kOwedShare * time;
  }
}

// Short calls could use all of an identity's share, and its long calls would then never be chosen.
// So its oldest long call is owed a fraction of their time.
void CallOrder::Charge(IdentityKey identity, Seconds time, const LongCall* running) {
  share_.Charge(identity, time);
  if (running == nullptr || running->identity == identity) return;
  LongCall* const oldest = OldestOf(identity);
  if (oldest != nullptr && oldest->state == State::kReady) oldest->owed += kOwedShare * time;
}

LongCall* CallOrder::OldestOf(IdentityKey identity) const {
  const auto found = std::ranges::find(calls_, identity, &LongCall::identity);
  return found == calls_.end() ? nullptr : *found;
}

}  // namespace attnd::scheduler
