#include "server/rpc/handlers/step_calls.h"

#include "server/rpc/convert/batch_requests.h"
#include "server/rpc/handlers/outputs.h"

namespace attnd::rpc {
namespace {

class Step final : public Call {
 public:
  using Call::Call;

 private:
  absl::Status Handle() override {
    ATTND_TRY(Parse(request_));
    if (request_.has_batch()) ATTND_TRY(ReplaceBatch());
    if (!step_) return Invalid("batch is missing");
    StepInputs inputs{*step_};
    ATTND_TRY(ReadStep(request_, operands_, inputs));
    engine::LayerCall& call = inputs.call;
    ATTND_ASSIGN(engine::Binding* const binding, step_->Bind(call.spec, std::move(inputs.options)));
    ATTND_TRY(services().limits.CheckWork(binding->problem(), ProjectedFlops(call)));
    ATTND_TRY(call.fused ? PrepareHiddenStates(*call.fused)
                         : PrepareAttention(binding->problem(), call.tensors));
    ATTND_TRY(AdmitCopies(operands_));
    if (inputs.batch.queries() == 0) call.fused.reset();
    ATTND_TRY(operands_.CheckDevice("the pool's device", step_->device()));
    ATTND_ASSIGN(call.signal, operands_.EventOf(request_.regions().await_event_of()));
    call.stop = stop_token();
    call.requester = {&caller(), &reservation()};
    call.done = [this](const absl::StatusOr<engine::Report>& report) {
      operands_.Release();
      Reply(outputs_.Encode<v1::StepResponse>(report));
    };
    return run_.emplace(*step_, *binding, std::move(call)).Start();
  }

  absl::Status ReplaceBatch() {
    step_.reset();
    v1::StepBatch& wire = *request_.mutable_batch();
    ATTND_TRY(services().limits.CheckSequences("batch.sequences", wire.sequences_size()));
    ATTND_ASSIGN(auto batch, ReadBatch(wire, services().engine.store(), operands_));
    step_.emplace(services().engine, std::move(batch));
    request_.clear_batch();
    return absl::OkStatus();
  }

  static double ProjectedFlops(const engine::LayerCall& call) {
    if (!call.fused) return 0;
    return call.fused->qkv.planned->projection.flops() +
           call.fused->out.planned->projection.flops();
  }

  absl::Status PrepareAttention(const Problem& problem, Tensors& tensors) {
    if (request_.has_q()) {
      const OutputSpec spec =
          AttentionOutput(problem, problem.query_rows(), request_.regions(), request_.want_lse());
      ATTND_ASSIGN(const OutputPlaces places,
                   outputs_.Prepare(spec, services(), reservation(), operands_));
      tensors.out = places.out;
      tensors.lse = places.lse;
    }
    tensors.memory = operands_.memory();
    return absl::OkStatus();
  }

  absl::Status PrepareHiddenStates(engine::LayerProjections& layer) {
    const Projection& out = layer.out.planned->projection;
    TokenRows& rows = layer.rows;
    const OutputSpec spec{
        "out, with no regions.out,", out.dtype, {rows.tokens, out.outputs}, request_.regions()};
    ATTND_ASSIGN(const OutputPlaces places,
                 outputs_.Prepare(spec, services(), reservation(), operands_));
    rows.y = places.out;
    return absl::OkStatus();
  }

  std::optional<engine::BoundStep>& step_ = stream_step();
  v1::StepRequest request_;
  Operands operands_{services().engine.store(), caller()};
  Outputs outputs_;
  std::optional<engine::LayerRun> run_;
};

}  // namespace

Method StepMethod() { return MethodOf<Step>("Step"); }

}  // namespace attnd::rpc
