#include "client/cpp/parts.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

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

absl::Status CheckPerHead(const v1::AttentionOptions& options, int64_t heads) {
  for (const auto& [name, size] :
       {std::pair{"sinks", options.sinks_size()}, {"alibi_slopes", options.alibi_slopes_size()}}) {
    if (size != 0 && size != heads) {
      return Refuse("options.", name, " has ", size, " entries, but q has ", heads, " heads");
    }
  }
  return absl::OkStatus();
}

void KeepHeads(Range heads, v1::AttentionOptions& options) {
  for (auto* values : {options.mutable_sinks(), options.mutable_alibi_slopes()}) {
    if (values->empty()) continue;
    values->Truncate(static_cast<int>(heads.end));
    values->erase(values->begin(), values->begin() + heads.begin);
  }
}

const v1::LayerGroup& GroupOf(const v1::PoolSpec& spec, int64_t layer) {
  for (const v1::LayerGroup& group : spec.groups()) {
    if (std::ranges::count(group.layers(), layer) > 0) return group;
  }
  return v1::LayerGroup::default_instance();
}

absl::Status CheckWeight(const char* name, const v1::Tensor& weight, const v1::Tensor* bias) {
  if (!IsWellFormed(weight, 2) || weight.data().empty()) {
    return Refuse(name, " must be [outputs, inputs], both from 1 up, with data of that size");
  }
  if (bias == nullptr || (IsWellFormed(*bias, 1) && bias->shape(0) == weight.shape(0) &&
                          bias->dtype() == weight.dtype())) {
    return absl::OkStatus();
  }
  return Refuse("bias must be [", weight.shape(0), "] in the type of ", name,
                ", with data of that size");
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

int64_t CellBytes(const v1::Tensor& tensor) {
  return ElementSize(tensor.dtype()) * (tensor.shape_size() == 3 ? tensor.shape(2) : 1);
}

v1::Tensor Gather(const v1::Tensor& whole, Range rows, Range columns) {
  const int64_t cell = CellBytes(whole);
  std::string data;
  data.reserve(rows.size() * columns.size() * cell);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    data.append(whole.data(), (row * whole.shape(1) + columns.begin) * cell, columns.size() * cell);
  }
  std::vector<int64_t> shape = {rows.size(), columns.size()};
  if (whole.shape_size() == 3) shape.push_back(whole.shape(2));
  return MakeTensor(whole.dtype(), shape, std::move(data));
}

absl::Status Scatter(const v1::Tensor& piece, Range rows, Range columns, v1::Tensor& whole) {
  const int64_t cell = CellBytes(whole);
  const int64_t line = columns.size() * cell;
  if (std::ssize(piece.data()) != rows.size() * line) return WrongSize();
  for (int64_t i = 0; i < rows.size(); ++i) {
    std::memcpy(
        whole.mutable_data()->data() + ((rows.begin + i) * whole.shape(1) + columns.begin) * cell,
        piece.data().data() + i * line, line);
  }
  return absl::OkStatus();
}

std::vector<int64_t> SortedIndices(const v1::Tensor& tensor) {
  std::vector<int64_t> values;
  const auto read = [&]<typename T>(T value) {
    for (size_t at = 0; at + sizeof(T) <= tensor.data().size(); at += sizeof(T)) {
      std::memcpy(&value, &tensor.data()[at], sizeof(T));
      values.push_back(value);
    }
  };
  if (tensor.dtype() == v1::DATA_TYPE_I32) read(int32_t{});
  if (tensor.dtype() == v1::DATA_TYPE_I64) read(int64_t{});
  std::ranges::sort(values);
  return values;
}

void AddTimes(const v1::Execution& part, v1::Execution& total) {
  // A small last part may have run exactly, but the whole is as coarse as its coarsest part.
  const bool finer =
      part.precision() == v1::PRECISION_EXACT && total.precision() != v1::PRECISION_EXACT;
  v1::Execution sum = finer ? total : part;
  sum.set_queue_us(part.queue_us() + total.queue_us());
  sum.set_plan_us(part.plan_us() + total.plan_us());
  sum.set_copy_us(part.copy_us() + total.copy_us());
  sum.set_kernel_us(part.kernel_us() + total.kernel_us());
  total = std::move(sum);
}

}  // namespace attnd::client
