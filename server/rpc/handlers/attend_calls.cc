#include "server/rpc/handlers/attend_calls.h"

#include "kernels/base/status_macros.h"
#include "server/rpc/convert/requests.h"
#include "server/rpc/convert/responses.h"
#include "server/rpc/handlers/outputs.h"

namespace attnd::rpc {
namespace {

class Attend final : public Call {
 public:
  using Call::Call;

 private:
  absl::Status Handle() override {
    ATTND_TRY(Parse(request_));
    ATTND_TRY(services().limits.CheckSequences("sequences", request_.sequences_size()));
    ATTND_ASSIGN(problem_, ReadProblem(request_));
    ATTND_ASSIGN(engine::Placement placement, ReadPlacement(request_.placement()));
    Tensors tensors;
    ATTND_TRY(FindInputs(tensors));
    ATTND_TRY(services().limits.CheckWork(problem_));
    ATTND_ASSIGN(
        const OutputPlaces places,
        outputs_.Prepare(AttentionOutput(problem_, problem_.query_rows(), request_.regions(), true),
                         services(), reservation(), operands_));
    ATTND_TRY(services().AdmitCopies(operands_, reservation()));
    tensors.out = places.out;
    tensors.lse = places.lse;
    tensors.memory = operands_.memory();
    if (placement.device.empty()) placement.device = operands_.gpu();
    ATTND_TRY(operands_.CheckDevice("placement.device", placement.device));
    ATTND_ASSIGN(const Signal* const event, operands_.EventOf(request_.regions().await_event_of()));
    const auto done = [this](const absl::StatusOr<engine::Report>& report) {
      operands_.Release();
      Reply(outputs_.Encode<v1::AttendResponse>(report));
    };
    ATTND_ASSIGN(const auto choice, services().engine.router().Choose(problem_, placement));
    ATTND_ASSIGN(const int64_t items, engine::CheckPlanSizes(problem_, choice.route));
    const engine::Requester requester{&caller(), &reservation()};
    ATTND_TRY(engine::AdmitPlans(items, requester));
    ATTND_TRY(engine::AdmitLists(choice.worker->device(), problem_, requester));
    services().engine.Submit(
        *choice.worker,
        {engine::AttentionWork{&problem_, tensors, choice.route}, stop_token(), done, &caller()},
        event);
    return absl::OkStatus();
  }

  absl::Status FindInputs(Tensors& tensors) {
    int64_t copied = std::ssize(problem_.sequences) * kBytesPerSequence;
    for (const v1::Sequence& sequence : request_.sequences())
      copied += sequence.mask().slice().size();
    ATTND_TRY(Admit(copied));
    ATTND_ASSIGN(masks_, TakeMasks("sequences", *request_.mutable_sequences(), operands_));
    tensors.masks = masks_.data();
    ATTND_ASSIGN(tensors.q, operands_.Input("q", request_.q()));
    ATTND_ASSIGN(tensors.k, operands_.Input("k", request_.k()));
    ATTND_ASSIGN(tensors.v, problem_.v_in_k ? tensors.k : operands_.Input("v", request_.v()));
    return FindListsAndBias(request_, operands_, tensors);
  }

  // A sequence may take two bytes on the wire, and is held both as a message and as a struct.
  static constexpr int64_t kBytesPerSequence = sizeof(v1::Sequence) + sizeof(Sequence);

  v1::AttendRequest request_;
  Problem problem_;
  std::vector<uint8_t> masks_;
  Operands operands_{services().engine.store(), caller()};
  Outputs outputs_;
};

class ExplainPlan final : public Call {
 public:
  using Call::Call;

 private:
  absl::Status Handle() override {
    v1::ExplainPlanRequest request;
    ATTND_TRY(Parse(request));
    ATTND_TRY(services().limits.CheckSequences("sequences", request.sequences_size()));
    ATTND_ASSIGN(Problem problem, ReadProblem(request));
    ATTND_ASSIGN(const engine::Placement placement, ReadPlacement(request.placement()));
    ATTND_TRY(Admit(std::ssize(problem.sequences) * int64_t{sizeof(Sequence)}));
    return services().engine.explainer().Explain(
        std::move(problem), request.topology(), placement, {&caller(), &reservation()},
        stop_token(),
        [this, mapping = placement.mapping](const absl::StatusOr<engine::Explanation>& result) {
          if (!result.ok()) return Reply(result.status());
          Reply(Serialize(ToMessage(*result, mapping)));
        });
  }
};

}  // namespace

Method AttendMethod() { return MethodOf<Attend>("Attend"); }

std::vector<Method> AttendMethods() {
  return {AttendMethod(), MethodOf<ExplainPlan>("ExplainPlan")};
}

}  // namespace attnd::rpc
