#include "server/engine/queue/batching.h"

#include <algorithm>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "kernels/base/status_macros.h"

namespace attnd::engine {
namespace {

// Beyond this, copying a call's tensors would cost more than its own launch.
constexpr int64_t kMostCallBytes = 2 << 20;
constexpr int64_t kMostBytes = 16 << 20;
constexpr int64_t kMostSequences = 1 << 16;
constexpr int64_t kMostTokens = 1 << 16;
// How far down the queue a call looks for others to batch with.
constexpr int kMostCandidates = 256;
// What one identity's calls may add to a launch while the device is shared. It is enough for the
// launch's own cost not to matter.
constexpr Seconds kMostOfEach(4e-3);

// All of a problem but its sequences.
auto KindOf(const Problem& p) {
  return std::tie(p.dtype, p.q_heads, p.kv_heads, p.key_dim, p.value_dim, p.v_in_k, p.rules,
                  p.scale, p.softcap, p.sinks, p.alibi_slopes, p.precision, p.batch_invariant,
                  p.page_size, p.quantized, p.key_scales, p.value_scales);
}

auto KindOf(const Products& p) {
  const HeadRules& h = p.heads;
  return std::tie(h.q_norm, h.k_norm, h.norm_epsilon, h.rotary, h.rotary_dim, h.interleaved,
                  p.rows.front().memory);
}

bool SameProduct(const ProductCall& one, const ProductCall& other) {
  const auto options = [](const PlannedProjection& p) {
    return std::tie(p.placement, p.projection.batch_invariant, p.projection.precision);
  };
  return one.weight != nullptr && one.weight == other.weight &&
         options(*one.planned) == options(*other.planned);
}

bool Alike(const Problem* one, const Problem* other) {
  return one == nullptr || other == nullptr ? one == other : KindOf(*one) == KindOf(*other);
}

bool Alike(const Products* one, const Products* other) {
  if (one == nullptr || other == nullptr) return one == other;
  return KindOf(*one) == KindOf(*other) &&
         std::ranges::equal(one->calls, other->calls, SameProduct);
}

// Of the tensors that merging copies. The rows of products stay where they are.
TensorBytes BytesOf(const DeviceCall& call) {
  if (call.problem == nullptr) return {};
  const TensorBytes bytes = attnd::BytesOf(*call.problem, std::ssize(call.tensors.slots));
  return call.products == nullptr ? bytes : TensorBytes{.masks = bytes.masks};
}

bool Agree(const Route& one, const Route& other) {
  const auto agree = [](auto* a, auto* b) { return a == nullptr || b == nullptr || a == b; };
  return one.mapping == other.mapping && std::ranges::equal(one.kernels, other.kernels, agree);
}

void Unite(Route& route, const Route& other) {
  for (size_t pass = 0; pass < kPhases.size(); ++pass) {
    if (other.kernels[pass] != nullptr) route.kernels[pass] = other.kernels[pass];
    // A setting was tuned for one call's shape, not for several calls together.
    route.tuned[pass] = nullptr;
  }
}

void Extend(std::vector<uint8_t>& all, const void* data, int64_t bytes) {
  const auto* first = static_cast<const uint8_t*>(data);
  all.insert(all.end(), first, first + bytes);
}

// Picks the calls that may share a launch with a first one.
class BatchBuilder {
 public:
  BatchBuilder(const Job& first, Seconds longest)
      : problem_(first.call.problem),
        products_(first.call.products),
        longest_(longest),
        route_(first.route),
        size_{.estimate = first.shareable},
        closed_(!Add(first)) {}

  // Whether no other call can join.
  bool closed() const { return closed_; }
  // Counts `job` in if it can join.
  bool Admit(const Job& job) {
    return Agree(route_, job.route) && Alike(problem_, job.call.problem) &&
           Alike(products_, job.call.products) && Add(job);
  }

 private:
  struct Size {
    int64_t bytes = 0;  // To copy in and out.
    int64_t sequences = 0;
    int64_t keys = 0;
    int64_t tokens = 0;  // Of products.
    Seconds estimate{};
  };
  bool Add(const Job& job);

