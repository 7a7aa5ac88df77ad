// Client::Project, which cuts y into blocks when a call is too large for one message.
#include <algorithm>

#include "attnd/tensor.h"
#include "client/cpp/split/parts.h"
#include "client/cpp/transport/servers.h"

namespace attnd::client {
namespace {

using Request = v1::ProjectRequest;

// Some tokens of x against some rows of an inline weight, or against all of a resident one.
struct Block {
  Range tokens;
  Range outputs;
};

bool UsesRegions(const Request& request) {
  return request.x().has_slice() || request.inline_weight().has_slice() ||
         request.bias().has_slice() || request.regions().ByteSizeLong() > 0;
}

// Checks the fields that splitting relies on. The server checks the others in each part.
absl::Status CheckCuttable(const Request& request) {
  if (!IsWellFormed(request.x(), 2) || request.x().shape(1) == 0) {
    return Refuse("x must be [tokens, inputs], with data of that size");
  }
  if (request.has_weight() && !request.has_bias()) return absl::OkStatus();
  return CheckWeight("inline_weight", request.inline_weight(),
                     request.has_bias() ? &request.bias() : nullptr);
}

// The largest blocks whose request and response both fit. An inline weight that leaves no room for
// all of x gets half of a message. A row that does not fit is left to the server to refuse.
Block LargestBlock(const Request& request, int64_t outputs, PartLimits limits) {
  const int64_t room = limits.bytes - kMessageBytes;
  const v1::Tensor& x = request.x();
  const int64_t size = ElementSize(x.dtype());
  int64_t left = room;
  if (request.has_inline_weight()) {
    const int64_t row = RowBytes(request.inline_weight()) + RowBytes(request.bias());
    const int64_t share = std::max(room / 2, room - std::ssize(x.data()));
    outputs = std::clamp<int64_t>(share / row, 1, outputs);
    left -= outputs * row;
  }
  // A CPU also charges the queue for x in f32 and for two pointers a token. That scratch may take
  // as many bytes as a message.
  const int64_t tokens = std::min({left / size / x.shape(1), room / size / outputs,
                                   room / 4 / (std::min(x.shape(1), room) + 4)});
  return {{0, std::max<int64_t>(1, tokens)}, {0, outputs}};
}

// One call of Project.
class Projector {
 public:
  Projector(Connection& connection, const Request& request, const Budget& budget)
      : connection_(connection), request_(request), budget_(budget) {}

  absl::StatusOr<v1::ProjectResponse> Run() {
    if (UsesRegions(request_)) return Send(nullptr);
    if (absl::Status status = CheckCuttable(request_); !status.ok()) {
      // A malformed request is sent whole, since the server gives the best error for it.
      if (request_.ByteSizeLong() <= kAlwaysFits.bytes) return Send(nullptr);
      return status;
    }
    const int64_t tokens = request_.x().shape(0);
    const absl::StatusOr<int64_t> outputs = Outputs();
    if (!outputs.ok()) return outputs.status();
    const auto fits = [&](PartLimits limits) {
      const Block most = LargestBlock(request_, *outputs, limits);
      return tokens <= most.tokens.size() && *outputs == most.outputs.size();
    };
    const absl::StatusOr<PartLimits> limits = connection_.LimitsFor(fits, budget_);
    if (!limits.ok()) return limits.status();
    if (fits(*limits)) return Send(nullptr);
    return InBlocks(tokens, *outputs, LargestBlock(request_, *outputs, *limits));
  }

 private:
  // Finds the size of another client's weight from the answer to a call with no tokens.
  absl::StatusOr<int64_t> Outputs() {
    if (request_.has_inline_weight()) return request_.inline_weight().shape(0);
    if (const auto known = connection_.OutputsOf(request_.weight())) return *known;
    const Block nothing;
    const absl::StatusOr<v1::ProjectResponse> empty = Send(&nothing);
    if (!empty.ok()) return empty.status();
    if (empty->y().shape_size() != 2 || empty->y().shape(1) < 1) return WrongSize();
    connection_.NoteOutputs(request_.weight(), empty->y().shape(1));
    return empty->y().shape(1);
  }

  absl::StatusOr<v1::ProjectResponse> InBlocks(int64_t tokens, int64_t outputs, Block most) {
    const v1::DataType dtype = request_.x().dtype();
    const int64_t size = ElementSize(dtype);
    v1::ProjectResponse whole;
    Block block;
    do {
      block.tokens = {block.tokens.end, std::min(tokens, block.tokens.end + most.tokens.size())};
      for (block.outputs = {}; block.outputs.end < outputs;) {
        const int64_t first = block.outputs.end;
        block.outputs = {first, std::min(outputs, first + most.outputs.size())};
        const absl::StatusOr<v1::ProjectResponse> part = Send(&block);
        if (!part.ok()) return part.status();
        if (!whole.has_y()) {  // Only now has the server accepted the sizes.
          *whole.mutable_y() =
              MakeTensor(dtype, {tokens, outputs}, std::string(tokens * outputs * size, 0));
        }
        absl::Status status = Scatter(part->y(), block.tokens, block.outputs, *whole.mutable_y());
        if (!status.ok()) return status;
        AddTimes(part->execution(), *whole.mutable_execution());
      }
    } while (block.tokens.end < tokens);
    return whole;
  }

  // With no `block`, it sends the request as it is.
  absl::StatusOr<v1::ProjectResponse> Send(const Block* block) {
    Request settings;
    if (request_.has_weight()) settings.set_weight(request_.weight());
    *settings.mutable_options() = request_.options();
    if (request_.has_regions()) *settings.mutable_regions() = request_.regions();
    const auto encode = [&](RegionGuard& guard, Encoder& encoder) {
      const auto add = [&](int number, const v1::Tensor& tensor, Range Block::* axis) {
        if (block == nullptr) return guard.Encode(number, tensor, encoder);
        v1::Tensor header = HeaderOf(tensor);
        header.set_shape(0, (block->*axis).size());
        const Range bytes = (block->*axis).Times(RowBytes(tensor));
        encoder.AddTensor(number, header,
                          std::string_view(tensor.data()).substr(bytes.begin, bytes.size()));
      };
      if (settings.has_regions()) guard.Stamp(*settings.mutable_regions());
      encoder.AddFields(settings);
      if (request_.has_x()) add(Request::kXFieldNumber, request_.x(), &Block::tokens);
      if (request_.has_inline_weight()) {
        add(Request::kInlineWeightFieldNumber, request_.inline_weight(), &Block::outputs);
      }
      if (request_.has_bias()) add(Request::kBiasFieldNumber, request_.bias(), &Block::outputs);
    };
    v1::ProjectResponse response;
    absl::Status status = RegionGuard::Run(connection_, budget_, encode, [&](const Encoder& bytes) {
      return connection_.Send("Project", bytes, response, budget_);
    });
    if (!status.ok()) return status;
    return response;
  }

  Connection& connection_;
  const Request& request_;
  const Budget budget_;
};

}  // namespace

absl::StatusOr<v1::ProjectResponse> Client::Project(const Request& request,
                                                    const CallOptions& options) const {
  const uint64_t region =
      std::max({request.x().slice().region(), request.inline_weight().slice().region(),
                request.bias().slice().region(), AnyRegionOf(request.regions())});
  const uint64_t handle = request.weight() != 0 ? request.weight() : region;
  const Budget budget(options, handle != 0);
  return Route(*this, handle, budget, [&](const Client& server) {
    return Projector(*server.connection(), request, budget).Run();
  });
}

}  // namespace attnd::client
