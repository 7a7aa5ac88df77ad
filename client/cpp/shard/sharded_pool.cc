#include "attnd/sharded_pool.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "client/cpp/base/workers.h"
#include "client/cpp/channel/channel_state.h"
#include "client/cpp/shard/sharded_carrier.h"
#include "client/cpp/transport/servers.h"

namespace attnd::client {
namespace {

constexpr int64_t kMostRangeTokens = int64_t{1} << 30;

// Picks the error to report: a lost cache first, and then a call that may still take effect.
absl::Status Worst(const std::vector<absl::Status>& results) {
  return *std::ranges::max_element(results, {}, [](const absl::Status& status) {
    return IsCacheLost(status) ? 3 : IsInDoubt(status) ? 2 : status.ok() ? 0 : 1;
  });
}

}  // namespace

class ShardedPool::State {
 public:
  // A sequence's handle on each shard, and the shard of its first keys.
  struct Spread {
    std::vector<uint64_t> handles;
    int64_t first = 0;
  };

  static absl::StatusOr<ShardedPool> Create(std::span<const Client> servers, Sharding sharding,
                                            const CallOptions& options) {
    ATTND_TRY(sharding.Check());
    std::vector<absl::StatusOr<Lease>> leases(servers.size());
    std::vector<absl::StatusOr<Pool>> pools(servers.size());
    const Budget budget(options);
    ATTND_TRY(Worst(Together(servers.size(), options, [&](size_t shard) {
      const Client& server = servers[shard];
      leases[shard] = Lease::Open(server, SettingsOf(server)->options.lease_ttl, options);
      if (!leases[shard].ok()) return leases[shard].status();
      pools[shard] = Pool::Create(*leases[shard], sharding.SpecOf(shard), budget.Left());
      return pools[shard].status();
    })));
    auto state = std::make_unique<State>();
    state->sharding = std::move(sharding);
    for (size_t shard = 0; shard < servers.size(); ++shard) {
      state->pools.push_back(*std::move(pools[shard]));
      state->leases.push_back(*std::move(leases[shard]));
    }
    return ShardedPool(std::move(state));
  }

  static std::vector<uint64_t> On(size_t shard, std::span<const Spread> spreads) {
    std::vector<uint64_t> own;
    for (const Spread& spread : spreads) own.push_back(spread.handles[shard]);
    return own;
  }

  absl::Status OnEach(const CallOptions& options,
                      absl::FunctionRef<absl::Status(size_t)> call) const {
    return Worst(Together(pools.size(), options, call));
  }

  absl::StatusOr<std::vector<Spread>> Find(Handles handles) {
    ATTND_TRY(origin.Check());
    std::vector<Spread> spreads;
    const std::lock_guard lock(mutex);
    for (const uint64_t handle : handles) {
      const auto found = sequences.find(handle);
      if (found == sequences.end()) {
        return absl::NotFoundError(absl::StrCat("cache lost: sequence ", handle,
                                                " was released, or is not of this sharded pool"));
      }
      spreads.push_back(found->second);
    }
    return spreads;
  }

  // Forgets those of the sequences that it knows.
  std::vector<Spread> Take(Handles handles) {
    std::vector<Spread> spreads;
    if (origin.inherited()) return spreads;
    const std::lock_guard lock(mutex);
    for (const uint64_t handle : handles) {
      if (auto entry = sequences.extract(handle)) spreads.push_back(std::move(entry.mapped()));
    }
    return spreads;
  }

  // Creates sequences on every shard. If one shard fails, the others' sequences are released.
  absl::StatusOr<std::vector<uint64_t>> Make(
      const CallOptions& options,
      absl::FunctionRef<absl::StatusOr<std::vector<uint64_t>>(size_t)> make,
      absl::FunctionRef<int64_t(size_t)> first_of) {
    std::vector<absl::StatusOr<std::vector<uint64_t>>> made(pools.size());
    const absl::Status status =
        OnEach(options, [&](size_t shard) { return (made[shard] = make(shard)).status(); });
    for (size_t shard = 0; !status.ok() && shard < made.size(); ++shard) {
      if (made[shard].ok()) pools[shard].Discard(*made[shard]);
    }
    ATTND_TRY(status);
    const std::lock_guard lock(mutex);
    for (size_t index = 0; index < made[0]->size(); ++index) {
      Spread& spread = sequences[(*made[0])[index]] = {.first = first_of(index)};
      for (const auto& part : made) spread.handles.push_back((*part)[index]);
    }
    return made[0];
  }

