#include "server/rpc/handlers/projection_calls.h"

#include "server/engine/devices/footprint.h"
#include "server/rpc/convert/pool_requests.h"
#include "server/rpc/convert/projection_requests.h"
#include "server/rpc/convert/responses.h"
#include "server/rpc/handlers/outputs.h"
#include "server/rpc/handlers/state_call.h"

namespace attnd::rpc {
namespace {

absl::Status BeginUpload(StateCall& call, const v1::BeginUploadRequest& request) {
  ATTND_ASSIGN(const store::WeightSpec spec, ReadWeightSpec(request.spec()));
  ATTND_ASSIGN(const auto idle,
               ReadTtl("idle_seconds", request.has_idle_seconds(), request.idle_seconds()));
  ATTND_TRY(call.HoldLease(request.lease()));
  return call.On(call.store().housekeeper(), [&call, &request, spec, idle]() -> StateCall::Result {
    ATTND_ASSIGN(const store::Handle handle,
                 call.store().weights().BeginUpload(call.Name(request, "BeginUpload"), spec, idle));
    ATTND_ASSIGN(const store::StoredWeight* const weight, call.operands().WeightOf(handle));
    return Serialize(ToMessage(*weight));
  });
}

absl::Status UploadChunk(StateCall& call, const v1::UploadChunkRequest& request) {
  ATTND_ASSIGN(store::StoredWeight* const weight, call.operands().WeightOf(request.weight()));
  return call.On(call.store().weights().loader(), [weight, &request]() -> StateCall::Result {
    ATTND_TRY(weight->Append(request.offset(), request.data()));
    return Serialize(v1::UploadChunkResponse());
  });
}

absl::Status FinishUpload(StateCall& call, const v1::FinishUploadRequest& request) {
  ATTND_ASSIGN(store::StoredWeight* const weight, call.operands().WeightOf(request.weight()));
  return call.On(call.store().weights().loader(), [weight, &call, &request]() -> StateCall::Result {
    const absl::Status finished = weight->Finish(request.crc32());
    if (absl::IsDataLoss(finished))
      call.store().weights().Release(call.caller(), {&weight->handle, 1});
    ATTND_TRY(finished);
    return Serialize(ToMessage(*weight));
  });
}

// Answers behind the housekeeper's work, when idle memory has been freed.
absl::Status ReleaseWeights(StateCall& call, const v1::ReleaseWeightsRequest& request) {
  call.store().weights().Release(call.caller(),
                                 std::span(request.weights().data(), request.weights_size()));
  return call.On(call.store().housekeeper(),
                 []() -> StateCall::Result { return Serialize(v1::ReleaseWeightsResponse()); });
}

absl::Status ExplainProjection(StateCall& call, const v1::ExplainProjectionRequest& request) {
  ATTND_ASSIGN(const Projection projection, ReadProjection("", request));
  ATTND_ASSIGN(const engine::ProjectionPlacement wish, ReadWish(request.options()));
  if (!request.topology().empty()) {
    ATTND_ASSIGN(const engine::ImaginedDevice device, ReadImaginedDevice(request));
    ATTND_ASSIGN(const auto explanation, engine::ExplainProjection(projection, device, wish.order));
    return call.Answer(ToMessage(explanation));
  }
  ATTND_ASSIGN(const auto choice,
               call.engine().router().Choose(projection, request.options().device(), wish));
  const DeviceInfo& device = choice.worker->device();
  const engine::PlannedProjection& planned = *choice.planned;
  return call.Answer(ToMessage(engine::ProjectionExplanation{
      device.name, planned.kernel.name, device.topology, planned.layout, planned.traffic}));
}

class Project final : public Call {
 public:
  using Call::Call;

 private:
  absl::Status Handle() override {
    ATTND_TRY(Parse(request_));
    ATTND_ASSIGN(ProjectInputs inputs, ReadProject(request_, operands_));
    const Projection& projection = inputs.projection;
    ATTND_TRY(services().limits.CheckWork(projection.flops()));
    ATTND_ASSIGN(const auto choice,
                 services().engine.router().Choose(projection, inputs.device, inputs.wish));
    if (request_.has_inline_weight()) {
      ATTND_TRY(Admit(engine::PackedBytes(*choice.worker, projection)));
    }
    ATTND_TRY(Admit(engine::ScratchBytes(*choice.worker, projection)));
    ATTND_ASSIGN(const OutputPlaces places,
                 outputs_.Prepare({"y, with no regions.out,",
                                   ElementType::Of(projection.dtype),
                                   {inputs.rows.tokens, projection.outputs},
                                   request_.regions()},
                                  services(), reservation(), operands_));
    ATTND_TRY(services().AdmitCopies(operands_, reservation()));
    ATTND_ASSIGN(const Signal* const event, operands_.EventOf(request_.regions().await_event_of()));
    const auto done = [this](const absl::StatusOr<engine::Report>& report) {
      operands_.Release();
      Reply(outputs_.Encode<v1::ProjectResponse>(report));
    };
    if (inputs.rows.tokens == 0) {
      done(engine::Report{choice.worker->device().name, choice.planned->kernel.name});
      return absl::OkStatus();
    }
    inputs.rows.y = places.out;
    services().engine.Submit(*choice.worker,
                             {engine::ProjectionWork{choice.planned, inputs.weight, inputs.rows},
                              stop_token(), done, &caller()},
                             event);
    return absl::OkStatus();
  }

  v1::ProjectRequest request_;
  Operands operands_{services().engine.store(), caller()};
  Outputs outputs_;
};

}  // namespace

Method ProjectMethod() { return MethodOf<Project>("Project"); }

std::vector<Method> ProjectionMethods() {
  return {StateMethod<BeginUpload>("BeginUpload"),
          StateMethod<UploadChunk>("UploadChunk"),
          StateMethod<FinishUpload>("FinishUpload"),
          StateMethod<ReleaseWeights>("ReleaseWeights"),
          StateMethod<ExplainProjection>("ExplainProjection"),
          ProjectMethod()};
}

}  // namespace attnd::rpc
