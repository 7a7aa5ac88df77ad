#include "client/cpp/state/stepper.h"

#include <algorithm>

namespace attnd::client {
namespace {

using Request = v1::StepRequest;

bool HasSlices(const v1::StepBatch& batch) {
  const auto of_sequence = [](const v1::StepSequence& each) { return each.mask().has_slice(); };
  const auto of_tables = [](const v1::GroupTables& each) {
    return each.block_table().has_slice() || each.slots().has_slice();
  };
  return batch.positions().has_slice() || std::ranges::any_of(batch.sequences(), of_sequence) ||
         std::ranges::any_of(batch.tables(), of_tables);
}

// Returns whether that changed anything.
bool StampSlices(v1::StepBatch& batch, RegionGuard& guard) {
  bool changed = batch.has_positions() && guard.Stamp(*batch.mutable_positions());
  for (v1::StepSequence& sequence : *batch.mutable_sequences()) {
    if (sequence.has_mask()) changed |= guard.Stamp(*sequence.mutable_mask());
  }
  for (v1::GroupTables& tables : *batch.mutable_tables()) {
    if (tables.has_block_table()) changed |= guard.Stamp(*tables.mutable_block_table());
    if (tables.has_slots()) changed |= guard.Stamp(*tables.mutable_slots());
  }
  return changed;
}

}  // namespace

Stepper::Stepper(const Server& server, bool streams) : server_(server) {
  if (streams) stream_.emplace(server);
}

absl::StatusOr<v1::StepResponse> Stepper::Run(const Batch& batch, const Request& request,
                                              const Budget& budget) {
  const Request settings = SettingsOf(request);
  if (request.has_fused() && request.has_q()) return ViewsOf(request).status();
  if (!UsesRegions(request)) {
    const absl::StatusOr<Tensors> views = ViewsOf(request);
    if (views.ok()) {
      const auto facts =
          request.has_fused() ? server_->FactsOf(request.fused().out_weight()) : std::nullopt;
      const auto outputs = facts ? std::optional(facts->outputs) : std::nullopt;
      return Run(batch, {settings, *batch, *views, outputs}, nullptr, budget);
    }
    // A malformed request is sent whole, since the server gives the best error for it.
    if (request.ByteSizeLong() > kAlwaysFits.bytes) return views.status();
  }
  Operands operands = {.regions = request.regions()};
  for (size_t member = 0; member < kInputs; ++member) {
    const v1::Tensor* const input = InputOf(request, member);
    if (input != nullptr) operands.inputs[member] = Operand::Of(*input, true);
  }
  return Number(batch, settings, operands, WriteNumbers::OfProcess(), budget);
}

absl::StatusOr<v1::StepResponse> Stepper::Run(const Batch& batch, const WholeStep& step,
                                              const Route* route, const Budget& budget) {
  WriteNumbers& numbers = route == nullptr ? WriteNumbers::OfProcess() : route->numbers;
  bool changed = false;
  const auto send = [&](const Batch& own, const Request& settings,
                        const Tensors& tensors) -> absl::StatusOr<v1::StepResponse> {
    const auto number = [&](Operands& operands) {
      return Number(own, settings, operands, numbers, budget);
    };
    ATTND_ASSIGN(auto response,
                 Carry(route == nullptr ? nullptr : &route->staging, tensors, BytesOf(step.tensors),
                       route == nullptr ? std::nullopt : route->device, budget, number));
    changed |= (tensors.k || settings.has_fused()) && own->phase() != v1::STEP_PHASE_CHECK;
    return response;
  };
  const Request& settings = step.request;
  if (settings.has_order() || batch->phase() != v1::STEP_PHASE_WHOLE || HasSlices(*batch)) {
    return send(batch, settings, step.tensors);
  }
  const auto fits = [&](PartLimits limits) { return Fits(step, limits); };
  ATTND_ASSIGN(PartLimits limits, server_->LimitsFor(fits, budget));
  if (route != nullptr && !settings.has_fused() && !settings.options().batch_invariant()) {
    limits = route->staging.Narrow(limits, step.tensors);
  }
  bool whole = fits(limits);
  if (!whole && route != nullptr) {
    ATTND_ASSIGN(limits, route->staging.Widen(limits, step.tensors, route->device,
                                              batch->ByteSizeLong(), budget));
    whole = fits(limits);
  }
  if (whole) return send(batch, settings, step.tensors);

  GrownSequences grown;
  absl::StatusOr<v1::StepResponse> result = StepInParts(step, limits, send, grown);
  if (result.ok() || !changed) return result;
  if (!batch->tables().empty()) {
    return WithNote(result.status(), "the step was split, and some of its slots are written");
  }
  const bool known = !IsInDoubt(result.status());
  if (known && Undo(*server_, numbers, settings.layer(), grown)) return result;
  return WithNote(
      result.status(),
      "the step was split, and parts of it may stand: truncate its sequences to their positions");
}

void Stepper::Encode(const Request& settings, Operands& operands, RegionGuard& guard,
                     Encoder& encoder) {
  sent_ &= streaming();
  if (stamped_ && StampSlices(*stamped_, guard)) sent_ = false;
  if (!sent_) encoder.AddField(Request::kBatchFieldNumber, stamped_ ? *stamped_ : *batch_);
  encoder.AddFields(settings);
  operands.Encode({settings.has_fused() ? 0 : Request::kQFieldNumber, Request::kKFieldNumber,
                   Request::kVFieldNumber, Request::kIndicesFieldNumber, Request::kBiasFieldNumber},
                  Request::kRegionsFieldNumber, guard, encoder);
  // protobuf joins a second `fused` or `select` to the first.
  const auto nest = [&](int outer, int inner, Member member) {
    encoder.AddNested(outer, [&] { guard.Encode(inner, operands.inputs[member], encoder); });
  };
  if (settings.has_fused()) nest(Request::kFusedFieldNumber, v1::FusedStep::kHiddenFieldNumber, kQ);
  if (settings.has_select())
    nest(Request::kSelectFieldNumber, v1::Select::kWeightsFieldNumber, kWeights);
}

absl::StatusOr<v1::StepResponse> Stepper::Number(const Batch& batch, const Request& settings,
                                                 Operands& operands, WriteNumbers& numbers,
                                                 const Budget& budget) {
  if (batch != batch_) {
    batch_ = batch;
    stamped_ = HasSlices(*batch) ? std::optional(*batch) : std::nullopt;
    sent_ = false;
  }
  Request more;
  more.set_want_lse(static_cast<bool>(operands.lse));
  v1::StepResponse response;
  const Reply reply = {response, operands.out, operands.lse};
  const auto encode = [&](RegionGuard& guard, Encoder& encoder) {
    Encode(settings, operands, guard, encoder);
    encoder.AddFields(more);
  };
  const auto send = [&] {
    return RegionGuard::Run(*server_, budget, encode, [&](const Encoder& encoder) {
      if (!stream_) return server_->Send("Step", encoder, reply, budget);
      absl::Status status = stream_->Exchange(encoder.pieces(), reply, budget);
      sent_ = status.ok();
      return status;
    });
  };
  if (settings.has_order() || !(operands.inputs[kK] || settings.has_fused())) {
    ATTND_TRY(send());
  } else if (batch->tables().empty()) {
    more.mutable_order()->set_number(numbers.Next());
    ATTND_TRY(send());
  } else {
    ATTND_TRY(WriteInOrder(*server_, batch->pool(), budget, [&](const v1::WriteOrder& order) {
      *more.mutable_order() = order;
      return send();
    }));
  }
  return response;
}

}  // namespace attnd::client
