#include "kernels/reference/select.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "absl/strings/str_cat.h"
#include "kernels/reference/keys.h"

namespace attnd::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kSumError = 4e-6;  // Of the sum of the terms' magnitudes.

// Bounds on what a device may compute.
struct ScoreRange {
  double low = 0;
  double high = 0;
};

struct Query {
  const SelectSample& sample;
  const Tensors& tensors;
  const Sequence& sequence;
  int query;

  int64_t VectorOfHead(int head) const {
    return int64_t{sequence.query_row + query} * sample.keys.problem.q_heads + head;
  }

  ScoreRange Product(int head, int key) const {
    const Problem& problem = sample.keys.problem;
    const Vector k = VectorOf(problem, tensors, sequence, key, head, Side::kKey);
    double sum = 0;
    double magnitudes = 0;
    for (int d = 0; d < problem.key_dim; ++d) {
      const double term =
          problem.scale * k[d] *
          LoadElement(problem.dtype, tensors.q, VectorOfHead(head) * problem.key_dim + d);
      sum += term;
      magnitudes += std::abs(term);
    }
    const double error = std::isfinite(sum) ? kSumError * magnitudes : 0;
    return {sum - error, sum + error};
  }

  ScoreRange WeightedScore(int key) const {
    ScoreRange score;
    for (int head = 0; head < sample.keys.problem.q_heads; ++head) {
      const ScoreRange product = Product(head, key);
      const double weight = sample.weights[VectorOfHead(head)];
      const auto [low, high] =
          std::minmax({weight * std::max(product.low, 0.0), weight * std::max(product.high, 0.0)});
      score = {score.low + low, score.high + high};
      if (std::isnan(score.low)) return {kInfinity, kInfinity};
    }
    return score;
  }

  // By their entries in the list.
  std::map<int64_t, ScoreRange> Candidates(int list) const {
    const Selector& selector = sample.selector;
    std::map<int64_t, ScoreRange> candidates;
    for (int key = 0; key < sequence.keys; ++key) {
      if (!IsVisible(sample.keys.problem, tensors, sequence, query, key)) continue;
      const int64_t position = sequence.key_position + key;
      if (selector.block == 0) {
        candidates[position] = WeightedScore(key);
        continue;
      }
      const int64_t block = position / selector.block;
      const int64_t own = sequence.query_position + query;
      const int64_t behind = own < 0 ? -1 : own / selector.block - block;
      ScoreRange score = Product(list, key);
      if (std::isnan(score.low) || (behind >= 0 && behind < selector.local_blocks)) {
        score = {kInfinity, kInfinity};
      }
      ScoreRange& best = candidates.try_emplace(block, score).first->second;
      best = {std::max(best.low, score.low), std::max(best.high, score.high)};
    }
    return candidates;
  }
};

// Empty if the list is right.
std::string FaultOf(std::span<const int32_t> list, std::map<int64_t, ScoreRange> candidates) {
  const size_t count = std::min(list.size(), candidates.size());
  if (std::ranges::count(list.subspan(count), -1) != static_cast<int64_t>(list.size() - count)) {
    return absl::StrCat("has more than its ", count, " entries");
  }
  if (!std::ranges::is_sorted(list.first(count))) return "is not in rising order";
  std::pair<double, int64_t> weakest(kInfinity, 1);  // Its score, and minus its entry.
  for (const int32_t entry : list.first(count)) {
    const auto found = candidates.find(entry);
    if (found == candidates.end()) return absl::StrCat("has ", entry, " twice, or may not see it");
    weakest = std::min(weakest, {found->second.high, -entry});
    candidates.erase(found);
  }
  for (const auto& [entry, score] : candidates) {
    if (std::pair(score.low, -entry) > weakest) {
      return absl::StrCat("has ", -weakest.second, ", which scores ", weakest.first, ", and not ",
                          entry, ", which scores ", score.low);
    }
  }
  return "";
}

}  // namespace

SelectSample::SelectSample(Problem problem, const Selector& selector, uint32_t seed)
    : keys(std::move(problem), seed), selector(selector) {
  std::mt19937 random(seed + 1);
  std::normal_distribution<float> normal;
  weights.resize(selector.block == 0 ? keys.problem.query_rows() * keys.problem.q_heads : 0);
  std::ranges::generate(weights, [&] { return normal(random); });
}

SelectOp SelectSample::PrepareRun() {
  keys.pages = LayOutPages(keys.problem, keys.k, keys.v, keys.appended);
  const KeyLists lists = selector.ListsFor(keys.problem);
  indices.assign(keys.problem.query_rows() * lists.heads * lists.entries,
                 std::numeric_limits<int32_t>::min());
  return {&keys.problem, keys.inputs(), selector, {weights.data(), indices.data()}};
}

absl::Status Compare(const SelectSample& sample, int query_step) {
  const Problem& problem = sample.keys.problem;
  const KeyLists lists = sample.selector.ListsFor(problem);
  std::vector<CacheLayer> caches;
  const Tensors tensors = sample.keys.stored(caches);
  for (const Sequence& sequence : problem.sequences) {
    for (int query = sequence.queries - 1; query >= 0; query -= query_step) {
      for (int list = 0; list < lists.heads; ++list) {
        const int64_t number = int64_t{sequence.query_row + query} * lists.heads + list;
        const std::string fault =
            FaultOf(std::span(sample.indices).subspan(number * lists.entries, lists.entries),
                    Query{sample, tensors, sequence, query}.Candidates(list));
        if (fault.empty()) continue;
        return absl::InternalError(
            absl::StrCat("indices[", sequence.query_row + query, ", ", list, "] ", fault));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace attnd::reference
