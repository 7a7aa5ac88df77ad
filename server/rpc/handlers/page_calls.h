// The handlers of the calls that move the pages of a caller's pool.
#pragma once

#include <vector>

#include "server/rpc/handlers/call.h"

namespace attnd::rpc {

std::vector<Method> PageMethods();

}  // namespace attnd::rpc
