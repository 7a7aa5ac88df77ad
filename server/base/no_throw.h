// Turns a failed allocation into an error for the one call that caused it.
#pragma once

#include <new>

#include "absl/status/status.h"

namespace attnd::engine {

// `step` returns a Status or a StatusOr.
template <typename Step>
auto NoThrow(const Step& step) -> decltype(step()) {
  try {
    return step();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the server is out of memory");
  }
}

}  // namespace attnd::engine
