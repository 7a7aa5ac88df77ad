// The handlers of the calls that make, describe and free pools.
#pragma once

#include <vector>

#include "server/rpc/handlers/call.h"

namespace attnd::rpc {

std::vector<Method> PoolMethods();

}  // namespace attnd::rpc
