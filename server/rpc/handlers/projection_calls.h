// The handlers of uploads and projections.
#pragma once

#include <vector>

#include "server/rpc/handlers/call.h"

namespace attnd::rpc {

Method ProjectMethod();
std::vector<Method> ProjectionMethods();

}  // namespace attnd::rpc
