#include "server/rpc/step_calls.h"

#include <algorithm>
#include <mutex>

#include "server/engine/footprint.h"
#include "server/engine/no_throw.h"
#include "server/rpc/auth/gate.h"
#include "server/rpc/batch_requests.h"
#include "server/rpc/busy_poll.h"
#include "server/rpc/outputs.h"

namespace attnd::rpc {
namespace {

// One step, from its request's bytes to its response's.
class StepExchange {
 public:
  // `batch` is the last one described, or null. A request that has its own replaces it.
  StepExchange(const Services& services, store::Identity& caller,
               engine::Admission::Reservation& reservation, std::unique_ptr<PlacedBatch>& batch)
      : services_(services),
        reservation_(reservation),
        batch_(batch),
        operands_(services.engine.store(), caller) {}

  // Either refuses the step, or sees to it that `reply` is called, which may destroy the exchange.
  template <typename Reply>
  absl::Status Start(grpc::ByteBuffer& bytes, std::stop_token stop, const Reply& reply) {
    ATTND_TRY(reservation_.Add(static_cast<int64_t>(bytes.Length())));
    ATTND_TRY(Parse(bytes, request_));
    ATTND_ASSIGN(engine::StepCall call, Read());
    call.stop = std::move(stop);
    call.requester = {&operands_.caller(), &reservation_};
    call.done = [this, reply](const absl::StatusOr<engine::Report>& report) {
      operands_.Release();
      reply(outputs_.Encode<v1::StepResponse>(report));
    };
    return run_.emplace(services_.engine, std::move(call)).Start(batch_->placement);
  }

 private:
  absl::StatusOr<engine::StepCall> Read() {
    if (request_.has_batch()) {
      batch_ = nullptr;
      ATTND_TRY(
          services_.limits.CheckSequences("batch.sequences", request_.batch().sequences_size()));
      ATTND_ASSIGN(batch_,
                   ReadBatch(*request_.mutable_batch(), services_.engine.store(), operands_));
      request_.clear_batch();
    }
    if (batch_ == nullptr) return Invalid("batch is missing");
    engine::StepCall call{.batch = &batch_->batch};
    ATTND_TRY(ReadStep(request_, services_.engine, operands_, call));
    ATTND_TRY(CheckWork(call));
    // Tensors in regions take no room in the queue, but the step's lists do.
    ATTND_TRY(
        reservation_.Add(std::ssize(call.batch->sequences) * int64_t{2 * sizeof(Sequence)} +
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
      for (const auto& product : call.layer->calls)
        projected += product.planned->projection.flops();
    }
    return services_.limits.CheckWork(call.problem, projected);
  }

  absl::Status PrepareAttention(engine::StepCall& call) {
    if (request_.has_q()) {
      const OutputSpec spec = AttentionOutput(call.problem, call.batch->queries(),
                                              request_.regions(), request_.want_lse());
      ATTND_ASSIGN(const OutputPlaces places,
                   outputs_.Prepare(spec, services_, reservation_, operands_));
      call.tensors.out = places.out;
      call.tensors.lse = places.lse;
    }
    call.tensors.memory = operands_.memory();
    return absl::OkStatus();
  }

  absl::Status PrepareHiddenStates(engine::Products& layer) {
    const Projection& qkv = layer.calls.front().planned->projection;
    const Projection& out = layer.calls.back().planned->projection;
    TokenRows& rows = layer.rows.front();
    const OutputSpec spec{
        "out, with no regions.out,", out.dtype, {rows.tokens, out.outputs}, request_.regions()};
    ATTND_ASSIGN(const OutputPlaces places,
                 outputs_.Prepare(spec, services_, reservation_, operands_));
    rows.y = places.out;
    // On the host, what lies between the stages takes memory as a request's tensors do: q, k and v
    // before and after their heads are treated, and the result of attention.
    ATTND_ASSIGN(const engine::Worker* const worker,
                 services_.engine.FindWorker("pool", batch_->placement.device));
    if (!worker->is_gpu()) {
      ATTND_TRY(reservation_.Add(2 * engine::OutputBytes(qkv) + engine::InputBytes(out)));
    }
    // The products run one after the other.
    return reservation_.Add(
        std::max(engine::ScratchBytes(*worker, qkv), engine::ScratchBytes(*worker, out)));
  }

  const Services& services_;
  engine::Admission::Reservation& reservation_;
  std::unique_ptr<PlacedBatch>& batch_;
  v1::StepRequest request_;
  Operands operands_;
  Outputs outputs_;
  std::optional<engine::StepRun> run_;
};

class Step final : public Call {
 public:
  using Call::Call;

