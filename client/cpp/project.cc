// Client::Project, which cuts y into blocks when a call is too large for one message. Within this
// file, x, the weight, the bias and y stand in Tensors as q, k, v and out.
#include <algorithm>
#include <tuple>

#include "attnd/tensor.h"
#include "client/cpp/base/workers.h"
#include "client/cpp/channel/in_stream.h"

namespace attnd::client {
namespace {

// Checks the fields that splitting relies on. The server checks the others in each part.
absl::Status CheckCuttable(const v1::ProjectRequest& settings, const Tensors& tensors) {
  const auto [x, weight, bias] = std::tie(tensors.q, tensors.k, tensors.v);
  if (x.shape.size() != 2 || x.shape[1] == 0) return Refuse("x must be [tokens, inputs]");
  if (!settings.has_weight()) return CheckWeight("inline_weight", weight, bias);
  return weight || bias ? Refuse("a resident weight takes no other weight or bias")
                        : absl::OkStatus();
}

struct BlockSize {
  int64_t tokens;
  int64_t outputs;
};

// The largest blocks whose request and response both fit. An inline weight that leaves no room for
// all of x gets half of a message. A row that does not fit is left to the server to refuse.
BlockSize LargestBlock(const Tensors& tensors, int64_t outputs, PartLimits limits) {
  const auto [x, weight, bias] = std::tie(tensors.q, tensors.k, tensors.v);
  const int64_t room = limits.bytes - kMessageBytes;
  const int64_t size = ElementSize(x.dtype);
  int64_t left = room;
  if (weight) {
    const int64_t row = RowBytes(weight) + RowBytes(bias);
    outputs = std::clamp<int64_t>(std::max(room / 2, room - x.bytes()) / row, 1, outputs);
    left -= outputs * row;
  }
  // A CPU also charges the queue for x in f32 and for two pointers a token. That scratch may take
  // as many bytes as a message.
  const int64_t tokens = std::min({left / size / x.shape[1], room / size / outputs,
                                   room / 4 / (std::min(x.shape[1], room) + 4)});
  return {std::max<int64_t>(1, tokens), outputs};
}

// One call of Project.
class Projector {
 public:
  // With no `staging`, tensors go inline.
  Projector(Connection& connection, const v1::ProjectRequest& settings, Staging* staging,
            const Budget& budget)
      : connection_(connection), settings_(settings), staging_(staging), budget_(budget) {}

  absl::StatusOr<v1::ProjectResponse> Send(Operands& operands) {
    const auto encode = [&](RegionGuard& guard, Encoder& encoder) {
      encoder.AddFields(settings_);
      operands.Encode(
          {settings_.kXFieldNumber, settings_.kInlineWeightFieldNumber, settings_.kBiasFieldNumber},
          settings_.kRegionsFieldNumber, guard, encoder);
    };
    v1::ProjectResponse response;
    ATTND_TRY(RegionGuard::Run(connection_, budget_, encode, [&](const Encoder& bytes) {
      return connection_.Send("Project", bytes, {response, operands.out}, budget_);
    }));
    return response;
  }

  // Without a view of y, the response has it.
  absl::StatusOr<v1::ProjectResponse> Run(Tensors tensors) {
    const int64_t tokens = tensors.q.rows();
    ATTND_ASSIGN(const int64_t outputs, FindOutputs(tensors));
    if (tensors.out) ATTND_TRY(CheckShape("y", tensors.out, tensors.q.dtype, {tokens, outputs}));
    const auto fits = [&](PartLimits limits) {
      const BlockSize most = LargestBlock(tensors, outputs, limits);
      return tokens <= most.tokens && outputs == most.outputs;
    };
    ATTND_ASSIGN(PartLimits limits, connection_.LimitsFor(fits, budget_));
    if (staging_ != nullptr && !tensors.k) limits = staging_->Narrow(limits, tensors);
    if (staging_ != nullptr && !fits(limits)) {
      ATTND_ASSIGN(limits, staging_->Widen(limits, tensors, device_, 0, budget_));
    }
    if (fits(limits)) return Send(tensors, tensors);

    v1::ProjectResponse whole;
    const auto [x, weight, bias, y] = std::tie(tensors.q, tensors.k, tensors.v, tensors.out);
    if (!y) tensors.out = Allocate(x.dtype, {tokens, outputs}, *whole.mutable_y());
    const BlockSize most = LargestBlock(tensors, outputs, limits);
    Range rows;
    do {
      rows = {rows.end, std::min(tokens, rows.end + most.tokens)};
      for (Range columns; columns.end < outputs;) {
        columns = {columns.end, std::min(outputs, columns.end + most.outputs)};
        ATTND_ASSIGN(const auto part,
                     Send({RowsOf(x, rows), RowsOf(weight, columns), RowsOf(bias, columns),
                           ColumnsOf(RowsOf(y, rows), columns)},
                          tensors));
        AddTimes(part.execution(), *whole.mutable_execution());
      }
    } while (rows.end < tokens);
    return whole;
  }

