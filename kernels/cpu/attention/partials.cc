#include "kernels/cpu/attention/partials.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/api/rules/softmax.h"

namespace attnd::cpu {
namespace {

constexpr int kMax = 0;
constexpr int kSum = 1;
constexpr int kOutput = 2;

}  // namespace

Partials::Partials(const Plan& plan, int32_t value_dim)
    : value_dim_(value_dim), sets_(plan.partials) {}

Partials::~Partials() {
  for (const SplitSet& set : sets_) delete[] set.floats.load();
}

float* Partials::RowAt(const WorkItem& item, int32_t split, int32_t row) const {
  return sets_[item.first_partial].floats +
         (int64_t{split} * item.rows() + row) * (kOutput + value_dim_);
}

void Partials::EndRow(const ItemRows& rows, int32_t row, const RowState& state) {
  const WorkItem& item = rows.item();
  if (item.splits == 1) return rows.Finish(row, state);
  if (std::atomic<float*>& floats = sets_[item.first_partial].floats; floats == nullptr) {
    auto* const made = new float[int64_t{item.splits} * item.rows() * (kOutput + value_dim_)];
    if (float* none = nullptr; !floats.compare_exchange_strong(none, made)) delete[] made;
  }
  float* kept = RowAt(item, item.split, row);
  kept[kMax] = state.max;
  kept[kSum] = state.sum;
  for (int32_t d = 0; d < value_dim_; ++d) kept[kOutput + d] = state.output[d];
}

void Partials::End(const ItemRows& rows) {
  const WorkItem& item = rows.item();
  if (item.splits == 1) return;
  SplitSet& set = sets_[item.first_partial];
  if (set.ended.fetch_add(1, std::memory_order_acq_rel) + 1 < item.splits) return;
  std::array<float, kMaxHeadDim> output;
  for (int32_t row = 0; row < item.rows(); ++row) {
    RowState whole{.max = kNoScore, .sum = 0, .output = output.data()};
    for (int32_t split = 0; split < item.splits; ++split) {
      whole.max = std::max(whole.max, RowAt(item, split, row)[kMax]);
    }
    std::fill_n(output.begin(), value_dim_, 0.0F);
    for (int32_t split = 0; split < item.splits; ++split) {
      const float* kept = RowAt(item, split, row);
      const float factor = kept[kMax] == kNoScore ? 0 : std::exp(kept[kMax] - whole.max);
      whole.sum += factor * kept[kSum];
      for (int32_t d = 0; d < value_dim_; ++d) output[d] += factor * kept[kOutput + d];
    }
    rows.Finish(row, whole);
  }
  delete[] set.floats.exchange(nullptr);
}

}  // namespace attnd::cpu
