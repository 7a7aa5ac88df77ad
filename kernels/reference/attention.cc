#include "kernels/reference/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/api/elements.h"
#include "kernels/reference/keys.h"

namespace attnd::reference {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// For each key, whether the query's list names it.
std::vector<bool> Listed(const Problem& problem, const Tensors& tensors, const Sequence& sequence,
                         int query, int head) {
  std::vector<bool> listed(sequence.keys, !problem.lists);
  if (!problem.lists) return listed;
  const auto [entries, block, heads] = *problem.lists;
  const int64_t list =
      int64_t{sequence.query_row + query} * heads + (heads == 1 ? 0 : head / problem.group_size());
  for (const int64_t entry : std::span(tensors.indices + list * entries, entries)) {
    for (int64_t j = entry * block; entry >= 0 && j < (entry + 1) * block; ++j) {
      const int64_t key = j - sequence.key_position;
      if (key >= 0 && key < sequence.keys) listed[key] = true;
    }
  }
  return listed;
}

double BiasOf(const Problem& problem, const Tensors& tensors, const Sequence& sequence, int query,
              int key, int head) {
  if (!problem.bias) return 0;
  const Bias& bias = *problem.bias;
  const int64_t column = key + (problem.paged() ? sequence.key_position : 0);
  return LoadElement(bias.dtype, tensors.bias,
                     (&sequence - problem.sequences.data()) * bias.sequence_stride +
                         head * bias.head_stride + query * bias.query_stride +
                         column * bias.key_stride);
}

double Score(const Problem& problem, const std::vector<double>& q, const Vector& k,
             const Sequence& sequence, int query, int key, int head) {
  double dot = 0;
  for (int d = 0; d < problem.key_dim; ++d) dot += q[d] * k[d];
  double score = problem.scale * dot;
  if (problem.softcap) score = *problem.softcap * std::tanh(score / *problem.softcap);
  if (!problem.alibi_slopes.empty()) {
    const int64_t distance = (sequence.query_position + query) - (sequence.key_position + key);
    score -= problem.alibi_slopes[head] * std::abs(static_cast<double>(distance));
  }
  return score;
}

}  // namespace

Row AttendRow(const Problem& problem, const Tensors& tensors, const Sequence& sequence, int query,
              int head) {
  const double sink = problem.sinks.empty() ? kMinusInfinity : problem.sinks[head];
  const int64_t first =
      (int64_t{sequence.query_row + query} * problem.q_heads + head) * problem.key_dim;
  std::vector<double> q(problem.key_dim);
  for (int d = 0; d < problem.key_dim; ++d) q[d] = LoadElement(problem.dtype, tensors.q, first + d);
  std::vector<std::pair<int, double>> scores;
  const std::vector<bool> listed = Listed(problem, tensors, sequence, query, head);
  double top = sink;
  for (int key = 0; key < sequence.keys; ++key) {
    if (!listed[key] || !IsVisible(problem, tensors, sequence, query, key)) continue;
    const double bias = BiasOf(problem, tensors, sequence, query, key, head);
    if (bias == kMinusInfinity) continue;
    const Vector k = VectorOf(problem, tensors, sequence, key, head, Side::kKey);
    scores.emplace_back(key, Score(problem, q, k, sequence, query, key, head) + bias);
    top = std::max(top, scores.back().second);
  }

  Row row{.out = std::vector<double>(problem.value_dim), .lse = sink};
  if (scores.empty()) return row;
  double total = std::exp(sink - top);
  for (const auto& [key, score] : scores) total += std::exp(score - top);
  row.lse = top + std::log(total);
  double squares = 0;
  for (const auto& [key, score] : scores) {
    const double probability = std::exp(score - top) / total;
    const Vector v = VectorOf(problem, tensors, sequence, key, head, Side::kValue);
    for (int d = 0; d < problem.value_dim; ++d) {
      const double term = probability * v[d];
      row.out[d] += term;
      squares += term * term;
    }
  }
  row.spread = std::sqrt(squares / problem.value_dim);
  return row;
}

}  // namespace attnd::reference
