// Copies a layer's tensors on a GPU with one launch. Each copy by the driver costs the host, and
// the stream, as much as that.
#pragma once

#include <span>

#include "attnd/view.h"
#include "client/cpp/base/errors.h"

namespace attnd::client {

// A graph can capture its copies. One that is for no GPU copies on the host.
class LayerCopier {
 public:
  // The driver compiles the kernel once in each process. If it cannot, it makes the copies itself.
  static LayerCopier For(int gpu);

  // Copies those of the inputs, or of the outputs, that have been given another place. With a GPU,
  // the tensors' memory is that GPU's, or pinned.
  absl::Status Copy(const Tensors& from, const Tensors& to,
                    std::span<TensorView Tensors::* const> members) const;

 private:
  int gpu_ = 0;
  void* kernel_ = nullptr;
};

}  // namespace attnd::client
