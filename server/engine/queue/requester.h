// The identity that a call is for, and the reservation that counts its memory.
#pragma once

#include <cstdint>

#include "server/engine/queue/admission.h"
#include "server/scheduler/fairness/fair_share.h"

namespace attnd::engine {

// The reservation outlasts the call.
struct Requester {
  scheduler::IdentityKey identity = nullptr;
  Admission::Reservation* reservation = nullptr;  // May be null.
};

// Counts the memory of plans with that many items in all against the queue, unless it is small. A
// request of a few bytes can make a plan of hundreds of megabytes.
absl::Status AdmitPlans(int64_t items, const Requester& requester);

// The same for what `device` makes of the problem's index lists, where one entry can name millions
// of keys. In a GPU's own memory that is only bounded.
absl::Status AdmitLists(const DeviceInfo& device, const Problem& problem,
                        const Requester& requester);

}  // namespace attnd::engine
