// Client::Step and StepStream, which differ only in using a unary RPC or a stream.
#include <map>
#include <utility>

#include "attnd/step_stream.h"
#include "client/cpp/split/parts.h"
#include "client/cpp/split/split_step.h"
#include "client/cpp/transport/servers.h"

namespace attnd::client {
namespace {

// A batch, and whether the open stream has it.
struct HeldBatch {
  v1::StepBatch batch;
  bool sent = false;
};

// Calls `visit` for each of the batch's tensors that lies in a region.
template <typename Visit>
void ForSlices(v1::StepBatch& batch, Visit visit) {
  for (v1::StepSequence& sequence : *batch.mutable_sequences()) {
    if (sequence.mask().has_slice()) visit(*sequence.mutable_mask());
  }
  for (v1::GroupTables& tables : *batch.mutable_tables()) {
    if (tables.block_table().has_slice()) visit(*tables.mutable_block_table());
    if (tables.slots().has_slice()) visit(*tables.mutable_slots());
  }
  if (batch.positions().has_slice()) visit(*batch.mutable_positions());
}

bool UsesRegions(const v1::StepRequest& request, v1::StepBatch& batch) {
  bool found = request.q().has_slice() || request.k().has_slice() || request.v().has_slice() ||
               request.fused().hidden().has_slice() || request.regions().ByteSizeLong() > 0;
  ForSlices(batch, [&](const v1::Tensor&) { found = true; });
  return found;
}

// One call of Step.
class Stepper {
 public:
  // With no `stream`, it uses the unary RPC.
  Stepper(const Client& client, RawStepStream* stream, const Budget& budget)
      : connection_(*client.connection()), stream_(stream), budget_(budget) {}

  absl::StatusOr<v1::StepResponse> Run(const v1::StepRequest& request, HeldBatch& held) {
    if (request.has_order() || held.batch.phase() != v1::STEP_PHASE_WHOLE ||
        UsesRegions(request, held.batch)) {
      return Number(request, held);
    }
    const WholeStep step = {
        request, held.batch,
        request.has_fused() ? connection_.OutputsOf(request.fused().out_weight()) : std::nullopt};
    const auto fits = [&](PartLimits limits) { return Fits(step, limits); };
    const absl::StatusOr<PartLimits> limits = connection_.LimitsFor(fits, budget_);
    if (!limits.ok()) return limits.status();
    if (fits(*limits)) return Number(request, held);

    held.sent = false;
    bool changed = false;
    const auto send = [&](const v1::StepRequest& part) {
      HeldBatch own = {part.batch()};
      absl::StatusOr<v1::StepResponse> response = Number(part, own);
      changed |= response.ok() && (part.has_k() || part.has_fused()) &&
                 part.batch().phase() != v1::STEP_PHASE_CHECK;
      return response;
    };
    GrownSequences grown;
    absl::StatusOr<v1::StepResponse> result = StepInParts(step, *limits, send, grown);
    if (result.ok() || !changed) return result;
    if (!held.batch.tables().empty()) {
      return WithNote(result.status(), "the step was split, and some of its slots are written");
    }
    if (!IsInDoubt(result.status()) && Undo(connection_, request.layer(), grown)) return result;
    return WithNote(
        result.status(),
        "the step was split, and parts of it may stand: truncate its sequences to their positions");
  }

 private:
  absl::StatusOr<v1::StepResponse> Number(const v1::StepRequest& request, HeldBatch& held) {
    v1::StepRequest settings = SettingsOf(request);
    v1::StepResponse response;
    const bool writes = request.has_k() || request.has_fused();
    const auto send = [&](const v1::WriteOrder& order) {
      if (writes || request.has_order()) *settings.mutable_order() = order;
      return Send(request, settings, held, response);
    };
    absl::Status status;
    if (request.has_order() || !writes) {
      status = send(request.order());
    } else if (held.batch.tables().empty()) {
      v1::WriteOrder order;
      order.set_number(NextWriteNumber());
      status = send(order);
    } else {
      status = WriteInOrder(connection_, held.batch.pool(), budget_, send);
    }
    if (!status.ok()) return status;
    return response;
  }

