// The handlers of the calls on the sequences of a server's pool.
#pragma once

#include <vector>

#include "server/rpc/handlers/call.h"

namespace attnd::rpc {

std::vector<Method> SequenceMethods();

}  // namespace attnd::rpc
