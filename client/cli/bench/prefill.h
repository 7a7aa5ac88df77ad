// attnctl bench prefill: times Attend on random data.
#pragma once

#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"

namespace attnd::cli {

void BenchPrefill(const Session& session, const Shape& shape, const v1::Placement& placement,
                  v1::Precision precision, int repeats);

}  // namespace attnd::cli