  const Problem* const problem_;
  const Products* const products_;
  const Seconds longest_;
  Route route_;
  Size size_;
  std::vector<const void*> caches_;
  const bool closed_;  // Last, as finding it takes the rest.
};

bool BatchBuilder::Add(const Job& job) {
  const Tensors& tensors = job.call.tensors;
  if (tensors.memory != Memory::kHost || job.call.stop.stop_requested()) return false;
  const TensorBytes each = BytesOf(job.call);
  const int64_t entries = tensors.pages == nullptr ? 0 : std::ssize(*tensors.pages);
  const int64_t bytes =
      each.q + each.k + each.v + each.masks + each.outputs() + entries * int64_t{sizeof(int32_t)};
  Size size = size_;
  size.bytes += bytes;
  size.estimate += job.estimate - job.shareable;
  if (const Problem* problem = job.call.problem) {
    size.sequences += std::ssize(problem->sequences);
    size.keys += problem->key_rows();
  }
  if (const Products* products = job.call.products) size.tokens += products->rows.front().tokens;
  if (bytes > kMostCallBytes || size.bytes > kMostBytes || size.sequences > kMostSequences ||
      size.keys > kMaxTokens || size.tokens > kMostTokens || size.estimate > longest_) {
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

}  // namespace

std::vector<Job> TakeBatch(std::list<Job>& waiting, std::list<Job>::iterator first, Seconds longest,
                           std::optional<scheduler::FairShare> share) {
  const IdentityKey leader = first->call.identity;
  const auto is_leaders = [leader](const Job& job) { return job.call.identity == leader; };
  if (share && !share->IsShared(leader) && std::ranges::all_of(waiting, is_leaders)) share.reset();
  absl::flat_hash_map<IdentityKey, Seconds> taken;
  const auto has_its_share = [&](IdentityKey identity) {
    return share && (taken[identity] > kMostOfEach ||
                     share->Used(identity) > share->Used(leader) + scheduler::FairShare::kQuantum);
  };
  BatchBuilder batch(*first, longest);
  std::vector<Job> jobs;
  const auto take = [&](std::list<Job>::iterator job) {
    if (share) taken[job->call.identity] += job->estimate - job->shareable;
    jobs.push_back(std::move(*job));
    waiting.erase(job);
  };
  take(first);
  auto next = waiting.begin();
  for (int seen = 0; seen < kMostCandidates && next != waiting.end() && !batch.closed();) {
    const auto job = next++;
    if (has_its_share(job->call.identity)) continue;
    ++seen;
    if (batch.Admit(*job)) take(job);
  }
  return jobs;
}

absl::StatusOr<Products> BatchProjections(std::span<const Job> jobs, Projector& projector,
                                          std::vector<int32_t>& positions) {
  Products batched = *jobs.front().call.products;
  batched.rows.clear();
  int32_t tokens = 0;
  for (const Job& job : jobs) {
    const Products& each = *job.call.products;
    batched.rows.push_back(each.rows.front());
    tokens += each.rows.front().tokens;
    positions.insert(positions.end(), each.positions.begin(), each.positions.end());
  }
  batched.positions = positions;
  for (ProductCall& call : batched.calls) {
    Projection projection = call.planned->projection;
    projection.tokens = tokens;
    ATTND_ASSIGN(call.planned, projector.Choose(projection, call.planned->placement));
  }
  return batched;
}

BatchedCall::BatchedCall(std::span<const Job> jobs)
    : jobs_(jobs), problem_(*jobs.front().call.problem), route_(jobs.front().route) {
  problem_.sequences.clear();
  problem_.shared.clear();
  std::vector<int32_t> pages;
  for (const Job& job : jobs) Gather(job, pages);
  tensors_ = {
      .masks = masks_.data(), .caches = caches_, .slots = slots_, .head_strides = head_strides_};
  if (problem_.paged()) {
    tensors_.pages = std::make_shared<const std::vector<int32_t>>(std::move(pages));
  }
  if (jobs.front().call.products != nullptr) return;
  const TensorBytes bytes = attnd::BytesOf(problem_);
  out_.resize(bytes.out);
  if (std::ranges::any_of(jobs, [](const Job& job) { return job.call.tensors.lse != nullptr; })) {
    lse_.resize(bytes.lse / sizeof(float));
    tensors_.lse = lse_.data();
  }
  tensors_.q = q_.data();
  tensors_.k = k_.data();
  tensors_.v = problem_.v_in_k ? k_.data() : v_.data();
  tensors_.out = out_.data();
}

void BatchedCall::Gather(const Job& job, std::vector<int32_t>& pages) {
  const Tensors& tensors = job.call.tensors;
  Unite(route_, job.route);
  int32_t cache = 0;
  if (!tensors.caches.empty()) {
    cache = static_cast<int32_t>(std::ranges::find(caches_, tensors.caches[0].k, &CacheLayer::k) -
                                 caches_.begin());
    if (cache == std::ssize(caches_)) {
      caches_.push_back(tensors.caches[0]);
      head_strides_.push_back(tensors.head_strides.empty() ? 0 : tensors.head_strides[0]);
    }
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

void BatchedCall::Scatter() const {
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
