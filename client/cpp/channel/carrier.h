// One way to take a channel's steps to the server.
#pragma once

#include "attnd/channel.h"
#include "client/cpp/base/budget.h"

namespace attnd::client {

// A layer that has been checked.
struct PostedLayer {
  const Batch& batch;
  bool new_batch;  // It is not that of the layer before, or of Begin.
  const v1::StepRequest& settings;
  const Tensors& tensors;
};

// Its methods are as Channel's, and are called in a valid order. End follows every Begin that has
// succeeded, also after an error.
class Carrier {
 public:
  virtual ~Carrier() = default;

  virtual Transport transport() const = 0;
  // Whether a new one must take its place.
  virtual bool broken() const { return false; }

  // Returns false, having begun nothing, if the step is too large for it.
  virtual absl::StatusOr<bool> Begin(const Batch& batch, int64_t layer_bytes,
                                     const Budget& budget) = 0;
  virtual absl::Status Post(const PostedLayer& layer, const Budget& budget) = 0;
  virtual absl::Status Wait(const Budget& budget) = 0;
  virtual absl::Status Run(const PostedLayer& layer, const Budget& budget) {
    ATTND_TRY(Post(layer, budget));
    return Wait(budget);
  }
  // Without `commit`, an error is one that the caller may not have seen yet.
  virtual absl::StatusOr<v1::Execution> End(bool commit, const Budget& budget) = 0;
};

}  // namespace attnd::client
