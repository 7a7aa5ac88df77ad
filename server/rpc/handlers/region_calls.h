// The handlers of the calls on regions.
#pragma once

#include <vector>

#include "server/rpc/handlers/call.h"

namespace attnd::rpc {

std::vector<Method> RegionMethods();

}  // namespace attnd::rpc
