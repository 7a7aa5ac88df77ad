// The output and lse of a call that computes, in the response or in regions.
#pragma once

#include <optional>

#include "kernels/base/status_macros.h"
#include "server/rpc/convert/operands.h"
#include "server/rpc/convert/responses.h"
#include "server/rpc/convert/wire.h"
#include "server/rpc/handlers/call.h"

namespace attnd::rpc {

struct ElementType {
  static ElementType Of(DType dtype) { return {ToWire(kDTypes, dtype), SizeOf(dtype)}; }

  v1::DataType dtype;
  int bytes;
};

// What a call asks to have written.
struct OutputSpec {
  const char* name;  // What errors call an output that is in the response.
  ElementType element;
  absl::InlinedVector<int64_t, 3> shape;  // lse has the first two sizes.
  const v1::RegionUse& regions;
  bool want_lse = false;
};

inline constexpr const char* kOutInResponse = "out, with no regions.out,";

// That of attention to `rows` queries.
inline OutputSpec AttentionOutput(const Problem& problem, int64_t rows,
                                  const v1::RegionUse& regions, bool want_lse) {
  return {kOutInResponse,
          ElementType::Of(problem.dtype),
          {rows, problem.q_heads, problem.value_dim},
          regions,
          want_lse};
}

struct OutputPlaces {
  void* out = nullptr;
  float* lse = nullptr;
};

class Outputs {
 public:
  // Counts the outputs that go in the response against the queue.
  absl::StatusOr<OutputPlaces> Prepare(const OutputSpec& spec, const Services& services,
                                       engine::Admission::Reservation& reservation,
                                       Operands& operands);

  // Whether any of their bytes would go in the response.
  bool in_response() const { return in_response_; }

  // The response has no tensors before Prepare.
  template <typename Message>
  absl::StatusOr<absl::Cord> Encode(const absl::StatusOr<engine::Report>& report) const {
    ATTND_TRY(report.status());
    Message rest;
    *rest.mutable_execution() = ToMessage(*report);
    return WithTensors(rest);
  }

 private:
  absl::Cord WithTensors(const google::protobuf::Message& rest) const;

  std::optional<OutputTensor> out_;
  std::optional<OutputTensor> lse_;
  bool in_response_ = false;
};

}  // namespace attnd::rpc
