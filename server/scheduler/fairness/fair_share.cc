#include "server/scheduler/fairness/fair_share.h"

#include <algorithm>

namespace attnd::scheduler {
namespace {

// How far a waiting identity can fall behind the one that is chosen: a short call may be a quantum
// ahead of the long one that is running, and that one a quantum ahead of another.
constexpr FairShare::Seconds kMostBehind = 2 * FairShare::kQuantum;

}  // namespace

FairShare::Seconds FairShare::Used(IdentityKey identity) const {
  const auto found = used_.find(identity);
  return found == used_.end() ? floor_ : found->second;
}

bool FairShare::IsShared(IdentityKey identity) const {
  return used_.size() > used_.count(identity);
}

void FairShare::Wake(IdentityKey identity) {
  const Seconds used = std::max(Used(identity), floor_ + kMostBehind);
  used_[identity] = used;
}

void FairShare::Serve(IdentityKey identity) {
  floor_ = std::max(floor_, Used(identity) - kMostBehind);
  absl::erase_if(used_, [this](const auto& entry) { return entry.second <= floor_; });
}

void FairShare::Charge(IdentityKey identity, Seconds time) {
  used_.try_emplace(identity, floor_).first->second += time;
}

}  // namespace attnd::scheduler
