// Client::Attend, on messages and on views.
#include <algorithm>

#include "client/cpp/base/workers.h"
#include "client/cpp/channel/in_stream.h"
#include "client/cpp/split/split_attend.h"
#include "client/cpp/state/sessions.h"

namespace attnd::client {
namespace {

// Any one region of the request, or 0. All of them are on the same server.
uint64_t RegionOf(const v1::AttendRequest& request) {
  uint64_t region = std::max({request.q().slice().region(), request.k().slice().region(),
                              request.v().slice().region(), request.indices().slice().region(),
                              request.bias().slice().region(), AnyRegionOf(request.regions())});
  for (const v1::Sequence& sequence : request.sequences()) {
    region = std::max(region, sequence.mask().slice().region());
  }
  return region;
}

absl::StatusOr<v1::AttendResponse> SendOneAttend(Connection& connection, v1::AttendRequest settings,
                                                 Operands& operands, const Budget& budget) {
  const auto encode = [&](RegionGuard& guard, Encoder& encoder) {
    for (v1::Sequence& sequence : *settings.mutable_sequences()) {
      if (sequence.has_mask()) guard.Stamp(*sequence.mutable_mask());
    }
    encoder.AddFields(settings);
    operands.Encode({settings.kQFieldNumber, settings.kKFieldNumber, settings.kVFieldNumber,
                     settings.kIndicesFieldNumber, settings.kBiasFieldNumber},
                    settings.kRegionsFieldNumber, guard, encoder);
  };
  v1::AttendResponse response;
  ATTND_TRY(RegionGuard::Run(connection, budget, encode, [&](const Encoder& encoder) {
    return connection.Send("Attend", encoder, {response, operands.out, operands.lse}, budget);
  }));
  return response;
}

absl::StatusOr<v1::Execution> SendPart(Connection& connection, Staging* staging,
                                       const v1::AttendRequest& part, const Tensors& tensors,
                                       int64_t call_bytes, const Budget& budget) {
  const auto send = [&](Operands& each) { return SendOneAttend(connection, part, each, budget); };
  ATTND_ASSIGN(const auto response,
               Carry(staging, tensors, call_bytes, part.placement().device(), budget, send));
  return response.execution();
}

absl::StatusOr<Tensors> CuttableViews(const v1::AttendRequest& request) {
  Tensors views;
  ATTND_ASSIGN(views.q, ViewOf("q", request.q(), 3));
  ATTND_ASSIGN(views.k, ViewOf("k", request.k(), 3));
  ATTND_ASSIGN(views.v, request.has_v_dim_in_k() ? TensorView() : ViewOf("v", request.v(), 3));
  ATTND_ASSIGN(views.indices,
               ViewOf("indices", request.has_indices() ? &request.indices() : nullptr));
  ATTND_ASSIGN(views.bias, ViewOf("bias", request.has_bias() ? &request.bias() : nullptr));
  ATTND_TRY(CheckCuttable(request, views));
  return views;
}

absl::StatusOr<v1::AttendResponse> AttendMessage(Connection& connection,
                                                 const v1::AttendRequest& request,
                                                 const Budget& budget) {
  v1::AttendRequest settings;
  if (request.has_v_dim_in_k()) settings.set_v_dim_in_k(request.v_dim_in_k());
  *settings.mutable_sequences() = request.sequences();
  if (request.has_options()) *settings.mutable_options() = request.options();
  if (request.has_placement()) *settings.mutable_placement() = request.placement();
  absl::StatusOr<Tensors> views = CuttableViews(request);
  // A malformed request is sent whole, since the server gives the best error for it.
  const auto fits = [&](PartLimits limits) {
    return RegionOf(request) != 0 ||
           (views.ok() ? Fits(settings, *views, limits)
                       : std::cmp_less_equal(request.ByteSizeLong(), limits.bytes));
  };
  ATTND_ASSIGN(const PartLimits limits, connection.LimitsFor(fits, budget));
  if (fits(limits)) {
    Operands operands = {
        {Operand::Of(request.q(), request.has_q()), Operand::Of(request.k(), request.has_k()),
         Operand::Of(request.v(), request.has_v()),
         Operand::Of(request.indices(), request.has_indices()),
         Operand::Of(request.bias(), request.has_bias())},
        request.regions()};
    return SendOneAttend(connection, std::move(settings), operands, budget);
  }
  ATTND_TRY(views.status());
  v1::AttendResponse whole;
  AllocateOutputs(ValueDimOf(settings, *views), true, whole, *views);
  const auto send = [&](const v1::AttendRequest& part, const Tensors& own) {
    return SendPart(connection, nullptr, part, own, 0, budget);
  };
  ATTND_ASSIGN(*whole.mutable_execution(), AttendInParts(settings, *views, limits, {}, send));
  return whole;
}

// The parts that are under way hold at most half of the call's bytes.
Pipeline PipelineFor(const v1::AttendRequest& settings, const Tensors& tensors, PartLimits limits) {
  constexpr int64_t kMiB = 1 << 20;
  constexpr int64_t kParts = 4;
  const int64_t bytes = BytesOf(tensors);
  // A part's request and its response may each have this many.
  const int64_t part_bytes = std::clamp(bytes / (4 * kParts), kMiB / 2, 16 * kMiB);
  // Each part may need all of these.
  const int64_t repeated = tensors.indices.bytes() + tensors.bias.bytes();
  if (bytes <= 8 * kMiB || repeated > part_bytes / 2 || tensors.q.gpu != TensorView::kHost ||
      kParts * part_bytes > limits.bytes || settings.options().batch_invariant()) {
    return {};
  }
  return {part_bytes + kMessageBytes, kParts};
}

absl::StatusOr<v1::Execution> AttendIn(Sessions& sessions, const v1::AttendRequest& settings,
                                       const Tensors& tensors, const Budget& budget) {
  Connection& connection = *sessions.sharing().server();
  const auto send = [&](const v1::AttendRequest& part, const Tensors& own) {
    return SendPart(connection, &sessions.Take()->staging, part, own, BytesOf(tensors), budget);
  };
  const auto fits = [&](PartLimits limits) { return Fits(settings, tensors, limits); };
  ATTND_ASSIGN(PartLimits limits, connection.LimitsFor(fits, budget));
  const Pipeline pipeline = PipelineFor(settings, tensors, limits);
  if (!fits(limits)) {
    ATTND_ASSIGN(limits,
                 sessions.Take()->staging.Widen(limits, tensors, settings.placement().device(),
                                                settings.ByteSizeLong(), budget));
  }
  if (pipeline.parts == 1 && fits(limits)) return send(settings, tensors);
  return AttendInParts(settings, tensors, limits, pipeline, send, budget);
}

}  // namespace

absl::StatusOr<v1::AttendResponse> Client::Attend(const v1::AttendRequest& request,
                                                  const CallOptions& options) const {
  const uint64_t region = RegionOf(request);
  return Route(*this, region, Budget(options, region != 0),
               [&](const Server& server, const Budget& budget) {
                 return AttendMessage(*server, request, budget);
               });
}

absl::StatusOr<v1::Execution> Client::AttendViews(const v1::AttendRequest& settings,
                                                  const Tensors& tensors,
                                                  const CallOptions& options) const {
  return WithSafeOutputs(tensors, [&](const Tensors& safe) -> absl::StatusOr<v1::Execution> {
    if (settings.has_indices() || settings.has_bias()) {
      return Refuse("indices and bias must be among the views, not in the settings");
    }
    if (safe.weights) return Refuse("weights is given, but only a step selects");
    ATTND_TRY(CheckCuttable(settings, safe));
    ATTND_TRY(CheckOutputs(safe, ValueDimOf(settings, safe)));
    return Route(*this, 0, BudgetFor(*SettingsOf(*this), safe.q, options, false),
                 [&](const Server& server, const Budget& budget) {
                   return sessions_->With(server, budget, [&](Sessions& sessions) {
                     const auto blocking = [&] {
                       return AttendIn(sessions, settings, safe, budget);
                     };
                     if (!GoesInStream(options, safe)) return blocking();
                     v1::ChannelRequest call;
                     *call.mutable_attend() = settings;
                     return RunInStream(sessions, std::move(call), safe, budget, blocking);
                   });
                 });
  });
}

void Client::AttendAsync(v1::AttendRequest settings, Tensors tensors, const CallOptions& options,
                         Completion done) const {
  StartCall(
      sessions_.get(), options,
      [*this, settings = std::move(settings), tensors = std::move(tensors), done = std::move(done)](
          const CallOptions& left) { done(AttendViews(settings, tensors, left)); });
}

}  // namespace attnd::client
