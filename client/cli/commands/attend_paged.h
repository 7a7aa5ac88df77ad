// attnctl attend with --page-size or --kv-dtype.
#pragma once

#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"

namespace attnd::cli {

// Sends K and V through a temporary pool.
v1::AttendResponse AttendPaged(const Session& session, v1::AttendRequest request,
                               const Paging& paging);

}  // namespace attnd::cli
