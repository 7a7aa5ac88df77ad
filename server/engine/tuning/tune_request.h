// Checks a request to tune, and queues it among its device's long calls.
#pragma once

#include <functional>
#include <string>

#include "server/engine/devices/router.h"
#include "server/engine/queue/requester.h"
#include "server/engine/tuning/tuner.h"

namespace attnd::engine {

using TuneDone = std::function<void(absl::StatusOr<TuneResult>)>;

// These either refuse the request, or return OK and call `done`. An empty `device` is the first.
// The problem's sequences must all be decoding, or all prefilling.
absl::Status StartTuning(const Router& router, Problem problem, const std::string& device,
                         const Requester& requester, const std::stop_token& stop, TuneDone done);
absl::Status StartTuning(const Router& router, const Projection& projection,
                         const std::string& device, const Requester& requester,
                         const std::stop_token& stop, TuneDone done);

}  // namespace attnd::engine
