// The transports and the GPU that this machine has for channels.
#pragma once

#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "attnd/channel.h"

namespace attnd::client {

void PrintTo(Transport transport, std::ostream* out);
void PrintTo(const ChannelOptions& options, std::ostream* out);

}  // namespace attnd::client

namespace attnd::test {

// ATTND_TEST_DEVICES, which lists devices as --device names them, or else `otherwise`.
std::string TestDevices(const std::string& otherwise);

// False if the build has no UCX, or the machine lacks its library.
bool HasUcx();
// Adds --ucx-listen to a server's arguments, if there is UCX.
std::vector<std::string> WithUcx(std::vector<std::string> arguments);

// This process's CUDA ordinal for the server's first NVIDIA GPU, or TensorView::kHost.
int GpuOf(const v1::GetStatusResponse& server);

// Layers' tensors where a channel wants them: as they are for the host, and copied for a GPU.
class PlacedLayers {
 public:
  // The host's tensors are borrowed. Outputs are copied too, so that they keep their poison.
  static absl::StatusOr<PlacedLayers> On(int gpu, std::vector<client::Tensors> layers);

  const client::Tensors& operator[](size_t layer) const { return placed_[layer]; }
  // Brings the outputs to the host's tensors.
  absl::Status Fetch() const;

 private:
  std::vector<client::Tensors> given_;
  std::vector<client::Tensors> placed_;
  std::shared_ptr<char> memory_;
};

}  // namespace attnd::test
