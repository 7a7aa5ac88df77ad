#include "kernels/reference/keys.h"

namespace attnd::reference {
namespace {

int64_t FloorDiv(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

}  // namespace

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

Vector VectorOf(const Problem& problem, const Tensors& tensors, const Sequence& sequence, int key,
                int head, Side side) {
  const bool in_k = side == Side::kKey || problem.v_in_k;
  const int kv_head = head / problem.group_size();
  const void* data = in_k ? tensors.k : tensors.v;
  int64_t index = int64_t{sequence.key_row + key} * problem.kv_heads + kv_head;
  const std::vector<float>& fixed = in_k ? problem.key_scales : problem.value_scales;
  double scale = fixed.empty() ? 1 : fixed[kv_head];
  if (problem.paged()) {
    const CacheLayer& cache = tensors.caches[sequence.cache];
    const int64_t page = tensors.pages->at(sequence.first_page + key / problem.page_size);
    data = in_k ? cache.k : cache.v;
    index = (page * problem.kv_heads + kv_head) * problem.page_size + key % problem.page_size;
    if (problem.scaling == Scaling::kByToken) {
      scale = (in_k ? cache.k_scales : cache.v_scales)[index];
    }
  }
  const int64_t bytes = in_k ? problem.key_bytes() : problem.value_bytes();
  return {problem.kv_dtype(), static_cast<const char*>(data) + index * bytes, scale,
          problem.scaling == Scaling::kMlaRecord};
}

}  // namespace attnd::reference
