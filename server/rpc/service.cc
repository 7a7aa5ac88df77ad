#include "server/rpc/service.h"

#include "absl/strings/str_cat.h"
#include "attnd/v1/attnd.grpc.pb.h"
#include "kernels/api/status_macros.h"
#include "server/rpc/requests.h"
#include "server/rpc/responses.h"
#include "server/rpc/wire.h"

namespace attnd::rpc {
namespace {

class Attend final : public Call {
 public:
  using Call::Call;
  static constexpr const char* kMethod = "Attend";

 private:
  absl::Status Handle() override {
    ATTND_TRY(AdmitRequest());
    ATTND_TRY(Parse(request_));
    ATTND_ASSIGN(problem_, ReadProblem(request_));
    ATTND_ASSIGN(const engine::Placement placement, ReadPlacement(request_.placement()));
    ATTND_TRY(AllocateOutputs());
    masks_ = TakeMasks(request_);
    const Tensors tensors{.q = request_.q().data().data(),
                          .k = request_.k().data().data(),
                          .v = (problem_.v_in_k ? request_.k() : request_.v()).data().data(),
                          .masks = masks_.data(),
                          .out = out_.data(),
                          .lse = static_cast<float*>(lse_.data())};
    return services().engine.Attend(
        placement,
        {&problem_, tensors, stop_token(),
         [this](const absl::StatusOr<engine::Report>& report) { Reply(Encode(report)); }});
  }

  absl::Status AllocateOutputs() {
    constexpr int64_t kRestOfResponse = 1 << 10;
    const TensorBytes bytes = BytesOf(problem_);
    if (bytes.outputs() + kRestOfResponse > services().max_message_bytes) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "the response would have ", bytes.outputs() + kRestOfResponse,
          " bytes, but --max-message-bytes is ", services().max_message_bytes, ": split the call"));
    }
    ATTND_TRY(Admit(bytes.outputs() + std::ssize(problem_.sequences) * kBytesPerSequence));
    const int64_t rows = problem_.query_rows();
    ATTND_TRY(out_.Allocate(request_.q().dtype(), {rows, problem_.q_heads, problem_.value_dim},
                            bytes.out));
    return lse_.Allocate(v1::DATA_TYPE_F32, {rows, problem_.q_heads}, bytes.lse);
  }

  absl::StatusOr<grpc::ByteBuffer> Encode(const absl::StatusOr<engine::Report>& report) const {
    ATTND_TRY(report.status());
    v1::AttendResponse rest;
    *rest.mutable_execution() = ToMessage(*report);
    std::vector<grpc::Slice> slices;
    out_.AppendTo(slices, v1::AttendResponse::kOutFieldNumber);
    lse_.AppendTo(slices, v1::AttendResponse::kLseFieldNumber);
    slices.emplace_back(rest.SerializeAsString());
    return grpc::ByteBuffer(slices.data(), slices.size());
  }

  // A sequence may take two bytes on the wire, and is held both as a message and as a struct.
  static constexpr int64_t kBytesPerSequence = sizeof(v1::Sequence) + sizeof(Sequence);

  v1::AttendRequest request_;
  Problem problem_;
  std::vector<uint8_t> masks_;
  OutputTensor out_;
  OutputTensor lse_;
};

class ExplainPlan final : public Call {
 public:
  using Call::Call;
  static constexpr const char* kMethod = "ExplainPlan";

 private:
  absl::Status Handle() override {
    v1::ExplainPlanRequest request;
    ATTND_TRY(AdmitRequest());
    ATTND_TRY(Parse(request));
    ATTND_ASSIGN(problem_, ReadProblem(request));
    ATTND_ASSIGN(const engine::Placement placement, ReadPlacement(request.placement()));
    ATTND_TRY(Admit(std::ssize(problem_.sequences) * int64_t{sizeof(Sequence)}));
    return services().engine.Explain(
        problem_, request.topology(), placement, stop_token(),
        [this, mapping = placement.mapping](const absl::StatusOr<engine::Explanation>& result) {
          if (!result.ok()) return Reply(result.status());
          Reply(Serialize(ToMessage(*result, mapping)));
        });
  }

  Problem problem_;
};

// Takes no room in the queue, so that it answers when the queue is full or draining.
class GetStatus final : public Call {
 public:
  using Call::Call;
  static constexpr const char* kMethod = "GetStatus";

 private:
  absl::Status Handle() override {
    v1::GetStatusRequest request;
    ATTND_TRY(Parse(request));
    engine::Engine& engine = services().engine;
    v1::GetStatusResponse response;
    response.set_version(ATTND_VERSION);
    response.set_epoch(services().epoch);
    for (const auto& worker : engine.workers()) *response.add_devices() = ToMessage(*worker);
    v1::Limits& limits = *response.mutable_limits();
    limits.set_max_message_bytes(services().max_message_bytes);
    limits.set_max_queue_bytes(engine.admission().limit_bytes());
    limits.set_max_sequences(kMaxSequences);
    limits.set_max_heads(kMaxHeads);
    limits.set_max_head_dim(kMaxHeadDim);
    response.set_queue_bytes(engine.admission().held_bytes());
    Reply(Serialize(response));
    return absl::OkStatus();
  }
};

// The handlers take raw bytes, so that a request is admitted and scanned before it is parsed.
using RawService =
    v1::Attnd::WithRawCallbackMethod_Attend<v1::Attnd::WithRawCallbackMethod_GetStatus<
        v1::Attnd::WithRawCallbackMethod_ExplainPlan<v1::Attnd::Service>>>;

class Service final : public RawService {
 public:
  explicit Service(const Services& services) : services_(services) {
    for (const char* method :
         {rpc::Attend::kMethod, rpc::GetStatus::kMethod, rpc::ExplainPlan::kMethod}) {
      services.metrics.DeclareMethod(method);
    }
  }

  grpc::ServerUnaryReactor* Attend(grpc::CallbackServerContext* context, const grpc::ByteBuffer* in,
                                   grpc::ByteBuffer* out) override {
    return Begin<rpc::Attend>(context, in, out);
  }
  grpc::ServerUnaryReactor* GetStatus(grpc::CallbackServerContext* context,
                                      const grpc::ByteBuffer* in, grpc::ByteBuffer* out) override {
    return Begin<rpc::GetStatus>(context, in, out);
  }
  grpc::ServerUnaryReactor* ExplainPlan(grpc::CallbackServerContext* context,
                                        const grpc::ByteBuffer* in,
                                        grpc::ByteBuffer* out) override {
    return Begin<rpc::ExplainPlan>(context, in, out);
  }

 private:
  template <typename Handler>
  Call* Begin(grpc::CallbackServerContext* context, const grpc::ByteBuffer* in,
              grpc::ByteBuffer* out) const {
    // The request is this call's own. Parsing empties it, so that its bytes are not held twice.
    auto* call = new Handler(
        services_, {Handler::kMethod, *context, const_cast<grpc::ByteBuffer&>(*in), *out});
    call->Start();
    return call;
  }

  const Services services_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeService(const Services& services) {
  return std::make_unique<Service>(services);
}

}  // namespace attnd::rpc