  absl::Status Cut(Handles handles, std::span<const int64_t> lengths, const CallOptions& options) {
    ATTND_ASSIGN(const auto spreads, Find(handles));
    return OnEach(options, [&](size_t shard) {
      std::vector<int64_t> own(lengths.size());
      for (size_t i = 0; i < own.size(); ++i)
        own[i] = sharding.LengthOn(shard, spreads[i].first, lengths[i]);
      return pools[shard].Truncate(On(shard, spreads), own, options);
    });
  }

  absl::StatusOr<v1::Execution> Step(const Batch& batch, const WholeStep& step,
                                     const Budget& budget) {
    ATTND_ASSIGN(const std::shared_ptr<DealtBatch> dealt, Deal(batch, sharding.MaskedChunk(step)));
    const std::vector<size_t>& used = dealt->used;
    std::vector<ShardStep> parts(used.size());
    for (size_t i = 0; i < used.size(); ++i)
      ATTND_TRY(sharding.Cut(step, dealt->parts, used[i], parts[i]));
    ATTND_TRY(CheckFirst(step, *dealt, parts, budget));
    const std::vector<absl::Status> results = Together(used.size(), budget, [&](size_t i) {
      const Batch own(dealt, &dealt->parts[used[i]].batch);
      const auto ran = pools[used[i]].Step(own, parts[i].settings, parts[i].tensors, budget.Left());
      if (ran.ok()) *parts[i].result.mutable_execution() = *ran;
      return InShard(used[i], ran.status());
    });
    absl::Status status = Worst(results);
    if (status.ok()) return JoinShards(parts, step.tensors);
    if (IsCacheLost(status) || !step.tensors.k || !servers_pages()) return status;

    // The caller may resend a step that has its own write number, and an undo would prevent that.
    bool level = !IsInDoubt(status);
    for (size_t i = 0; level && i < used.size(); ++i) {
      if (results[i].ok())
        level = !step.request.has_order() && UndoOn(used[i], *dealt, step.request.layer());
    }
    if (level) return status;
    return WithNote(status,
                    "some shards may hold the step: truncate its sequences to their positions");
  }

  absl::StatusOr<std::unique_ptr<Carrier>> Connect(Transport transport, const Budget& budget) {
    std::vector<Channel> channels;
    for (const Pool& pool : pools) {
      ATTND_ASSIGN(Channel channel, pool.OpenChannel({.transport = transport}, budget.Left()));
      channels.push_back(std::move(channel));
    }
    return std::make_unique<ShardedCarrier>(sharding, pools, std::bind_front(&State::Deal, this),
                                            std::move(channels));
  }

  const OwningProcess origin;
  Sharding sharding;
  Batch last_batch;  // Of the steps on messages.
  std::atomic<bool> forked = false;
  std::mutex mutex;
  int64_t next_first = 0;
  std::shared_ptr<DealtBatch> last_dealt;
  std::map<uint64_t, Spread> sequences;
  // The leases are destroyed first, so that what they own needs no calls to free it.
  std::vector<Pool> pools;
  std::vector<Lease> leases;

 private:
  bool servers_pages() const { return sharding.spec.owner() == v1::PAGE_OWNER_SERVER; }

  absl::StatusOr<std::shared_ptr<DealtBatch>> Deal(const Batch& batch,
                                                   std::optional<int64_t> chunk) {
    ATTND_TRY(origin.Check());
    if (const std::lock_guard lock(mutex);
        last_dealt && last_dealt->whole == batch && last_dealt->masked_chunk == chunk) {
      return last_dealt;
    }
    std::vector<uint64_t> handles;
    for (const v1::StepSequence& sequence : batch->sequences()) {
      if (servers_pages()) handles.push_back(sequence.sequence());
    }
    ATTND_ASSIGN(const auto spreads, Find(handles));
    std::vector<int64_t> firsts;
    std::ranges::transform(spreads, std::back_inserter(firsts), &Spread::first);
    auto dealt = std::make_shared<DealtBatch>(
        DealtBatch{batch, chunk, sharding.Deal(*batch, firsts, chunk)});
    for (size_t shard = 0; shard < pools.size(); ++shard) {
      v1::StepBatch& own = dealt->parts[shard].batch;
      own.set_pool(pools[shard].handle());
      for (int i = 0; i < std::ssize(spreads); ++i)
        own.mutable_sequences(i)->set_sequence(spreads[i].handles[shard]);
      if (dealt->parts[shard].used) dealt->used.push_back(shard);
    }
    const std::lock_guard lock(mutex);
    return last_dealt = dealt;
  }

  absl::Status InShard(size_t shard, const absl::Status& status) const {
    if (status.ok() || IsInDoubt(status)) return status;
    return WithNote(status, "in the shard at " + pools[shard].address());
  }

