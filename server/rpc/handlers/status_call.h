// The handler of GetStatus.
#pragma once

#include "server/rpc/handlers/call.h"

namespace attnd::rpc {

Method StatusMethod();

}  // namespace attnd::rpc
