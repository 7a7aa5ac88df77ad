#include "server/rpc/outputs.h"

#include "server/rpc/responses.h"

namespace attnd::rpc {
namespace {

static_assert(int{v1::AttendResponse::kOutFieldNumber} == v1::StepResponse::kOutFieldNumber &&
              int{v1::AttendResponse::kLseFieldNumber} == v1::StepResponse::kLseFieldNumber &&
              int{v1::AttendResponse::kExecutionFieldNumber} ==
                  v1::StepResponse::kExecutionFieldNumber);

}  // namespace

absl::Status Outputs::Prepare(const OutputSpec& spec, const Services& services,
                              engine::Admission::Reservation& reservation, Operands& operands,
                              Tensors& tensors) {
  const auto& [problem, rows, regions, want_lse] = spec;
  const int64_t out_bytes = rows * problem.q_heads * problem.value_dim * SizeOf(problem.dtype);
  const int64_t lse_bytes = rows * problem.q_heads * int64_t{sizeof(float)};
  OutputTensor& out = out_.emplace(
      OutputTensor(ToWire(kDTypes, problem.dtype), {rows, problem.q_heads, problem.value_dim}));
  if (regions.has_out()) {
    ATTND_ASSIGN(tensors.out, operands.Output("regions.out", regions.out(), out_bytes));
    out.Refer(regions.out());
  } else {
    ATTND_TRY(operands.OutputInResponse("out, with no regions.out,", out_bytes));
  }
  const bool lse_in_response = want_lse && !regions.has_lse() && operands.gpu().empty();
  const auto add_lse = [&]() -> OutputTensor& {
    return lse_.emplace(OutputTensor(v1::DATA_TYPE_F32, {spec.rows, spec.problem.q_heads}));
  };
  if (regions.has_lse()) {
    ATTND_ASSIGN(void* const lse, operands.Output("regions.lse", regions.lse(), lse_bytes));
    tensors.lse = static_cast<float*>(lse);
    add_lse().Refer(regions.lse());
  }

  const int64_t sent = (regions.has_out() ? 0 : out_bytes) + (lse_in_response ? lse_bytes : 0);
  ATTND_TRY(services.CheckResponseSize(sent));
  ATTND_TRY(reservation.Add(sent));
  if (!regions.has_out()) {
    ATTND_TRY(out.Allocate(out_bytes));
    tensors.out = out.data();
  }
  if (lse_in_response) {
    OutputTensor& lse = add_lse();
    ATTND_TRY(lse.Allocate(lse_bytes));
    tensors.lse = static_cast<float*>(lse.data());
  }
  return absl::OkStatus();
}

absl::StatusOr<grpc::ByteBuffer> Outputs::Encode(
    const absl::StatusOr<engine::Report>& report) const {
  ATTND_TRY(report.status());
  Response response;
  if (out_) response.Add(v1::StepResponse::kOutFieldNumber, *out_);
  if (lse_) response.Add(v1::StepResponse::kLseFieldNumber, *lse_);
  v1::StepResponse rest;
  *rest.mutable_execution() = ToMessage(*report);
  return response.Finish(rest);
}

}  // namespace attnd::rpc
