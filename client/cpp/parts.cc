#include "client/cpp/parts.h"

#include <algorithm>

#include "attnd/tensor.h"

namespace attnd::client {

int64_t RoomIn(PartLimits limits, const v1::AttentionOptions& options) {
  return limits.bytes - kMessageBytes - static_cast<int64_t>(options.ByteSizeLong());
}

absl::Status CheckTokens(const char* name, const v1::Tensor& tensor) {
  const auto sane = [&](int axis) {
    return tensor.shape(axis) > 0 && tensor.shape(axis) < 1 << 20;
  };
  if (IsWellFormed(tensor, 3) && sane(1) && sane(2)) return absl::OkStatus();
  return Refuse(name, " must be [tokens, heads, head size], with data of that size");
}

int64_t QueryHeadBytes(const v1::Tensor& q, int64_t value_dim) {
  const int64_t size = ElementSize(q.dtype());
  return std::max(q.shape(2) * size, value_dim * size + ElementSize(v1::DATA_TYPE_F32));
}

int64_t RowBytes(const v1::Tensor& tensor) {
  if (tensor.shape().empty() || tensor.shape(0) <= 0) return 0;
  return std::ssize(tensor.data()) / tensor.shape(0);
}

v1::Tensor RowsOf(const v1::Tensor& tensor, Range rows) {
  const Range bytes = rows.Times(RowBytes(tensor));
  v1::Tensor part = MakeTensor(tensor.dtype(), {tensor.shape().begin(), tensor.shape().end()},
                               tensor.data().substr(bytes.begin, bytes.size()));
  part.set_shape(0, rows.size());
  return part;
}

void AppendRows(const v1::Tensor& rows, v1::Tensor& whole) {
  if (whole.shape().empty()) {
    whole = rows;
  } else if (!rows.shape().empty()) {
    whole.set_shape(0, whole.shape(0) + rows.shape(0));
    whole.mutable_data()->append(rows.data());
  }
}

void AddTimes(const v1::Execution& part, v1::Execution& total) {
  v1::Execution sum = part;
  sum.set_queue_us(part.queue_us() + total.queue_us());
  sum.set_plan_us(part.plan_us() + total.plan_us());
  sum.set_copy_us(part.copy_us() + total.copy_us());
  sum.set_kernel_us(part.kernel_us() + total.kernel_us());
  total = std::move(sum);
}

}  // namespace attnd::client
