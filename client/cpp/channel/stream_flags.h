// A channel's flags, as a GPU's stream posts and waits with them.
#pragma once

#include <memory>

#include "client/cpp/base/errors.h"
#include "dataplane/flags.h"

namespace attnd::client {

// A graph can capture what it enqueues.
class StreamFlags {
 public:
  // The flags are pinned for that GPU.
  static absl::StatusOr<StreamFlags> Of(int gpu, const dataplane::Flags& flags);

  // Posts `tag`, unless it is 0, after the stream's earlier writes. With `waits`, it then holds the
  // stream until the layer is done or the step has failed.
  absl::Status Enqueue(void* stream, uint32_t tag, bool waits) const;

 private:
  int gpu_ = 0;
  void* words_ = nullptr;  // As the GPU addresses them.
};

// Follows `tag` in the range that a request's must be in.
inline uint32_t NextTag(uint32_t tag) { return tag % (dataplane::Flags::kDone - 1) + 1; }

}  // namespace attnd::client
