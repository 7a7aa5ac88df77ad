// The handler of Tune.
#pragma once

#include "server/rpc/handlers/call.h"

namespace attnd::rpc {

Method TuneMethod();

}  // namespace attnd::rpc
