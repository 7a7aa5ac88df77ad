// The out and lse of Attend or of a step, in the response or in regions.
#pragma once

#include <optional>

#include "server/rpc/call.h"
#include "server/rpc/operands.h"
#include "server/rpc/wire.h"

namespace attnd::rpc {

// What a call asks to have written.
struct OutputSpec {
  const Problem& problem;  // Its type, heads and sizes.
  int64_t rows;
  const v1::RegionUse& regions;
  bool want_lse;
};

class Outputs {
 public:
  // Sets the outputs of `tensors`, and counts those that go in the response against the queue.
  absl::Status Prepare(const OutputSpec& spec, const Services& services,
                       engine::Admission::Reservation& reservation, Operands& operands,
                       Tensors& tensors);

  // An AttendResponse or a StepResponse, which are encoded alike. It has no tensors before Prepare.
  absl::StatusOr<grpc::ByteBuffer> Encode(const absl::StatusOr<engine::Report>& report) const;

 private:
  std::optional<OutputTensor> out_;
  std::optional<OutputTensor> lse_;
};

}  // namespace attnd::rpc
