#include "client/cli/io/attend_file.h"

#include <cstring>
#include <utility>

#include "attnd/tensor.h"
#include "client/cli/base/failure.h"

namespace attnd::cli {
namespace {

// An empty tensor's other sizes can be anything.
constexpr int64_t kMaxSize = 1 << 26;

template <typename Stored, typename Wanted>
std::vector<Wanted> Elements(const StoredTensor& tensor) {
  std::vector<Stored> values(tensor.data.size() / sizeof(Stored));
  if (!values.empty()) std::memcpy(values.data(), tensor.data.data(), tensor.data.size());
  return {values.begin(), values.end()};
}

// As ToMessage, but f64 is rounded to f32.
v1::Tensor ToFloatMessage(const std::string& name, StoredTensor tensor) {
  if (tensor.dtype != "F64") return ToMessage(name, std::move(tensor));
  return client::FromFloats(v1::DATA_TYPE_F32, tensor.shape, Elements<double, float>(tensor));
}

// PyTorch's tensors often have leading dimensions of 1.
void DropLeadingOnes(StoredTensor& tensor, size_t rank) {
  std::vector<int64_t>& shape = tensor.shape;
  while (shape.size() > rank && shape[0] == 1) shape.erase(shape.begin());
}

// [a, b, c, ...] becomes [a, c, b, ...].
void SwapAxes(StoredTensor& tensor) {
  const size_t rows = tensor.shape[1];
  const size_t columns = tensor.shape[2];
  std::swap(tensor.shape[1], tensor.shape[2]);
  if (tensor.data.empty()) return;
  const size_t cell = tensor.data.size() / tensor.shape[0] / rows / columns;
  std::string swapped;
  swapped.reserve(tensor.data.size());
  for (size_t start = 0; start < tensor.data.size(); start += rows * columns * cell) {
    for (size_t column = 0; column < columns; ++column) {
      for (size_t row = 0; row < rows; ++row) {
        swapped.append(tensor.data, start + (row * columns + column) * cell, cell);
      }
    }
  }
  tensor.data = std::move(swapped);
}

// Takes cumulative lengths that must end at `tokens`.
std::vector<int64_t> ReadBounds(SafetensorsReader& file, const std::string& name, int64_t tokens) {
  const StoredTensor tensor = file.Take(name);
  if ((tensor.dtype != "I32" && tensor.dtype != "I64") || tensor.shape.size() != 1 ||
      tensor.shape[0] == 0) {
    throw Failure(name, " is ", Describe(tensor), ", but must be I32 or I64 [sequences + 1]");
  }
  std::vector<int64_t> bounds = tensor.dtype == "I32" ? Elements<int32_t, int64_t>(tensor)
                                                      : Elements<int64_t, int64_t>(tensor);
  if (bounds.front() != 0) throw Failure(name, " starts at ", bounds.front(), ", but must at 0");
  for (size_t i = 1; i < bounds.size(); ++i) {
    if (bounds[i] >= bounds[i - 1]) continue;
    throw Failure(name, " falls from ", bounds[i - 1], " to ", bounds[i], " at entry ", i,
                  ", which gives a negative length");
  }
  if (bounds.back() != tokens) {
    throw Failure(name, " ends at ", bounds.back(), ", but there are ", tokens, " tokens");
  }
  return bounds;
}

void AddRaggedSequences(SafetensorsReader& file, v1::AttendRequest& request) {
  std::vector<int64_t> queries = {0, request.q().shape(0)};
  std::vector<int64_t> keys = {0, request.k().shape(0)};
  if (file.Has("cu_seqlens_q") || file.Has("cu_seqlens_k")) {
    queries = ReadBounds(file, "cu_seqlens_q", queries.back());
    keys = ReadBounds(file, "cu_seqlens_k", keys.back());
  }
  if (queries.size() != keys.size()) {
    throw Failure("cu_seqlens_q has ", queries.size(), " entries, but cu_seqlens_k has ",
                  keys.size());
  }
  for (size_t i = 1; i < queries.size(); ++i) {
    v1::Sequence& sequence = *request.add_sequences();
    sequence.set_queries(queries[i] - queries[i - 1]);
    sequence.set_keys(keys[i] - keys[i - 1]);
  }
}

void ReadPerHead(SafetensorsReader& file, const std::string& name,
                 google::protobuf::RepeatedField<float>& field) {
  if (!file.Has(name)) return;
  StoredTensor tensor = file.Take(name);
  if (tensor.shape.size() != 1 || tensor.shape[0] == 0) {
    throw Failure(name, " is ", Describe(tensor), ", but must be [heads]");
  }
  const std::vector<float> values = client::ToFloats(ToFloatMessage(name, std::move(tensor)));
  field.Assign(values.begin(), values.end());
}

void ReadMask(SafetensorsReader& file, v1::AttendRequest& request) {
  if (!file.Has("mask")) return;
  StoredTensor mask = file.Take("mask");
  DropLeadingOnes(mask, 2);
  if (mask.dtype != "BOOL" || mask.shape.size() != 2) {
    throw Failure("mask is ", Describe(mask), ", but must be BOOL [queries, keys]");
  }
  if (request.sequences_size() != 1) {
    throw Failure("mask is for one sequence, but the file has ", request.sequences_size());
  }
  *request.mutable_sequences(0)->mutable_mask() =
      client::MakeTensor(v1::DATA_TYPE_BOOL, mask.shape, std::move(mask.data));
}

void ReadIndices(SafetensorsReader& file, const std::optional<DenseBatch>& dense,
                 v1::AttendRequest& request) {
  if (!file.Has("indices")) return;
  StoredTensor indices = file.Take("indices");
  if ((indices.dtype != "I32" && indices.dtype != "I64") || indices.shape.size() < 2) {
    throw Failure("indices is ", Describe(indices), ", but must be I32 or I64 [tokens, n]");
  }
  if (dense) {
    dense->ListsToRagged(indices);
  } else if (request.q().shape(0) != 1) {
    DropLeadingOnes(indices, 2);
  }
  std::vector<int64_t>& shape = indices.shape;
  if (shape.size() == 3 && shape[1] == 1) shape.erase(shape.begin() + 1);
  if (indices.dtype == "I32") {
    *request.mutable_indices() =
        client::MakeTensor(v1::DATA_TYPE_I32, shape, std::move(indices.data));
    return;
  }
  std::vector<int32_t> entries;
  for (const int64_t entry : Elements<int64_t, int64_t>(indices)) {
    if (!std::in_range<int32_t>(entry)) {
      throw Failure("indices has ", entry,
                    ", but each entry must be -1 or name a key of its sequence");
    }
    entries.push_back(static_cast<int32_t>(entry));
  }
  *request.mutable_indices() = client::FromInts(shape, entries);
}

void ReadBias(SafetensorsReader& file, v1::AttendRequest& request) {
  if (!file.Has("bias")) return;
  StoredTensor bias = file.Take("bias");
  DropLeadingOnes(bias, 4);
  if (bias.shape.empty()) bias.shape = {1};
  const std::vector<int64_t> shape = bias.shape;
  v1::Tensor& message = *request.mutable_bias() = ToFloatMessage("bias", std::move(bias));
  if (message.dtype() != v1::DATA_TYPE_F32 && message.dtype() != request.q().dtype()) {
    message = client::FromFloats(v1::DATA_TYPE_F32, shape, client::ToFloats(message));
  }
}

std::optional<DenseBatch> ReadBatch(SafetensorsReader& file, v1::AttendRequest& request) {
  StoredTensor q = file.Take("q");
  StoredTensor k = file.Take("k");
  StoredTensor v = file.Take("v");
  std::optional<DenseBatch> dense;
  if (q.shape.size() == 4) {
    if (file.Has("cu_seqlens_q") || file.Has("cu_seqlens_k")) {
      throw Failure("cu_seqlens need [tokens, heads, D] tensors, but q is ", Describe(q));
    }
    dense.emplace(q, k, v);
    // An empty q needs no sequences, and its batch may be of any size.
    if (!q.data.empty()) dense->AddSequences(request);
  }
  for (const auto& [name, tensor] : {std::pair{"q", &q}, {"k", &k}, {"v", &v}}) {
    if (dense) DenseBatch::ToRagged(*tensor);
    if (tensor->shape.size() == 3) continue;
    throw Failure(name, " is ", Describe(*tensor),
                  ", but q, k and v must all be [tokens, heads, D] or [batch, heads, tokens, D]");
  }
  *request.mutable_q() = ToMessage("q", std::move(q));
  *request.mutable_k() = ToMessage("k", std::move(k));
  *request.mutable_v() = ToMessage("v", std::move(v));
  if (!dense) AddRaggedSequences(file, request);
  return dense;
}

}  // namespace

DenseBatch::DenseBatch(const StoredTensor& q, const StoredTensor& k, const StoredTensor& v) {
  for (const auto& [name, tensor] : {std::pair{"q", &q}, {"k", &k}, {"v", &v}}) {
    if (tensor->shape.size() != 4 || tensor->shape[0] != q.shape[0] ||
        std::max(tensor->shape[0], tensor->shape[2]) > kMaxSize) {
      throw Failure(name, " is ", Describe(*tensor),
                    ", but must be [batch, heads, tokens, D] like q, ", Describe(q));
    }
  }
  if (v.shape[2] != k.shape[2]) {
    throw Failure("v has ", v.shape[2], " tokens, but k has ", k.shape[2]);
  }
  batch_ = q.shape[0];
  queries_ = q.shape[2];
  keys_ = k.shape[2];
}

void DenseBatch::AddSequences(v1::AttendRequest& request) const {
  for (int64_t i = 0; i < batch_; ++i) {
    v1::Sequence& sequence = *request.add_sequences();
    sequence.set_queries(queries_);
    sequence.set_keys(keys_);
  }
}

void DenseBatch::ToRagged(StoredTensor& tensor) {
  SwapAxes(tensor);
  tensor.shape[1] *= tensor.shape[0];
  tensor.shape.erase(tensor.shape.begin());
}

void DenseBatch::ListsToRagged(StoredTensor& indices) const {
  const std::string given = Describe(indices);
  std::vector<int64_t>& shape = indices.shape;
  if (shape.size() == 2) shape.insert(shape.begin(), 1);
  if (shape.size() == 3) shape.insert(shape.begin() + 1, 1);
  if (shape.size() != 4 || shape[0] != batch_ || shape[2] != queries_) {
    throw Failure("indices is ", given, ", but must be [", batch_, ", ", queries_, ", n] or [",
                  batch_, ", KV heads, ", queries_, ", n]");
  }
  ToRagged(indices);
}

void DenseBatch::FromRagged(StoredTensor& tensor) const {
  tensor.shape[0] = queries_;
  tensor.shape.insert(tensor.shape.begin(), batch_);
  SwapAxes(tensor);
}

std::optional<DenseBatch> ReadRequest(SafetensorsReader& file, v1::AttendRequest& request) {
  const std::optional<DenseBatch> dense = ReadBatch(file, request);
  ReadPerHead(file, "sinks", *request.mutable_options()->mutable_sinks());
  ReadPerHead(file, "alibi_slopes", *request.mutable_options()->mutable_alibi_slopes());
  ReadMask(file, request);
  ReadIndices(file, dense, request);
  ReadBias(file, request);
  return dense;
}

}  // namespace attnd::cli
