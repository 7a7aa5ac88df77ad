// Picks the waiting calls that can share one launch.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "server/engine/queue/job.h"

namespace attnd::engine {

// Takes `first` out of `waiting`, with the calls that may share its launch. Together they are
// estimated at no more than `longest`, and they take no identity far ahead of the first's in
// `share`, if that is given.
std::vector<Job> TakeBatch(std::list<Job>& waiting, std::list<Job>::iterator first, Seconds longest,
                           std::optional<scheduler::FairShare> share = {});

}  // namespace attnd::engine
