#include "server/rpc/handlers/outputs.h"

namespace attnd::rpc {
namespace {

constexpr int kOutField = v1::StepResponse::kOutFieldNumber;
constexpr int kLseField = v1::StepResponse::kLseFieldNumber;
static_assert(v1::AttendResponse::kOutFieldNumber == kOutField &&
              v1::ProjectResponse::kYFieldNumber == kOutField &&
              v1::AttendResponse::kLseFieldNumber == kLseField);

}  // namespace

absl::StatusOr<OutputPlaces> Outputs::Prepare(const OutputSpec& spec, const Services& services,
                                              engine::Admission::Reservation& reservation,
                                              Operands& operands) {
  const v1::RegionUse& regions = spec.regions;
  int64_t out_bytes = spec.element.bytes;
  for (const int64_t size : spec.shape) out_bytes *= size;
  const int64_t lse_bytes = spec.shape[0] * spec.shape[1] * int64_t{sizeof(float)};
  OutputPlaces places;
  OutputTensor& out = out_.emplace(spec.element.dtype, spec.shape);
  if (regions.has_out()) {
    ATTND_ASSIGN(places.out, operands.Output("regions.out", regions.out(), out_bytes));
    out.Refer(regions.out());
  } else {
    ATTND_TRY(operands.OutputInResponse(spec.name, out_bytes));
  }
  const bool lse_in_response = spec.want_lse && !regions.has_lse() && operands.gpu().empty();
  const auto add_lse = [&]() -> OutputTensor& {
    return lse_.emplace(OutputTensor(v1::DATA_TYPE_F32, {spec.shape[0], spec.shape[1]}));
  };
  if (regions.has_lse()) {
    ATTND_ASSIGN(void* const lse, operands.Output("regions.lse", regions.lse(), lse_bytes));
    places.lse = static_cast<float*>(lse);
    add_lse().Refer(regions.lse());
  }

  const int64_t sent = (regions.has_out() ? 0 : out_bytes) + (lse_in_response ? lse_bytes : 0);
  in_response_ = sent > 0;
  ATTND_TRY(services.CheckResponseSize(sent));
  ATTND_TRY(reservation.Add(sent));
  if (!regions.has_out()) {
    ATTND_TRY(out.Allocate(services.engine.buffers(), out_bytes));
    places.out = out.data();
  }
  if (lse_in_response) {
    OutputTensor& lse = add_lse();
    ATTND_TRY(lse.Allocate(services.engine.buffers(), lse_bytes));
    places.lse = static_cast<float*>(lse.data());
  }
  return places;
}

absl::Cord Outputs::WithTensors(const google::protobuf::Message& rest) const {
  Response response;
  if (out_) response.Add(kOutField, *out_);
  if (lse_) response.Add(kLseField, *lse_);
  return response.Finish(rest);
}

}  // namespace attnd::rpc
