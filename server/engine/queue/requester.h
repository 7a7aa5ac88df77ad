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

// The same for the working memory that `device` takes for the problem's index lists, where one
// entry can name millions of keys. What lies in a GPU's own memory is only bounded.
absl::Status AdmitLists(const DeviceInfo& device, const Problem& problem,
                        const Requester& requester);
// The same for Select's plan and scores.
absl::Status AdmitSelect(const DeviceInfo& device, const Problem& problem, const Selector& selector,
                         const Requester& requester);

}  // namespace attnd::engine
