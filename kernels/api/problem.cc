#include "kernels/api/problem.h"

#include <algorithm>

#include "kernels/api/visibility.h"

namespace attnd {

Sequence& Problem::Append(int32_t queries, int32_t keys) {
  return sequences.emplace_back(Sequence{.query_row = static_cast<int32_t>(query_rows()),
                                         .queries = queries,
                                         .key_row = static_cast<int32_t>(key_rows()),
                                         .keys = keys,
                                         .query_position = int64_t{keys} - queries});
}

TensorBytes BytesOf(const Problem& problem, int64_t new_tokens) {
  const int64_t element = SizeOf(problem.dtype);
  const int64_t q_vectors = problem.query_rows() * problem.q_heads;
  const int64_t kv_vectors = (problem.paged() ? new_tokens : problem.key_rows()) * problem.kv_heads;
  TensorBytes bytes{.q = q_vectors * problem.key_dim * element,
                    .k = kv_vectors * problem.key_dim * element,
                    .v = problem.v_in_k ? 0 : kv_vectors * problem.value_dim * element,
                    .out = q_vectors * problem.value_dim * element,
                    .lse = q_vectors * int64_t{sizeof(float)}};
  if (const auto& lists = problem.lists) {
    bytes.indices = problem.query_rows() * lists->heads * lists->entries * int64_t{sizeof(int32_t)};
  }
  if (problem.bias) bytes.bias = problem.bias->elements * SizeOf(problem.bias->dtype);
  for (const Sequence& sequence : problem.sequences) {
    bytes.masks = std::max(bytes.masks,
                           sequence.mask_offset + int64_t{sequence.queries} * sequence.mask_keys);
  }
  return bytes;
}

bool HasPlainScale(const Problem& problem) {
  const auto plain = [&](float factor) {
    return problem.scale * factor > 1e-30F && problem.scale * factor < 1e30F;
  };
  return plain(1) && std::ranges::all_of(problem.key_scales, plain);
}

double FlopsOf(const Problem& problem) {
  const Visibility visibility(problem.rules);
  const int64_t most_keys =
      problem.lists ? int64_t{problem.lists->entries} * problem.lists->block : kMaxTokens;
  int64_t pairs = 0;
  for (const Sequence& sequence : problem.sequences) {
    for (int32_t query = 0; query < sequence.queries; ++query) {
      pairs += std::min<int64_t>(visibility.KeysOf(sequence, query).size(), most_keys);
    }
  }
  return 2.0 * (problem.key_dim + problem.value_dim) * problem.q_heads * static_cast<double>(pairs);
}

}  // namespace attnd
