#include "tests/support/samples.h"

#include <cmath>

#include "attnd/tensor.h"
#include "kernels/base/status_macros.h"
#include "server/rpc/convert/enums.h"

namespace attnd::test {
namespace {

v1::Tensor BiasOf(const Sample& sample, const Bias& bias) {
  std::vector<int64_t> shape;
  int64_t elements = bias.elements;
  for (const int64_t stride :
       {bias.sequence_stride, bias.head_stride, bias.query_stride, bias.key_stride}) {
    shape.push_back(stride == 0 ? 1 : std::exchange(elements, stride) / stride);
  }
  return client::MakeTensor(rpc::ToWire(rpc::kDTypes, bias.dtype), shape,
                            {sample.bias.begin(), sample.bias.end()});
}

}  // namespace

Problem MakeProblem(DType dtype, int32_t dim, const Lengths& lengths, int32_t q_heads,
                    int32_t kv_heads) {
  Problem problem{.dtype = dtype,
                  .q_heads = q_heads,
                  .kv_heads = kv_heads,
                  .key_dim = dim,
                  .value_dim = dim,
                  .scale = static_cast<float>(1 / std::sqrt(dim))};
  for (const auto& [queries, keys] : lengths) problem.Append(queries, keys);
  return problem;
}

Problem RandomProblem(DType dtype, int32_t key_dim, int32_t value_dim, bool plain_scores,
                      std::mt19937& random, const RandomShape& shape) {
  const auto up_to = [&](int32_t most) { return static_cast<int32_t>(random() % (most + 1)); };
  const auto one_in = [&](int32_t count) { return random() % count == 0; };
  const auto length = [&](int32_t most) { return up_to(one_in(3) ? 3 : most); };
  const int32_t kv_heads = 1 + up_to(1);
  Problem problem = MakeProblem(
      dtype, key_dim, {}, kv_heads * (shape.group > 0 ? shape.group : 1 + up_to(2)), kv_heads);
  problem.value_dim = value_dim;
  problem.v_in_k = value_dim <= key_dim && one_in(5);
  problem.batch_invariant = one_in(3);
  for (int32_t count = 1 + up_to(3); count > 0; --count) {
    const int32_t queries = length(shape.most_queries);
    Sequence& sequence = problem.Append(queries, one_in(3) ? queries : length(shape.most_keys));
    if (one_in(4)) {
      sequence.key_position = up_to(2000) - 1000;
      sequence.query_position = sequence.key_position + up_to(shape.most_keys + 100) - 100;
    }
    if (one_in(4)) reference::AddMask(problem, up_to(sequence.keys));
  }
  problem.rules.causal = one_in(2);
  if (one_in(3)) problem.rules.window_left = up_to(shape.most_keys * 2 / 3);
  if (one_in(4)) problem.rules.window_right = up_to(shape.most_keys * 2 / 3);
  if (one_in(4)) problem.rules.chunk = 1 + up_to(shape.most_keys * 2 / 3);
  if (one_in(3)) problem.scale *= 1.5F;
  std::normal_distribution<float> normal;
  if (one_in(3)) {
    for (int32_t head = 0; head < problem.q_heads; ++head)
      problem.sinks.push_back(2 * normal(random));
  }
  if (plain_scores) return problem;
  if (one_in(2)) problem.softcap = 1 + up_to(50);
  if (one_in(2)) {
    for (int32_t head = 0; head < problem.q_heads; ++head) {
      problem.alibi_slopes.push_back(std::ldexp(1.0F, -1 - up_to(7)));
    }
  }
  return problem;
}

v1::AttendRequest ToRequest(const Sample& sample) {
  const Problem& problem = sample.problem;
  const v1::DataType dtype = rpc::ToWire(rpc::kDTypes, problem.dtype);
  const auto tensor = [&](const std::vector<uint8_t>& data, const std::vector<int64_t>& shape) {
    return client::MakeTensor(dtype, shape, {data.begin(), data.end()});
  };
  v1::AttendRequest request;
  *request.mutable_q() = tensor(sample.q, {problem.query_rows(), problem.q_heads, problem.key_dim});
  *request.mutable_k() = tensor(sample.k, {problem.key_rows(), problem.kv_heads, problem.key_dim});
  if (problem.v_in_k) {
    request.set_v_dim_in_k(problem.value_dim);
  } else {
    *request.mutable_v() =
        tensor(sample.v, {problem.key_rows(), problem.kv_heads, problem.value_dim});
  }
  for (const Sequence& sequence : problem.sequences) {
    v1::Sequence& wire = *request.add_sequences();
    wire.set_queries(sequence.queries);
    wire.set_keys(sequence.keys);
    if (sequence.key_position != 0) wire.set_key_position(sequence.key_position);
    if (sequence.query_position != sequence.key_position + sequence.keys - sequence.queries) {
      wire.set_query_position(sequence.query_position);
    }
    if (sequence.mask_keys == 0) continue;
    const auto mask = sample.masks.begin() + sequence.mask_offset;
    *wire.mutable_mask() =
        client::MakeTensor(v1::DATA_TYPE_BOOL, {sequence.queries, sequence.mask_keys},
                           {mask, mask + int64_t{sequence.queries} * sequence.mask_keys});
  }
  v1::AttentionOptions& options = *request.mutable_options();
  options.set_scale(problem.scale);
  options.set_causal(problem.rules.causal);
  if (problem.rules.window_left) options.set_window_left(*problem.rules.window_left);
  if (problem.rules.window_right) options.set_window_right(*problem.rules.window_right);
  if (problem.rules.chunk) options.set_chunk(*problem.rules.chunk);
  if (problem.softcap) options.set_softcap(*problem.softcap);
  options.mutable_sinks()->Assign(problem.sinks.begin(), problem.sinks.end());
  options.mutable_alibi_slopes()->Assign(problem.alibi_slopes.begin(), problem.alibi_slopes.end());
  options.set_precision(rpc::ToWire(rpc::kPrecisions, problem.precision));
  options.set_batch_invariant(problem.batch_invariant);
  if (const auto& lists = problem.lists) {
    std::vector<int64_t> shape = {problem.query_rows(), lists->entries};
    if (lists->heads > 1) shape.insert(shape.begin() + 1, lists->heads);
    *request.mutable_indices() = client::FromInts(shape, sample.indices);
    if (lists->block != 1) options.set_index_block(lists->block);
  }
  if (problem.bias) *request.mutable_bias() = BiasOf(sample, *problem.bias);
  return request;
}

void TakeOutputs(const v1::Tensor& out, const v1::Tensor& lse, Sample& sample) {
  const TensorBytes bytes = BytesOf(sample.problem);
  if (std::ssize(out.data()) != bytes.out ||
      std::ssize(lse.data()) != (sample.want_lse ? bytes.lse : 0)) {
    throw std::runtime_error("the response's tensors have the wrong size");
  }
  sample.out.assign(out.data().begin(), out.data().end());
  sample.lse = client::ToFloats(lse);
}

void TakeOutputs(const v1::AttendResponse& response, Sample& sample) {
  TakeOutputs(response.out(), response.lse(), sample);
}

absl::Status AttendAndCompare(const client::Client& client, Sample& sample, int query_step) {
  ATTND_ASSIGN(const v1::AttendResponse response, client.Attend(ToRequest(sample)));
  TakeOutputs(response, sample);
  return reference::Compare(sample, query_step);
}

}  // namespace attnd::test
