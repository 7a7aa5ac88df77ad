// Runs a paged sample through a server.
#pragma once

#include "tests/support/samples.h"

namespace attnd::test {

// Whether a step can describe `problem`: it has one pool, and its keys stand from 0 on.
bool FitsAStep(const Problem& problem);

// Writes the prepared sample's pages to a new caller's pool, steps, and fills the sample's outputs.
// It is an error if the pages then hold anything but what they should.
absl::StatusOr<v1::Execution> StepThrough(const client::Client& client, Sample& sample,
                                          const v1::Placement& placement);

}  // namespace attnd::test