  // An undo cannot restore pages that left a window, or share a copied page again. When sharded by
  // key range, one server may be full while another is not, so every server checks a group's first
  // step before any runs it.
  absl::Status CheckFirst(const WholeStep& step, DealtBatch& dealt,
                          std::span<const ShardStep> parts, const Budget& budget) {
    const v1::LayerGroup& group = GroupOf(sharding.spec, step.request.layer());
    if (const std::lock_guard lock(mutex);
        !sharding.by_keys() || parts.size() < 2 || !step.tensors.k || step.request.has_order() ||
        !(forked || group.has_window_left()) || dealt.checked.contains(&group)) {
      return absl::OkStatus();
    }
    ATTND_TRY(Worst(Together(parts.size(), budget, [&](size_t i) -> absl::Status {
      const size_t shard = dealt.used[i];
      const v1::StepBatch& batch = dealt.parts[shard].batch;
      const auto fits = [&](PartLimits tried) { return batch.sequences_size() <= tried.sequences; };
      ATTND_ASSIGN(const auto limits, leases[shard].client().connection()->LimitsFor(fits, budget));
      const auto send = [&](const auto&... part) -> absl::StatusOr<v1::StepResponse> {
        ATTND_TRY(pools[shard].Step(part..., budget.Left()).status());
        return v1::StepResponse();
      };
      GrownSequences unused;
      return InShard(shard, Announce({parts[i].settings, batch, parts[i].tensors},
                                     v1::STEP_PHASE_CHECK, limits, send, unused));
    })));
    const std::lock_guard lock(mutex);
    dealt.checked.insert(&group);
    return absl::OkStatus();
  }

