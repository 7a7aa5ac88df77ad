// The largest message that a server takes.
#pragma once

#include <cstdint>

namespace attnd::client {

struct PartLimits {
  int64_t bytes = 0;  // Of a request, and of a response.
  int64_t sequences = 0;
};

// Every server accepts a call of this size, so it can be sent without asking for the limits.
constexpr PartLimits kAlwaysFits = {.bytes = 64 << 10, .sequences = 256};

}  // namespace attnd::client
