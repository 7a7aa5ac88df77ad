// The handlers of the calls on leases.
#pragma once

#include <vector>

#include "server/rpc/handlers/call.h"

namespace attnd::rpc {

std::vector<Method> LeaseMethods();

}  // namespace attnd::rpc
