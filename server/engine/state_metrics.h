// What the store holds, as the metrics report it.
#pragma once

#include "server/store/store.h"
#include "server/telemetry/metrics.h"

namespace attnd::engine {

telemetry::StateRecord DescribeState(store::Store& store);

}  // namespace attnd::engine
