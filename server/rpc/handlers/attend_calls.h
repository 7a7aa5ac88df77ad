// The handlers of Attend and ExplainPlan.
#pragma once

#include <vector>

#include "server/rpc/handlers/call.h"

namespace attnd::rpc {

Method AttendMethod();
std::vector<Method> AttendMethods();

}  // namespace attnd::rpc
