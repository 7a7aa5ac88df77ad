#include "attnd/weight.h"

#include <algorithm>
#include <array>

#include <zlib.h>

#include "attnd/tensor.h"
#include "client/cpp/state/sessions.h"

namespace attnd::client {
namespace {

// Larger chunks are no faster, and other calls on the connection wait behind each.
constexpr int64_t kChunkBytes = 4 << 20;

v1::WeightSpec SpecOf(const v1::Tensor& tensor, const std::string& device) {
  v1::WeightSpec spec;
  spec.set_dtype(tensor.dtype());
  *spec.mutable_shape() = tensor.shape();
  spec.set_device(device);
  return spec;
}

// Returns the checksum.
absl::StatusOr<uint32_t> SendChunks(Connection& connection, uint64_t handle,
                                    std::span<const TensorView> tensors, const Budget& budget) {
  int64_t longest = 0;
  for (const TensorView& tensor : tensors) longest = std::max(longest, tensor.bytes());
  const auto most = [](PartLimits limits) {
    return std::clamp<int64_t>(limits.bytes - kMessageBytes, 1, kChunkBytes);
  };
  ATTND_ASSIGN(
      const PartLimits limits,
      connection.LimitsFor([&](PartLimits tried) { return longest <= most(tried); }, budget));

  uLong checksum = 0;
  v1::UploadChunkRequest request;
  request.set_weight(handle);
  const auto send = [&](std::string_view left) -> absl::Status {
    while (!left.empty()) {
      const std::string_view chunk = left.substr(0, most(limits));
      Encoder encoder;
      encoder.AddFields(request);
      encoder.AddBytes(v1::UploadChunkRequest::kDataFieldNumber, chunk);
      v1::UploadChunkResponse response;
      ATTND_TRY(Retry(budget,
                      [&] { return connection.Send("UploadChunk", encoder, {response}, budget); }));
      checksum = crc32_z(checksum, reinterpret_cast<const Bytef*>(chunk.data()), chunk.size());
      request.set_offset(request.offset() + std::ssize(chunk));
      left.remove_prefix(chunk.size());
    }
    return absl::OkStatus();
  };
  for (const TensorView& tensor : tensors) {
    const int64_t step =
        std::max<int64_t>(1, most(limits) / std::max<int64_t>(1, RowBytes(tensor)));
    for (int64_t row = 0; row < tensor.rows(); row += step) {
      TensorView rows = RowsOf(tensor, {row, std::min(tensor.rows(), row + step)});
      v1::Tensor gathered;
      if (rows.gpu != TensorView::kHost || !IsDense(rows)) {
        ATTND_ASSIGN(rows, CopyInto(rows, gathered));
      }
      ATTND_TRY(send({rows.data, static_cast<size_t>(rows.bytes())}));
    }
  }
  return static_cast<uint32_t>(checksum);
}

}  // namespace

Weight::Weight(const Lease& lease, const v1::Weight& begun)
    : Leased(lease.state(), Kind::kWeight, begun.weight()) {}

absl::StatusOr<Weight> Weight::Upload(const Lease& lease, const v1::Tensor& weight,
                                      const v1::Tensor& bias, const std::string& device,
                                      const CallOptions& options) {
  const bool has_bias = bias.ByteSizeLong() > 0;
  ATTND_ASSIGN(const TensorView matrix, ViewOf("weight", weight, 2));
  ATTND_ASSIGN(const TensorView biases, has_bias ? ViewOf("bias", bias, 1) : TensorView());
  ATTND_TRY(CheckWeight("weight", matrix, biases));
  v1::WeightSpec spec = SpecOf(weight, device);
  spec.set_bias(has_bias);
  return UploadViews(lease, spec, std::array{matrix, biases}, options);
}

absl::StatusOr<Weight> Weight::UploadTable(const Lease& lease, const v1::Tensor& table,
                                           const std::string& device, const CallOptions& options) {
  if (!IsWellFormed(table, std::clamp(table.shape_size(), 1, 3))) {
    return Refuse("table must have one to three dimensions, with data of that size");
  }
  v1::WeightSpec spec = SpecOf(table, device);
  spec.set_table(true);
  return UploadViews(lease, spec, std::array{TensorView::Of(table)}, options);
}

absl::StatusOr<Weight> Weight::UploadBytes(const Lease& lease, const v1::WeightSpec& spec,
                                           Pieces bytes, const CallOptions& options) {
  std::vector<TensorView> views;
  std::ranges::transform(bytes, std::back_inserter(views), BytesView);
  return UploadViews(lease, spec, views, options);
}

absl::StatusOr<Weight> Weight::UploadViews(const Lease& lease, const v1::WeightSpec& spec,
                                           std::span<const TensorView> tensors,
                                           const CallOptions& options) {
  const Budget budget(options);
  Connection& connection = lease.state()->connection();
  v1::BeginUploadRequest begin;
  begin.set_lease(lease.handle());
  *begin.mutable_spec() = spec;
  begin.set_request_id(RandomId());
  v1::Weight begun;
  ATTND_TRY(CallForState(connection, "BeginUpload", begin, begun, budget));

  Weight weight(lease, begun);  // From here on, a failure releases it.
  ATTND_ASSIGN(const uint32_t checksum, SendChunks(connection, weight.handle(), tensors, budget));
  v1::FinishUploadRequest finish;
  finish.set_weight(weight.handle());
  finish.set_crc32(checksum);
  ATTND_TRY(connection.Call("FinishUpload", finish, {weight.described_}, budget));
  if (!spec.table() && !spec.shape().empty()) {
    connection.NoteFacts(weight.handle(), {spec.shape(0), weight.spec().device()});
  }
  return weight;
}

}  // namespace attnd::client
