#include "tests/support/channels.h"

#include <array>
#include <cstdlib>

#include "client/cpp/base/cuda.h"
#include "client/cpp/base/views.h"
#include "client/cpp/state/staged_tensors.h"
#include "dataplane/ucx.h"

namespace attnd::client {

void PrintTo(Transport transport, std::ostream* out) {
  *out << std::array{"auto", "memory", "ucx", "stream"}.at(static_cast<size_t>(transport));
}

void PrintTo(const ChannelOptions& options, std::ostream* out) {
  PrintTo(options.transport, out);
  if (options.gpu != TensorView::kHost) *out << "_from_gpu";
}

}  // namespace attnd::client

namespace attnd::test {

std::string TestDevices(const std::string& otherwise) {
  const char* const names = std::getenv("ATTND_TEST_DEVICES");
  return names == nullptr ? otherwise : names;
}

// Any other error is a fault, which the tests go on to meet.
bool HasUcx() {
  static const bool has =
      !absl::IsFailedPrecondition(dataplane::ListenForUcx("127.0.0.1", 0).status());
  return has;
}

std::vector<std::string> WithUcx(std::vector<std::string> arguments) {
  if (HasUcx()) arguments.insert(arguments.end(), {"--ucx-listen", "127.0.0.1:0"});
  return arguments;
}

int GpuOf(const v1::GetStatusResponse& server) {
  for (const v1::Device& device : server.devices()) {
    for (int gpu = 0; device.name().starts_with("cuda:"); ++gpu) {
      const absl::StatusOr<bool> same = client::cuda::HasUuid(gpu, device.uuid());
      if (!same.ok()) break;
      if (*same) return gpu;
    }
  }
  return client::TensorView::kHost;
}

absl::StatusOr<PlacedLayers> PlacedLayers::On(int gpu, std::vector<client::Tensors> layers) {
  PlacedLayers own;
  own.placed_ = own.given_ = std::move(layers);
  if (gpu == client::TensorView::kHost) return own;
  const auto room_for = [](const client::TensorView& view) { return (view.bytes() | 255) + 1; };
  int64_t bytes = 1;
  for (const client::Tensors& layer : own.given_) {
    for (const auto member : client::kMembers) bytes += room_for(layer.*member);
  }
  ATTND_ASSIGN(const client::cuda::Allocation made, client::cuda::Allocate(gpu, bytes));
  own.memory_ = made.memory;
  char* next = own.memory_.get();
  for (client::Tensors& layer : own.placed_) {
    for (const auto member : client::kMembers) {
      const client::TensorView given = layer.*member;
      if (!given) continue;
      layer.*member = client::TensorView::Dense(given.dtype, given.shape, next);
      (layer.*member).gpu = gpu;
      next += room_for(given);
      ATTND_TRY(client::Copy(given, layer.*member));
    }
  }
  return own;
}

absl::Status PlacedLayers::Fetch() const {
  for (size_t i = 0; i < given_.size(); ++i) ATTND_TRY(client::CopyOutputs(placed_[i], given_[i]));
  return absl::OkStatus();
}

}  // namespace attnd::test
