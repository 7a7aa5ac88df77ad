// The handlers of uploads and projections.
#pragma once

#include <vector>

#include "server/rpc/handlers/call.h"

namespace attnd::rpc {

std::vector<Method> ProjectionMethods();

}  // namespace attnd::rpc
