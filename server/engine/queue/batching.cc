#include "server/engine/queue/batching.h"

#include <algorithm>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "kernels/base/overloaded.h"

namespace attnd::engine {
namespace {

// Beyond this, copying a call's tensors would cost more than its own launch.
constexpr int64_t kMostCallBytes = 2 << 20;
constexpr int64_t kMostBytes = 16 << 20;
constexpr int64_t kMostSequences = 1 << 16;
constexpr int64_t kMostTokens = 1 << 16;
// How far down the queue a call looks for others to batch with.
constexpr int kMostCandidates = 256;
// The time that one identity's calls may add to a launch while others use the device. It is long
// enough that the launch's fixed cost does not matter.
constexpr Seconds kMostOfEach(4e-3);

// What calls must have in common to share a launch: for a problem, all but its sequences.
auto KindOf(const Problem& p) {
  return std::tie(p.dtype, p.q_heads, p.kv_heads, p.key_dim, p.value_dim, p.v_in_k, p.rules,
                  p.scale, p.softcap, p.sinks, p.alibi_slopes, p.precision, p.batch_invariant,
                  p.page_size, p.quantized, p.scaling, p.key_scales, p.value_scales);
}

auto KindOf(const LayerProjections& p) {
  const HeadRules& h = p.heads;
  return std::tie(h.q_norm, h.k_norm, h.norm_epsilon, h.rotary, h.rotary_dim, h.interleaved,
                  p.rows.memory, p.latent);
}

auto KindOf(const PlannedProjection& p) {
  return std::tie(p.placement, p.projection.batch_invariant, p.projection.precision);
}

// Whether two calls differ only in their sequences or tokens.
bool Alike(const AttentionWork& one, const AttentionWork& other) {
  return one.tensors.memory == other.tensors.memory &&
         KindOf(*one.problem) == KindOf(*other.problem);
}

bool Alike(const ProjectionWork& one, const ProjectionWork& other) {
  const auto* weight = std::get_if<const Weight*>(&one.weight);
  const auto* other_weight = std::get_if<const Weight*>(&other.weight);
  return weight != nullptr && other_weight != nullptr && *weight == *other_weight &&
         one.rows.memory == other.rows.memory && KindOf(*one.planned) == KindOf(*other.planned);
}

bool Alike(const FusedWork& one, const FusedWork& other) {
  const LayerProjections& a = one.projections;
  const LayerProjections& b = other.projections;
  const auto same = [](const ResidentProjection& x, const ResidentProjection& y) {
    return x.weight == y.weight && KindOf(*x.planned) == KindOf(*y.planned);
  };
  return Alike(one.attention, other.attention) && KindOf(a) == KindOf(b) &&
         std::ranges::equal(a.resident, b.resident, same);
}

bool Alike(const SelectOp& /*one*/, const SelectOp& /*other*/) { return false; }

// What a call adds to a launch.
struct Load {
  int64_t bytes = 0;  // Copied to join the calls. The rows of projections are not counted.
  int64_t sequences = 0;
  int64_t keys = 0;
  int64_t tokens = 0;  // Of projections.
  Route route;
  std::span<const CacheLayer> caches;  // At most one.
  bool alone = false;  // It shares no launch, as its tensors have shapes of their own.
};

// Counts everything but q, k, v and the outputs.
Load TablesOf(const AttentionWork& work, const TensorBytes& bytes) {
  const int64_t entries = work.tensors.pages == nullptr ? 0 : std::ssize(*work.tensors.pages);
  return {.bytes = bytes.masks + entries * int64_t{sizeof(int32_t)},
          .sequences = std::ssize(work.problem->sequences),
          .keys = work.problem->key_rows(),
          .route = work.route,
          .caches = work.tensors.caches,
          .alone = work.problem->lists || work.problem->bias};
}

Load LoadOf(const AttentionWork& work) {
  const TensorBytes bytes = BytesOf(*work.problem, std::ssize(work.tensors.slots));
  Load load = TablesOf(work, bytes);
  load.bytes += bytes.q + bytes.k + bytes.v + bytes.outputs();
  return load;
}

Load LoadOf(const ProjectionWork& work) { return {.tokens = work.rows.tokens}; }

Load LoadOf(const FusedWork& work) {
  Load load = TablesOf(work.attention, BytesOf(*work.attention.problem));
  load.tokens = work.projections.rows.tokens;
  return load;
}

Load LoadOf(const SelectOp& /*work*/) { return {.alone = true}; }

// Picks the calls that may share a launch with a first one.
class BatchBuilder {
 public:
  // Borrows `first`.
  BatchBuilder(const Job& first, Seconds longest)
      : first_(first.call.work),
        longest_(longest),
        estimate_(first.estimate.shareable),
        closed_(!Add(first)) {}

  // Whether no other call can join.
  bool closed() const { return closed_; }
  // Counts `job` in if it can join.
  bool Admit(const Job& job) {
    const Overloaded alike{
        []<typename Kind>(const Kind& one, const Kind& other) { return Alike(one, other); },
        [](const auto&, const auto&) { return false; }};
    return std::visit(alike, first_, job.call.work) && Add(job);
  }

 private:
  bool Add(const Job& job);

  const Work& first_;
  const Seconds longest_;
  Seconds estimate_;
  Load total_;
  std::vector<const void*> caches_;
  std::optional<Route> route_;  // Absent until the first call has been added.
  const bool closed_;           // Last, since its initialiser uses the other members.
};

bool BatchBuilder::Add(const Job& job) {
  if (job.call.stop.stop_requested()) return false;
  const Load load = std::visit([](const auto& work) { return LoadOf(work); }, job.call.work);
  const Load total{.bytes = total_.bytes + load.bytes,
                   .sequences = total_.sequences + load.sequences,
                   .keys = total_.keys + load.keys,
                   .tokens = total_.tokens + load.tokens};
  const Seconds estimate = estimate_ + job.estimate.marginal();
  if (load.alone || load.bytes > kMostCallBytes || total.bytes > kMostBytes ||
      total.sequences > kMostSequences || total.keys > kMaxTokens || total.tokens > kMostTokens ||
      estimate > longest_ || (route_ && !route_->AgreesWith(load.route))) {
    return false;
  }
  if (!load.caches.empty() && std::ranges::count(caches_, load.caches[0].k) == 0) {
    if (caches_.size() == kMaxCaches) return false;
    caches_.push_back(load.caches[0].k);
  }
  total_ = total;
  estimate_ = estimate;
  route_ = route_.value_or(load.route).UnitedWith(load.route);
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
  std::list<Job> taken_jobs;  // A list, so that the first stays where the builder finds it.
  const auto take = [&](std::list<Job>::iterator job) {
    if (share) taken[job->call.identity] += job->estimate.marginal();
    taken_jobs.splice(taken_jobs.end(), waiting, job);
  };
  BatchBuilder batch(*first, longest);
  take(first);
  auto next = waiting.begin();
  for (int seen = 0; seen < kMostCandidates && next != waiting.end() && !batch.closed();) {
    const auto job = next++;
    if (has_its_share(job->call.identity)) continue;
    ++seen;
    if (batch.Admit(*job)) take(job);
  }
  return {std::make_move_iterator(taken_jobs.begin()), std::make_move_iterator(taken_jobs.end())};
}

}  // namespace attnd::engine