 private:
  // It also finds the device. Those of another client's weight come from a call with no tokens.
  absl::StatusOr<int64_t> FindOutputs(const Tensors& tensors) {
    if (tensors.k) return tensors.k.rows();
    std::optional<WeightFacts> facts = connection_.FactsOf(settings_.weight());
    if (!facts) {
      Operands nothing = Operands::Inline({RowsOf(tensors.q, {})});
      ATTND_ASSIGN(const auto empty, Send(nothing));
      if (empty.y().shape_size() != 2 || empty.y().shape(1) < 1) return WrongSize();
      facts = {empty.y().shape(1), empty.execution().device()};
      connection_.NoteFacts(settings_.weight(), *facts);
    }
    device_ = facts->device;
    return facts->outputs;
  }

  absl::StatusOr<v1::ProjectResponse> Send(const Tensors& part, const Tensors& whole) {
    return Carry(staging_, part, BytesOf(whole), device_, budget_,
                 [&](Operands& operands) { return Send(operands); });
  }

  Connection& connection_;
  const v1::ProjectRequest& settings_;
  Staging* const staging_;
  const Budget& budget_;
  Staging::Device device_;  // An inline weight cannot be in a GPU's region.
};

absl::StatusOr<Tensors> CuttableViews(const v1::ProjectRequest& request) {
  Tensors views;
  ATTND_ASSIGN(views.q, ViewOf("x", request.x(), 2));
  ATTND_ASSIGN(views.k, request.has_weight() ? TensorView()
                                             : ViewOf("inline_weight", request.inline_weight(), 2));
  ATTND_ASSIGN(views.v, request.has_bias() ? ViewOf("bias", request.bias(), 1) : TensorView());
  ATTND_TRY(CheckCuttable(request, views));
  return views;
}

}  // namespace

absl::StatusOr<v1::ProjectResponse> Client::Project(const v1::ProjectRequest& request,
                                                    const CallOptions& options) const {
  const uint64_t region =
      std::max({request.x().slice().region(), request.inline_weight().slice().region(),
                request.bias().slice().region(), AnyRegionOf(request.regions())});
  const absl::StatusOr<Tensors> views = CuttableViews(request);
  // A malformed request is sent whole, since the server gives the best error for it.
  if (region == 0 && !views.ok() && request.ByteSizeLong() > kAlwaysFits.bytes)
    return views.status();
  v1::ProjectRequest settings;
  if (request.has_weight()) settings.set_weight(request.weight());
  if (request.has_options()) *settings.mutable_options() = request.options();
  const uint64_t handle = request.weight() != 0 ? request.weight() : region;
  return Route(
      *this, handle, Budget(options, handle != 0), [&](const Server& server, const Budget& budget) {
        Projector projector(*server, settings, nullptr, budget);
        if (region == 0 && views.ok()) return projector.Run(*views);
        Operands operands = {{Operand::Of(request.x(), request.has_x()),
                              Operand::Of(request.inline_weight(), request.has_inline_weight()),
                              Operand::Of(request.bias(), request.has_bias())},
                             request.regions()};
        return projector.Send(operands);
      });
}

absl::StatusOr<v1::Execution> Client::ProjectViews(const v1::ProjectRequest& settings,
                                                   const ProjectionTensors& tensors,
                                                   const CallOptions& options) const {
  if (!tensors.y) return Refuse("y is missing");
  const Budget whole = BudgetFor(*SettingsOf(*this), tensors.x, options, settings.has_weight());
  const Tensors given = {tensors.x, tensors.weight, tensors.bias, tensors.y};
  return WithSafeOutputs(given, [&](const Tensors& safe) -> absl::StatusOr<v1::Execution> {
    ATTND_TRY(CheckCuttable(settings, safe));
    return Route(*this, settings.weight(), whole, [&](const Server& server, const Budget& budget) {
      return sessions_->With(server, budget, [&](Sessions& own) -> absl::StatusOr<v1::Execution> {
        const auto blocking = [&]() -> absl::StatusOr<v1::Execution> {
          ATTND_ASSIGN(const auto response,
                       Projector(*server, settings, &own.Take()->staging, budget).Run(safe));
          return response.execution();
        };
        if (!settings.has_weight() || !GoesInStream(options, safe)) return blocking();
        v1::ChannelRequest call;
        *call.mutable_project() = settings;
        return RunInStream(own, std::move(call), safe, budget, blocking);
      });
    });
  });
}

void Client::ProjectAsync(v1::ProjectRequest settings, ProjectionTensors tensors,
                          const CallOptions& options, Completion done) const {
  StartCall(
      sessions_.get(), options,
      [*this, settings = std::move(settings), tensors = std::move(tensors), done = std::move(done)](
          const CallOptions& left) { done(ProjectViews(settings, tensors, left)); });
}

}  // namespace attnd::client
