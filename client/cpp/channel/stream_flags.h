// A channel's flags, as a GPU's stream posts and waits with them.
#pragma once

#include <memory>

#include "client/cpp/base/errors.h"
#include "dataplane/flags.h"

namespace attnd::client {

// A graph can capture Post and Wait.
class StreamFlags {
 public:
  // The flags are pinned for that GPU.
  static absl::StatusOr<StreamFlags> Of(int gpu, const dataplane::Flags& flags);

  // After the stream's earlier writes.
  absl::Status Post(void* stream, uint32_t tag) const;
  // Holds the stream until the layer is done or the step has failed.
  absl::Status Wait(void* stream) const;

 private:
  int gpu_ = 0;
  void* words_ = nullptr;  // As the GPU addresses them.
};

// Follows `tag` in the range that a request's must be in.
inline uint32_t NextTag(uint32_t tag) { return tag % (dataplane::Flags::kDone - 1) + 1; }

}  // namespace attnd::client
