// The handler of a step, which is a call of Step or one request of a StepStream.
#pragma once

#include "server/rpc/handlers/call.h"

namespace attnd::rpc {

Method StepMethod();

}  // namespace attnd::rpc
