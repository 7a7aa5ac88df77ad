// Sends steps to one server: numbered, whole or in parts, and with each batch sent once.
#pragma once

#include <optional>

#include "client/cpp/split/split_step.h"
#include "client/cpp/state/staging.h"

namespace attnd::client {

// Not thread-safe.
class Stepper {
 public:
  // It uses a stream or the unary RPC.
  Stepper(const Server& server, bool streams);

  bool streaming() const { return stream_ && stream_->open(); }

  // The request's own batch is not read.
  absl::StatusOr<v1::StepResponse> Run(const Batch& batch, const v1::StepRequest& request,
                                       const Budget& budget);

  // How a step on views travels.
  struct Route {
    Staging& staging;
    const Staging::Device& device;
    WriteNumbers& numbers;
  };
  absl::StatusOr<v1::StepResponse> Run(const Batch& batch, const WholeStep& step,
                                       const Route* route, const Budget& budget);

 private:
  absl::StatusOr<v1::StepResponse> Number(const Batch& batch, const v1::StepRequest& settings,
                                          Operands& operands, WriteNumbers& numbers,
                                          const Budget& budget);
  void Encode(const v1::StepRequest& settings, Operands& operands, RegionGuard& guard,
              Encoder& encoder);

  Server server_;
  std::optional<Stream> stream_;
  Batch batch_;                           // The last one.
  std::optional<v1::StepBatch> stamped_;  // A copy of it, if it has tensors in regions.
  bool sent_ = false;                     // Whether the stream has it.
};

}  // namespace attnd::client
