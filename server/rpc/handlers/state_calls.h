// The handlers of the calls on leases, pools, pages, sequences and regions.
#pragma once

#include <vector>

#include "server/rpc/handlers/call.h"

namespace attnd::rpc {

std::vector<Method> StateMethods();

}  // namespace attnd::rpc