  absl::Status Send(const v1::StepRequest& request, v1::StepRequest& settings, HeldBatch& held,
                    v1::StepResponse& response) {
    const auto encode = [&](RegionGuard& guard, Encoder& encoder) {
      if (stream_ == nullptr || !stream_->open()) held.sent = false;
      ForSlices(held.batch, [&](v1::Tensor& tensor) { held.sent &= !guard.Stamp(tensor); });
      if (!held.sent) encoder.AddField(v1::StepRequest::kBatchFieldNumber, held.batch);
      if (settings.has_regions()) guard.Stamp(*settings.mutable_regions());
      encoder.AddFields(settings);
      if (request.has_q()) guard.Encode(v1::StepRequest::kQFieldNumber, request.q(), encoder);
      if (request.has_k()) guard.Encode(v1::StepRequest::kKFieldNumber, request.k(), encoder);
      if (request.has_v()) guard.Encode(v1::StepRequest::kVFieldNumber, request.v(), encoder);
      if (!request.has_fused()) return;
      encoder.AddNested(v1::StepRequest::kFusedFieldNumber, [&] {
        encoder.AddFields(SettingsOf(request.fused()));
        if (!request.fused().has_hidden()) return;
        guard.Encode(v1::FusedStep::kHiddenFieldNumber, request.fused().hidden(), encoder);
      });
    };
    return RegionGuard::Run(connection_, budget_, encode, [&](const Encoder& encoder) {
      if (stream_ == nullptr) return connection_.Send("Step", encoder, response, budget_);
      const bool reused = stream_->open();
      const auto answer = stream_->Exchange(encoder.pieces(), budget_.deadline, budget_.stop);
      held.sent = answer.ok();
      if (answer.ok()) return Decode(*answer, response);
      connection_.ForgetLimits();
      // A new stream may have a newer token.
      const bool stale = reused && absl::IsUnauthenticated(answer.status());
      return stale ? absl::UnavailableError(answer.status().message()) : answer.status();
    });
  }

  Connection& connection_;
  RawStepStream* const stream_;
  const Budget budget_;
};

}  // namespace

bool Undo(Connection& connection, int64_t layer, const GrownSequences& grown) {
  const Budget budget({.timeout = absl::Seconds(5)});
  for (auto next = grown.begin(); next != grown.end();) {
    v1::TruncateSequencesRequest request;
    request.set_layer(layer);
    request.mutable_order()->set_number(NextWriteNumber());
    for (; next != grown.end() && request.sequences_size() < kAlwaysFits.sequences; ++next) {
      request.add_sequences(next->first);
      request.add_lengths(next->second);
    }
    v1::TruncateSequencesResponse response;
    if (!connection.Call("TruncateSequences", request, response, budget).ok()) return false;
  }
  return true;
}

absl::StatusOr<v1::StepResponse> Client::Step(const v1::StepRequest& request,
                                              const CallOptions& options) const {
  if (!request.has_batch()) return Refuse("batch is missing");
  HeldBatch held = {request.batch()};
  const Budget budget(options);
  return Route(*this, held.batch.pool(), budget, [&](const Client& server) {
    return Stepper(server, nullptr, budget).Run(request, held);
  });
}

struct StepStream::State {
  // The stream to `server`, which does not have the batch unless it also carried the last step.
  RawStepStream& StreamTo(const Client& server) {
    Connection* const wanted = server.connection().get();
    if (std::exchange(last, wanted) != wanted) {
      held.sent = false;
      std::erase_if(streams, [](const auto& entry) { return !entry.second.open(); });
    }
    return streams.try_emplace(wanted, server, options).first->second;
  }

  Client client;
  StreamOptions options;
  std::map<Connection*, RawStepStream> streams;
  Connection* last = nullptr;
  HeldBatch held;
  bool has_batch = false;
};

StepStream::StepStream(const Client& client, StreamOptions options)
    : state_(std::make_unique<State>(State{client, std::move(options)})) {}
StepStream::StepStream(StepStream&&) noexcept = default;
StepStream& StepStream::operator=(StepStream&&) noexcept = default;
StepStream::~StepStream() = default;

absl::StatusOr<v1::StepResponse> StepStream::Step(const v1::StepRequest& request,
                                                  const CallOptions& options) {
  if (request.has_batch()) {
    state_->held = {request.batch()};
    state_->has_batch = true;
  }
  if (!state_->has_batch) return Refuse("batch is missing, and the stream has had none yet");
  const Budget budget(options);
  return Route(state_->client, state_->held.batch.pool(), budget, [&](const Client& server) {
    return Stepper(server, &state_->StreamTo(server), budget).Run(request, state_->held);
  });
}

}  // namespace attnd::client
