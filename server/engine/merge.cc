#include "server/engine/merge.h"

#include <algorithm>
#include <tuple>

namespace attnd::engine {
namespace {

// Beyond this, copying a call's tensors would cost more than its own launch.
constexpr int64_t kMostCallBytes = 2 << 20;
constexpr int64_t kMostBytes = 16 << 20;
constexpr int64_t kMostSequences = 1 << 16;

// All of a problem but its sequences.
auto KindOf(const Problem& p) {
  return std::tie(p.dtype, p.q_heads, p.kv_heads, p.key_dim, p.value_dim, p.v_in_k, p.rules,
                  p.scale, p.softcap, p.sinks, p.alibi_slopes, p.precision, p.batch_invariant,
                  p.page_size, p.quantized, p.key_scales, p.value_scales);
}

TensorBytes BytesOf(const AttendCall& call) {
  return attnd::BytesOf(*call.problem, std::ssize(call.tensors.slots));
}

bool Agree(const Route& one, const Route& other) {
  const auto agree = [](auto* a, auto* b) { return a == nullptr || b == nullptr || a == b; };
  return one.mapping == other.mapping && std::ranges::equal(one.kernels, other.kernels, agree);
}

void Unite(Route& route, const Route& other) {
  for (size_t pass = 0; pass < kCovers.size(); ++pass) {
    if (other.kernels[pass] != nullptr) route.kernels[pass] = other.kernels[pass];
    // A setting was tuned for one call's shape, not for several calls together.
    route.tuned[pass] = nullptr;
  }
}

void Extend(std::vector<uint8_t>& all, const void* data, int64_t bytes) {
  const auto* first = static_cast<const uint8_t*>(data);
  all.insert(all.end(), first, first + bytes);
}

}  // namespace

Company::Company(const Job& first, Seconds longest)
    : problem_(*first.call.problem), longest_(longest), route_(first.route) {
  closed_ = !Add(first);
}

bool Company::Admit(const Job& job) {
  return !closed_ && Agree(route_, job.route) && KindOf(problem_) == KindOf(*job.call.problem) &&
         Add(job);
}

bool Company::Add(const Job& job) {
  const Tensors& tensors = job.call.tensors;
  if (tensors.memory != Memory::kHost || job.call.stop.stop_requested()) return false;
  const TensorBytes each = BytesOf(job.call);
  const int64_t entries = tensors.pages == nullptr ? 0 : std::ssize(*tensors.pages);
  const int64_t bytes =
      each.q + each.k + each.v + each.masks + each.outputs() + entries * int64_t{sizeof(int32_t)};
  const Size size{.bytes = size_.bytes + bytes,
                  .sequences = size_.sequences + std::ssize(job.call.problem->sequences),
                  .keys = size_.keys + job.call.problem->key_rows(),
                  .estimate = size_.estimate + job.estimate};
  if (bytes > kMostCallBytes || size.bytes > kMostBytes || size.sequences > kMostSequences ||
      size.keys > kMaxTokens || size.estimate > longest_) {
    return false;
  }
  // A call of its own has at most one cache.
  if (!tensors.caches.empty() && std::ranges::count(caches_, tensors.caches[0].k) == 0) {
    if (caches_.size() == kMaxCaches) return false;
    caches_.push_back(tensors.caches[0].k);
  }
  size_ = size;
  Unite(route_, job.route);
  return true;
}

MergedCall::MergedCall(std::span<const Job> jobs)
    : jobs_(jobs), problem_(*jobs.front().call.problem), route_(jobs.front().route) {
  problem_.sequences.clear();
  problem_.shared.clear();
  std::vector<int32_t> pages;
  for (const Job& job : jobs) Gather(job, pages);
  const TensorBytes bytes = attnd::BytesOf(problem_);
  out_.resize(bytes.out);
  if (std::ranges::any_of(jobs, [](const Job& job) { return job.call.tensors.lse != nullptr; })) {
    lse_.resize(bytes.lse / sizeof(float));
  }
  tensors_ = {.q = q_.data(),
              .k = k_.data(),
              .v = problem_.v_in_k ? k_.data() : v_.data(),
              .masks = masks_.data(),
              .out = out_.data(),
              .lse = lse_.empty() ? nullptr : lse_.data(),
              .caches = caches_,
              .slots = slots_};
  if (problem_.paged()) {
    tensors_.pages = std::make_shared<const std::vector<int32_t>>(std::move(pages));
  }
}

void MergedCall::Gather(const Job& job, std::vector<int32_t>& pages) {
  const Tensors& tensors = job.call.tensors;
  Unite(route_, job.route);
  int32_t cache = 0;
  if (!tensors.caches.empty()) {
    cache = static_cast<int32_t>(std::ranges::find(caches_, tensors.caches[0].k, &CacheLayer::k) -
                                 caches_.begin());
    if (cache == std::ssize(caches_)) caches_.push_back(tensors.caches[0]);
  }
  for (SharedKeys shared : job.call.problem->shared) {
    for (int32_t& index : shared.sequences)
      index += static_cast<int32_t>(problem_.sequences.size());
    problem_.shared.push_back(std::move(shared));
  }
  for (Sequence sequence : job.call.problem->sequences) {
    sequence.query_row = static_cast<int32_t>(problem_.query_rows());
    sequence.key_row = static_cast<int32_t>(problem_.key_rows());
    sequence.mask_offset += std::ssize(masks_);
    sequence.first_page += static_cast<int32_t>(pages.size());
    sequence.cache = cache;
    problem_.sequences.push_back(sequence);
  }
  for (const Slot& slot : tensors.slots) slots_.push_back({slot.index, cache});
  if (tensors.pages != nullptr) {
    pages.insert(pages.end(), tensors.pages->begin(), tensors.pages->end());
  }
  const TensorBytes bytes = BytesOf(job.call);
  Extend(q_, tensors.q, bytes.q);
  Extend(k_, tensors.k, bytes.k);
  Extend(v_, tensors.v, bytes.v);
  Extend(masks_, tensors.masks, bytes.masks);
}

void MergedCall::Scatter() const {
  const uint8_t* out = out_.data();
  int64_t lse = 0;
  for (const Job& job : jobs_) {
    const Tensors& tensors = job.call.tensors;
    const TensorBytes bytes = BytesOf(job.call);
    const int64_t rows = bytes.lse / int64_t{sizeof(float)};
    std::copy_n(out, bytes.out, static_cast<uint8_t*>(tensors.out));
    if (tensors.lse != nullptr) std::copy_n(lse_.data() + lse, rows, tensors.lse);
    out += bytes.out;
    lse += rows;
  }
}

}  // namespace attnd::engine
