#include "server/rpc/handlers/step_calls.h"

#include <algorithm>

#include "server/engine/devices/footprint.h"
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
    ATTND_ASSIGN(engine::StepCall call, Read());
    call.stop = stop_token();
    call.requester = {&caller(), &reservation()};
    call.done = [this](const absl::StatusOr<engine::Report>& report) {
      operands_.Release();
      Reply(outputs_.Encode<v1::StepResponse>(report));
    };
    return run_.emplace(services().engine, std::move(call)).Start(batch_->placement);
  }

  absl::StatusOr<engine::StepCall> Read() {
    if (request_.has_batch()) {
      batch_ = nullptr;
      ATTND_TRY(
          services().limits.CheckSequences("batch.sequences", request_.batch().sequences_size()));
      ATTND_ASSIGN(batch_,
                   ReadBatch(*request_.mutable_batch(), services().engine.store(), operands_));
      request_.clear_batch();
    }
    if (batch_ == nullptr) return Invalid("batch is missing");
    engine::StepCall call{.batch = &batch_->batch};
    ATTND_TRY(ReadStep(request_, services().engine, operands_, call));
    ATTND_TRY(CheckWork(call));
    // Tensors in regions take no room in the queue, but the step's lists do.
    ATTND_TRY(Admit(std::ssize(call.batch->sequences) * int64_t{2 * sizeof(Sequence)} +
                    (call.spec.appends ? call.batch->appended * int64_t{sizeof(Slot)} : 0)));
    ATTND_TRY(call.layer ? PrepareHiddenStates(*call.layer) : PrepareAttention(call));
    if (call.batch->queries() == 0) call.layer.reset();
    ATTND_TRY(operands_.CheckDevice("the pool's device", batch_->placement.device));
    ATTND_ASSIGN(call.signal, operands_.EventOf(request_.regions().await_event_of()));
    return call;
  }

  absl::Status CheckWork(engine::StepCall& call) const {
    store::Describe(*call.batch, call.spec, call.problem);
    double projected = 0;
    if (call.layer) {
      projected =
          call.layer->qkv.planned->projection.flops() + call.layer->out.planned->projection.flops();
    }
    return services().limits.CheckWork(call.problem, projected);
  }

  absl::Status PrepareAttention(engine::StepCall& call) {
    if (request_.has_q()) {
      const OutputSpec spec = AttentionOutput(call.problem, call.batch->queries(),
                                              request_.regions(), request_.want_lse());
      ATTND_ASSIGN(const OutputPlaces places,
                   outputs_.Prepare(spec, services(), reservation(), operands_));
      call.tensors.out = places.out;
      call.tensors.lse = places.lse;
    }
    call.tensors.memory = operands_.memory();
    return absl::OkStatus();
  }

  absl::Status PrepareHiddenStates(engine::LayerProjections& layer) {
    const Projection& qkv = layer.qkv.planned->projection;
    const Projection& out = layer.out.planned->projection;
    TokenRows& rows = layer.rows;
    const OutputSpec spec{
        "out, with no regions.out,", out.dtype, {rows.tokens, out.outputs}, request_.regions()};
    ATTND_ASSIGN(const OutputPlaces places,
                 outputs_.Prepare(spec, services(), reservation(), operands_));
    rows.y = places.out;
    // On the host, what lies between the stages takes memory as a request's tensors do: q, k and v
    // before and after their heads are treated, and the result of attention.
    ATTND_ASSIGN(const engine::Worker* const worker,
                 services().engine.router().FindWorker("pool", batch_->placement.device));
    if (!worker->is_gpu()) {
      ATTND_TRY(Admit(2 * engine::OutputBytes(qkv) + engine::InputBytes(out)));
    }
    // The products run one after the other.
    return Admit(std::max(engine::ScratchBytes(*worker, qkv), engine::ScratchBytes(*worker, out)));
  }

  std::unique_ptr<PlacedBatch>& batch_ = stream_batch();  // A request that has its own replaces it.
  v1::StepRequest request_;
  Operands operands_{services().engine.store(), caller()};
  Outputs outputs_;
  std::optional<engine::StepRun> run_;
};

}  // namespace

Method StepMethod() { return MethodOf<Step>("Step"); }

}  // namespace attnd::rpc