 private:
  absl::Status Handle() override {
    return step_.Start(
        request_bytes(), stop_token(),
        [this](absl::StatusOr<grpc::ByteBuffer> response) { Reply(std::move(response)); });
  }

  std::unique_ptr<PlacedBatch> batch_;
  StepExchange step_{services(), caller(), reservation(), batch_};
};

// Reads a request, answers it, and only then reads the next, so gRPC's flow control holds back a
// client that sends ahead.
class StepStream final : public grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>,
                         private OpenStreams::Stream {
 public:
  StepStream(const Services& services, const telemetry::MethodMetrics& method,
             grpc::CallbackServerContext& context)
      : services_(services), method_(method), context_(context) {
    const absl::Status added = services.streams.Add(this, services.limits.streams);
    if (!added.ok()) {
      method.Record({.code = added.code()});
      Close(added);
    }
    ReadNext();
  }

 private:
  // What one request holds until its response has been sent.
  struct Current {
    explicit Current(StepStream& stream)
        : receipt(stream.request_),
          reservation(stream.services_.engine.admission()),
          step(stream.services_, *stream.caller_, reservation, stream.batch_) {}

    Receipt receipt;
    engine::Admission::Reservation reservation;
    StepExchange step;
  };

  void Close(const absl::Status& status) override {
    const std::lock_guard lock(mutex_);
    closing_ = status;
    if (std::exchange(reading_, false)) Finish(ToGrpc(closing_, context_));
  }

  void ReadNext() {
    const std::lock_guard lock(mutex_);
    reading_ = closing_.ok();
    reading_ ? StartRead(&request_) : Finish(ToGrpc(closing_, context_));
  }

  // A stream keeps a batch, so it must stay with one identity.
  absl::Status Authenticate() {
    ATTND_ASSIGN(store::Identity* const now, Identify(services_.authenticator, context_));
    if (caller_ == nullptr) caller_ = now;
    if (now == caller_) return absl::OkStatus();
    return absl::UnauthenticatedError("the stream's token has been given to another identity");
  }

  void OnReadDone(bool ok) override {
    if (const std::lock_guard lock(mutex_); !std::exchange(reading_, false)) return;
    if (!ok) return Finish(grpc::Status::OK);
    absl::Status allowed = Authenticate();
    allowed.Update(services_.CheckRequestSize(static_cast<int64_t>(request_.Length())));
    if (!allowed.ok()) return Finish(Receipt(request_).Close(method_, context_, allowed));
    // Another thread is taking over the sockets, and must not fall asleep during a short step.
    KeepPolling(services_.poll);
    current_ = std::make_unique<Current>(*this);
    const auto reply = [this](absl::StatusOr<grpc::ByteBuffer> response) {
      Reply(std::move(response));
    };
    const absl::Status started =
        engine::NoThrow([&] { return current_->step.Start(request_, stop_.get_token(), reply); });
    if (!started.ok()) Reply(started);
  }

  void Reply(absl::StatusOr<grpc::ByteBuffer> response) {
    grpc::Status status = current_->receipt.Close(method_, context_, response);
    if (!response.ok()) return Finish(std::move(status));
    response_.Swap(&*response);
    KeepPolling(services_.poll);
    StartWrite(&response_);
  }

  void OnWriteDone(bool ok) override {
    current_ = nullptr;
    response_.Clear();
    ok ? ReadNext() : Finish(grpc::Status::CANCELLED);
  }

  void OnCancel() override {
    stop_.request_stop();
    services_.engine.FlushStopped();
  }

  void OnDone() override {
    services_.streams.Remove(this);
    delete this;
  }

  const Services& services_;
  const telemetry::MethodMetrics& method_;
  grpc::CallbackServerContext& context_;
  store::Identity* caller_ = nullptr;  // From the first request on.
  std::stop_source stop_;
  grpc::ByteBuffer request_;
  grpc::ByteBuffer response_;
  std::unique_ptr<PlacedBatch> batch_;
  std::unique_ptr<Current> current_;

  std::mutex mutex_;
  bool reading_ = false;  // Whoever clears this goes on with the stream.
  absl::Status closing_;
};

}  // namespace

Method StepMethod() { return MethodOf<Step>("Step"); }

grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>* BeginStepStream(
    const Services& services, const telemetry::MethodMetrics& method,
    grpc::CallbackServerContext& context) {
  return new StepStream(services, method, context);
}

}  // namespace attnd::rpc
