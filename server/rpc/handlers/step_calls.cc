#include "server/rpc/handlers/step_calls.h"

#include "server/engine/step/layer_run.h"
#include "server/rpc/convert/batch_requests.h"

namespace attnd::rpc {
namespace {

double ProjectedFlops(const engine::LayerInputs& layer, const Problem& problem) {
  if (!layer.fused) return 0;
  double flops = 0;
  for (const Projection& product : layer.fused->Products(problem)) flops += product.flops();
  return flops;
}

OutputSpec SelectOutput(const Problem& problem, const Selector& selector,
                        const v1::RegionUse& regions) {
  OutputSpec spec{
      kOutInResponse, {v1::DATA_TYPE_I32, sizeof(int32_t)}, {problem.query_rows()}, regions};
  if (selector.block > 0) spec.shape.push_back(problem.q_heads);
  spec.shape.push_back(selector.count);
  return spec;
}

template <CallKind Kind>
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
    engine::KeptSelection* const kept = Kind == CallKind::kStream ? &stream().selection : nullptr;
    ATTND_ASSIGN(auto work,
                 ReadLayer(services(), request_, *step_, kept, operands_, outputs_, reservation()));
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
    engine::KeptSelection* kept, Operands& operands, Outputs& outputs,
    engine::Admission::Reservation& reservation) {
  StepInputs inputs{step, kept};
  ATTND_TRY(ReadStep(request, operands, inputs));
  engine::LayerInputs& layer = inputs.layer;
  ATTND_ASSIGN(engine::Binding* const binding,
               step.Bind(*layer.spec.layer, layer.query_use(), std::move(inputs.options)));
  const Problem& problem = binding->problem();
  ATTND_TRY(services.limits.CheckWork(problem, ProjectedFlops(layer, problem)));
  if (layer.fused) {
    const Projection& out = layer.fused->last();
    TokenRows& rows = layer.fused->rows;
    const OutputSpec spec{
        kOutInResponse, ElementType::Of(out.dtype), {rows.tokens, out.outputs}, request.regions()};
    ATTND_ASSIGN(const OutputPlaces places, outputs.Prepare(spec, services, reservation, operands));
    rows.y = places.out;
  } else if (layer.select && !request.select().keep()) {
    const OutputSpec spec = SelectOutput(problem, layer.select->selector, request.regions());
    ATTND_ASSIGN(const OutputPlaces places, outputs.Prepare(spec, services, reservation, operands));
    layer.select->tensors.indices = static_cast<int32_t*>(places.out);
    layer.select->tensors.indices_memory = operands.memory();
  } else if (request.has_q() && !layer.select) {
    const OutputSpec spec =
        AttentionOutput(problem, problem.query_rows(), request.regions(), request.want_lse());
    ATTND_ASSIGN(const OutputPlaces places, outputs.Prepare(spec, services, reservation, operands));
    layer.tensors.out = places.out;
    layer.tensors.lse = places.lse;
  }
  layer.tensors.memory = operands.memory();
  ATTND_TRY(services.AdmitCopies(operands, reservation));
  if (inputs.batch.queries() == 0) layer.fused.reset();
  ATTND_TRY(operands.CheckDevice("the pool's device", step.device()));
  return std::make_unique<engine::LayerWork>(step, *binding, std::move(layer));
}

Method StepMethod() { return MethodOf<Step<CallKind::kUnary>>("Step"); }

Method StepStreamMethod() {
  Method method = MethodOf<Step<CallKind::kStream>>("StepStream");
  method.kind = CallKind::kStream;
  return method;
}

}  // namespace attnd::rpc
