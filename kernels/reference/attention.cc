#include "kernels/reference/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/api/elements.h"

namespace attnd::reference {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

int64_t FloorDiv(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

bool IsVisible(const Problem& problem, const Tensors& tensors, const Sequence& sequence, int query,
               int key) {
  const PositionRules& rules = problem.rules;
  const int64_t p = sequence.query_position + query;
  const int64_t j = sequence.key_position + key;
  if (rules.causal && j > p) return false;
  if (rules.window_left && p - j > *rules.window_left) return false;
  if (rules.window_right && j - p > *rules.window_right) return false;
  if (rules.chunk && FloorDiv(j, *rules.chunk) != FloorDiv(p, *rules.chunk)) return false;
  const int column = key - (sequence.keys - sequence.mask_keys);
  if (column < 0) return true;
  return tensors.masks[sequence.mask_offset + int64_t{query} * sequence.mask_keys + column] != 0;
}

// One key's vector of K or V.
struct Vector {
  DType type;
  const void* data;
  double scale;

  double operator[](int d) const { return scale * LoadElement(type, data, d); }
};

enum class Side : uint8_t { kKey, kValue };

Vector VectorOf(const Problem& problem, const Tensors& tensors, const Sequence& sequence, int key,
                int head, Side side) {
  const bool in_k = side == Side::kKey || problem.v_in_k;
  const int kv_head = head / problem.group_size();
  const void* data = in_k ? tensors.k : tensors.v;
  int64_t index = int64_t{sequence.key_row + key} * problem.kv_heads + kv_head;
  if (problem.paged()) {
    const CacheLayer& cache = tensors.caches[sequence.cache];
    const int64_t page = tensors.pages->at(sequence.first_page + key / problem.page_size);
    data = in_k ? cache.k : cache.v;
    index = (page * problem.kv_heads + kv_head) * problem.page_size + key % problem.page_size;
  }
  const DType type = problem.kv_dtype();
  const std::vector<float>& scales = in_k ? problem.key_scales : problem.value_scales;
  return {type, ElementAt(type, data, index * (in_k ? problem.key_dim : problem.value_dim)),
          problem.quantized ? scales[kv_head] : 1};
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
  double top = sink;
  for (int key = 0; key < sequence.keys; ++key) {
    if (!IsVisible(problem, tensors, sequence, query, key)) continue;
    const Vector k = VectorOf(problem, tensors, sequence, key, head, Side::kKey);
    scores.emplace_back(key, Score(problem, q, k, sequence, query, key, head));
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