  bool UndoOn(size_t shard, const DealtBatch& dealt, int64_t layer) const {
    GrownSequences grown;
    for (const v1::StepSequence& sequence : dealt.parts[shard].batch.sequences()) {
      if (AppendedBy(sequence) > 0) grown.emplace(sequence.sequence(), sequence.position());
    }
    return Undo(*leases[shard].client().connection(), WriteNumbers::OfProcess(), layer, grown);
  }
};

absl::StatusOr<ShardedPool> ShardedPool::ByHeads(std::span<const Client> servers,
                                                 const v1::PoolSpec& spec,
                                                 const CallOptions& options) {
  return State::Create(servers, {spec, std::ssize(servers)}, options);
}

absl::StatusOr<ShardedPool> ShardedPool::ByKeys(std::span<const Client> servers,
                                                const v1::PoolSpec& spec, int64_t range_tokens,
                                                const CallOptions& options) {
  if (range_tokens < 1 || range_tokens > kMostRangeTokens) {
    return Refuse("range_tokens is ", range_tokens, ", but must be 1 to ", kMostRangeTokens);
  }
  return State::Create(servers, {spec, std::ssize(servers), range_tokens}, options);
}

ShardedPool::ShardedPool(std::unique_ptr<State> state) : state_(std::move(state)) {}
ShardedPool::ShardedPool(ShardedPool&&) noexcept = default;
ShardedPool& ShardedPool::operator=(ShardedPool&&) noexcept = default;
ShardedPool::~ShardedPool() = default;

absl::StatusOr<v1::StepResponse> ShardedPool::Step(const v1::StepRequest& request,
                                                   const CallOptions& options) {
  if (request.has_batch()) state_->last_batch = std::make_shared<v1::StepBatch>(request.batch());
  if (request.has_fused() || UsesRegions(request)) {
    return absl::UnimplementedError("a sharded pool takes neither fused steps nor regions");
  }
  ATTND_ASSIGN(Tensors tensors, ViewsOf(request));
  v1::StepResponse response;
  ATTND_TRY(CheckTokens("q", tensors.q));
  const int64_t width = GroupOf(state_->sharding.spec, request.layer()).value_dim();
  if (tensors.q) AllocateOutputs(width, request.want_lse(), response, tensors);
  ATTND_ASSIGN(*response.mutable_execution(),
               Step(state_->last_batch, SettingsOf(request), tensors, options));
  return response;
}

absl::StatusOr<v1::Execution> ShardedPool::Step(const Batch& batch, const v1::StepRequest& settings,
                                                const Tensors& tensors,
                                                const CallOptions& options) const {
  if (batch == nullptr) return Refuse("batch is missing, and the pool has had none yet");
  return WithSafeOutputs(tensors, [&](const Tensors& safe) -> absl::StatusOr<v1::Execution> {
    const WholeStep step = {settings, *batch, safe};
    ATTND_TRY(state_->sharding.CheckStep(step));
    ATTND_TRY(CheckStepViews(settings, safe,
                             GroupOf(state_->sharding.spec, settings.layer()).value_dim()));
    return state_->Step(batch, step, Budget(options));
  });
}

absl::StatusOr<Channel> ShardedPool::OpenChannel(const ChannelOptions& wanted,
                                                 const CallOptions& options) const {
  ATTND_TRY(state_->origin.Check());
  const v1::PoolSpec& spec = state_->sharding.spec;
  const auto connect = [this, wanted, &spec](const Budget& budget) {
    if (wanted.gpu == TensorView::kHost) return state_->Connect(wanted.transport, budget);
    return RelayTo(OpenChannel({.transport = wanted.transport}, budget.Left()), wanted.gpu, spec,
                   budget);
  };
  return Channel::State::Open({*this, spec, 0, *SettingsOf(state_->leases[0].client()), connect},
                              wanted.gpu, options);
}

absl::StatusOr<std::vector<uint64_t>> ShardedPool::CreateSequences(
    int64_t count, const CallOptions& options) const {
  const Sharding& sharding = state_->sharding;
  return state_->Make(
      options, [&](size_t shard) { return shards()[shard].CreateSequences(count, options); },
      [&](size_t) { return sharding.by_keys() ? state_->next_first++ % sharding.shards : 0; });
}

absl::StatusOr<std::vector<uint64_t>> ShardedPool::Fork(Handles parents,
                                                        const CallOptions& options) const {
  ATTND_ASSIGN(const auto spreads, state_->Find(parents));
  state_->forked = true;
  return state_->Make(
      options,
      [&](size_t shard) { return shards()[shard].Fork(State::On(shard, spreads), options); },
      [&](size_t index) { return spreads[index].first; });
}

absl::Status ShardedPool::Truncate(Handles sequences, std::span<const int64_t> lengths,
                                   const CallOptions& options) const {
  if (sequences.size() != lengths.size()) {
    return Refuse("lengths has ", lengths.size(), " entries, but sequences has ", sequences.size());
  }
  // Each server sees only its own keys, so the client checks the lengths against the whole.
  const Budget budget(options);
  ATTND_ASSIGN(const auto states, Inspect(sequences, options));
  for (int i = 0; i < std::ssize(lengths); ++i) {
    if (lengths[i] < 0)
      return Refuse("lengths[", i, "] is ", lengths[i], ", but must be 0 or more");
    for (const int64_t held : states.sequences(i).lengths()) {
      if (held >= lengths[i]) continue;
      return absl::FailedPreconditionError(
          absl::StrCat("lengths[", i, "] is ", lengths[i], ", but a layer has ", held, " tokens"));
    }
  }
  const Sharding& sharding = state_->sharding;
  if (sharding.by_keys() &&
      std::ranges::any_of(sharding.spec.groups(), &v1::LayerGroup::has_window_left)) {
    // One shard may have freed keys that a length needs. Truncating forks first tests that safely.
    ATTND_ASSIGN(const auto trial, Fork(sequences, budget.Left()));
    const absl::Status status = state_->Cut(trial, lengths, budget.Left());
    Discard(trial);
    ATTND_TRY(status);
  }
  return state_->Cut(sequences, lengths, budget.Left());
}

absl::StatusOr<v1::InspectSequencesResponse> ShardedPool::Inspect(
    Handles sequences, const CallOptions& options) const {
  ATTND_ASSIGN(const auto spreads, state_->Find(sequences));
  std::vector<absl::StatusOr<v1::InspectSequencesResponse>> parts(shards().size());
  ATTND_TRY(state_->OnEach(options, [&](size_t shard) {
    return (parts[shard] = shards()[shard].Inspect(State::On(shard, spreads), options)).status();
  }));
  v1::InspectSequencesResponse whole;
  for (int i = 0; i < std::ssize(sequences); ++i) {
    std::vector<const v1::SequenceState*> states;
    states.reserve(parts.size());
    for (const auto& part : parts) states.push_back(&part->sequences(i));
    *whole.add_sequences() = state_->sharding.Join(states, spreads[i].first);
  }
  return whole;
}

absl::Status ShardedPool::Release(Handles sequences, const CallOptions& options) const {
  const auto spreads = state_->Take(sequences);
  return state_->OnEach(options, [&](size_t shard) {
    absl::Status status = shards()[shard].Release(State::On(shard, spreads), options);
    // Their handles are forgotten, so the caller could not try again.
    if (!status.ok()) shards()[shard].Discard(State::On(shard, spreads));
    return status;
  });
}

void ShardedPool::Discard(Handles sequences) const {
  const auto spreads = state_->Take(sequences);
  Together(shards().size(), {}, [&](size_t shard) {
    shards()[shard].Discard(State::On(shard, spreads));
    return absl::OkStatus();
  });
}

std::span<const Pool> ShardedPool::shards() const { return state_->pools; }

}  // namespace attnd::client
