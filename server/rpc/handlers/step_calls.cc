#include "server/rpc/handlers/step_calls.h"

#include "server/engine/step/layer_run.h"
#include "server/rpc/convert/batch_requests.h"

namespace attnd::rpc {
namespace {

double ProjectedFlops(const engine::LayerInputs& layer) {
  if (!layer.fused) return 0;
  return layer.fused->qkv.planned->projection.flops() +
         layer.fused->out.planned->projection.flops();
}

class Step final : public Call {
 public:
  using Call::Call;

 private:
  absl::Status Handle() override {
    ATTND_TRY(Parse(request_));
    if (request_.has_batch()) {
      step_.reset();
      ATTND_ASSIGN(auto batch, TakeBatch(services(), *request_.mutable_batch(), operands_));
      step_.emplace(services().engine, std::move(batch));
      request_.clear_batch();
    }
    if (!step_) return Invalid("batch is missing");
    ATTND_ASSIGN(auto work,
                 ReadLayer(services(), request_, *step_, operands_, outputs_, reservation()));
    ATTND_ASSIGN(const Signal* const signal,
                 operands_.EventOf(request_.regions().await_event_of()));
    const auto done = [this](const absl::StatusOr<engine::Report>& report) {
      operands_.Release();
      Reply(outputs_.Encode<v1::StepResponse>(report));
    };
    const engine::LayerCall call{signal, stop_token(), {&caller(), &reservation()}, done};
    return run_.emplace(*step_, std::move(work), call).Start();
  }

  std::optional<engine::BoundStep>& step_ = stream().step;
  v1::StepRequest request_;
  Operands operands_{services().engine.store(), caller()};
  Outputs outputs_;
  std::optional<engine::LayerRun> run_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<engine::PlacedBatch>> TakeBatch(const Services& services,
                                                               v1::StepBatch& wire,
                                                               Operands& operands) {
  ATTND_TRY(services.limits.CheckSequences("batch.sequences", wire.sequences_size()));
  return ReadBatch(wire, services.engine.store(), operands);
}

absl::StatusOr<std::unique_ptr<engine::LayerWork>> ReadLayer(
    const Services& services, const v1::StepRequest& request, engine::BoundStep& step,
    Operands& operands, Outputs& outputs, engine::Admission::Reservation& reservation) {
  StepInputs inputs{step};
  ATTND_TRY(ReadStep(request, operands, inputs));
  engine::LayerInputs& layer = inputs.layer;
  ATTND_ASSIGN(engine::Binding* const binding, step.Bind(layer.spec, std::move(inputs.options)));
  const Problem& problem = binding->problem();
  ATTND_TRY(services.limits.CheckWork(problem, ProjectedFlops(layer)));
  if (layer.fused) {
    const Projection& out = layer.fused->out.planned->projection;
    TokenRows& rows = layer.fused->rows;
    const OutputSpec spec{
        "out, with no regions.out,", out.dtype, {rows.tokens, out.outputs}, request.regions()};
    ATTND_ASSIGN(const OutputPlaces places, outputs.Prepare(spec, services, reservation, operands));
    rows.y = places.out;
  } else if (request.has_q()) {
    const OutputSpec spec =
        AttentionOutput(problem, problem.query_rows(), request.regions(), request.want_lse());
    ATTND_ASSIGN(const OutputPlaces places, outputs.Prepare(spec, services, reservation, operands));
    layer.tensors.out = places.out;
    layer.tensors.lse = places.lse;
  }
  if (!layer.fused) layer.tensors.memory = operands.memory();
  ATTND_TRY(services.AdmitCopies(operands, reservation));
  if (inputs.batch.queries() == 0) layer.fused.reset();
  ATTND_TRY(operands.CheckDevice("the pool's device", step.device()));
  return std::make_unique<engine::LayerWork>(step, *binding, std::move(layer));
}

Method StepMethod() { return MethodOf<Step>("Step"); }

}  // namespace attnd::rpc
