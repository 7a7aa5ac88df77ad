#include "attnd/sharded_pool.h"

#include <algorithm>
#include <future>
#include <iterator>
#include <map>
#include <set>
#include <utility>

#include "attnd/sequence.h"
#include "attnd/step_stream.h"
#include "client/cpp/shard/sharding.h"
#include "client/cpp/split/parts.h"
#include "client/cpp/split/split_step.h"
#include "client/cpp/transport/connection.h"

namespace attnd::client {
namespace {

constexpr int64_t kMostRangeTokens = int64_t{1} << 30;

// Runs `call` for each of `count` shards at once, and waits for them all.
std::vector<absl::Status> Together(size_t count, absl::FunctionRef<absl::Status(size_t)> call) {
  std::vector<std::future<absl::Status>> others;
  for (size_t i = 1; i < count; ++i) others.push_back(std::async(std::launch::async, call, i));
  std::vector<absl::Status> results = {call(0)};
  for (std::future<absl::Status>& other : others) results.push_back(other.get());
  return results;
}

// Picks the error to report: a lost cache first, and then a call that may still take effect.
absl::Status Worst(const std::vector<absl::Status>& results) {
  return *std::ranges::max_element(results, {}, [](const absl::Status& status) {
    return IsCacheLost(status) ? 3 : IsInDoubt(status) ? 2 : status.ok() ? 0 : 1;
  });
}

}  // namespace

class ShardedPool::State {
 public:
  static absl::StatusOr<ShardedPool> Create(std::span<const Client> servers, Sharding sharding,
                                            const CallOptions& options) {
    if (absl::Status status = sharding.Check(); !status.ok()) return status;
    std::vector<absl::StatusOr<Lease>> leases(servers.size());
    std::vector<absl::StatusOr<Pool>> pools(servers.size());
    const Budget budget(options);
    absl::Status status = Worst(Together(servers.size(), [&](size_t shard) {
      leases[shard] = Lease::Open(servers[shard], absl::Seconds(60), options);
      if (!leases[shard].ok()) return leases[shard].status();
      pools[shard] = Pool::Create(*leases[shard], sharding.SpecOf(shard), budget.Left());
      return pools[shard].status();
    }));
    if (!status.ok()) return status;
    auto state = std::make_unique<State>();
    state->sharding_ = std::move(sharding);
    for (size_t shard = 0; shard < servers.size(); ++shard) {
      state->streams_.emplace_back(leases[shard]->client());
      state->pools_.push_back(*std::move(pools[shard]));
      state->leases_.push_back(*std::move(leases[shard]));
    }
    return ShardedPool(std::move(state));
  }

  std::span<const Pool> pools() const { return pools_; }

  absl::StatusOr<std::vector<uint64_t>> CreateSequences(int64_t count, const CallOptions& options) {
    return Make(
        [&](size_t shard) {
          return Sequence::Create(leases_[shard], pools_[shard], count, options);
        },
        [&](size_t) { return sharding_.by_keys() ? next_first_++ % sharding_.shards : 0; });
  }

  absl::StatusOr<std::vector<uint64_t>> Fork(Handles parents, const CallOptions& options) {
    if (absl::Status status = CheckKnown(parents); !status.ok()) return status;
    forked_ = true;
    return Make(
        [&](size_t shard) {
          return Sequence::ForkAll(leases_[shard], On(shard, parents), options);
        },
        [&](size_t index) { return sequences_.at(parents[index]).first; });
  }

  absl::StatusOr<v1::InspectSequencesResponse> Inspect(Handles handles,
                                                       const CallOptions& options) {
    if (absl::Status status = CheckKnown(handles); !status.ok()) return status;
    std::vector<absl::StatusOr<v1::InspectSequencesResponse>> parts(pools_.size());
    absl::Status status = Worst(Together(pools_.size(), [&](size_t shard) {
      parts[shard] = Sequence::InspectAll(leases_[shard].client(), On(shard, handles), options);
      return parts[shard].status();
    }));
    if (!status.ok()) return status;
    v1::InspectSequencesResponse whole;
    for (int i = 0; i < std::ssize(handles); ++i) {
      std::vector<const v1::SequenceState*> states;
      states.reserve(parts.size());
      for (const auto& part : parts) states.push_back(&part->sequences(i));
      *whole.add_sequences() = sharding_.Join(states, sequences_.at(handles[i]).first);
    }
    return whole;
  }

  absl::Status Truncate(Handles handles, std::span<const int64_t> lengths,
                        const CallOptions& options) {
    if (handles.size() != lengths.size()) {
      return Refuse("lengths has ", lengths.size(), " entries, but sequences has ", handles.size());
    }
    // Each server sees only its own keys, so the client checks the lengths against the whole.
    const Budget budget(options);
    const auto states = Inspect(handles, options);
    if (!states.ok()) return states.status();
    for (int i = 0; i < std::ssize(lengths); ++i) {
      if (lengths[i] < 0) {
        return Refuse("lengths[", i, "] is ", lengths[i], ", but must be 0 or more");
      }
      for (const int64_t held : states->sequences(i).lengths()) {
        if (held >= lengths[i]) continue;
        return absl::FailedPreconditionError(absl::StrCat(
            "lengths[", i, "] is ", lengths[i], ", but a layer has only ", held, " tokens"));
      }
    }
    if (sharding_.by_keys() &&
        std::ranges::any_of(sharding_.spec.groups(), &v1::LayerGroup::has_window_left)) {
      // One shard may have freed keys that a length needs. Truncating forks first tests that
      // safely.
      const auto trial = Fork(handles, budget.Left());
      if (!trial.ok()) return trial.status();
      absl::Status status = Cut(*trial, lengths, budget.Left());
      Release(*trial, kCleanupOptions).IgnoreError();
      if (!status.ok()) return status;
    }
    return Cut(handles, lengths, budget.Left());
  }

  absl::Status Release(Handles handles, const CallOptions& options) {
    std::vector<std::vector<Sequence>> parts(pools_.size());
    for (const uint64_t handle : handles) {
      auto entry = sequences_.extract(handle);
      for (size_t shard = 0; entry && shard < parts.size(); ++shard) {
        parts[shard].push_back(std::move(entry.mapped().parts[shard]));
      }
    }
    return Worst(Together(
        parts.size(), [&](size_t shard) { return Sequence::ReleaseAll(parts[shard], options); }));
  }

  absl::StatusOr<v1::StepResponse> Step(const v1::StepRequest& request,
                                        const CallOptions& options) {
    if (absl::Status status = Deal(request); !status.ok()) return status;
    std::vector<size_t> used;
    for (size_t shard = 0; shard < partition_.size(); ++shard) {
      if (partition_[shard].used) used.push_back(shard);
    }
    const Budget budget(options);
    if (absl::Status status = CheckFirst(request, used, budget); !status.ok()) return status;
    std::vector<v1::StepResponse> parts(used.size());
    const std::vector<absl::Status> results = Together(used.size(), [&](size_t index) {
      const size_t shard = used[index];
      v1::StepRequest part = sharding_.PartOf(request, partition_, shard);
      if (!streams_have_batch_) *part.mutable_batch() = partition_[shard].batch;
      absl::StatusOr<v1::StepResponse> response = streams_[shard].Step(part, budget.Left());
      if (response.ok()) parts[index].Swap(&*response);
      return InShard(shard, response.status());
    });
    streams_have_batch_ = true;
    absl::Status status = Worst(results);
    if (status.ok()) return sharding_.Join(request, std::move(parts));
    if (IsCacheLost(status) || !request.has_k() || !servers_pages()) return status;

    // The caller may resend a step that has its own write number, and an undo would prevent that.
    bool level = !IsInDoubt(status);
    for (size_t index = 0; level && index < used.size(); ++index) {
      if (results[index].ok()) level = !request.has_order() && UndoOn(used[index], request.layer());
    }
    if (level) return status;
    return WithNote(status,
                    "some shards may hold the step: truncate its sequences to their positions");
  }

 private:
  struct ShardedSequence {
    std::vector<Sequence> parts;  // By shard.
    int64_t first = 0;            // The shard of its first keys.
  };

  bool servers_pages() const { return sharding_.spec.owner() == v1::PAGE_OWNER_SERVER; }

  absl::Status CheckKnown(Handles handles) const {
    for (const uint64_t handle : handles) {
      if (sequences_.contains(handle)) continue;
      return absl::NotFoundError(absl::StrCat("cache lost: sequence ", handle,
                                              " was released, or is not of this sharded pool"));
    }
    return absl::OkStatus();
  }

  std::vector<uint64_t> On(size_t shard, Handles handles) const {
    std::vector<uint64_t> own;
    for (const uint64_t handle : handles) {
      own.push_back(sequences_.at(handle).parts[shard].handle());
    }
    return own;
  }

  absl::Status Cut(Handles handles, std::span<const int64_t> lengths,
                   const CallOptions& options) const {
    return Worst(Together(pools_.size(), [&](size_t shard) {
      std::vector<int64_t> own(lengths.size());
      for (size_t i = 0; i < own.size(); ++i) {
        own[i] = sharding_.LengthOn(shard, sequences_.at(handles[i]).first, lengths[i]);
      }
      return Sequence::TruncateAll(leases_[shard].client(), On(shard, handles), own, options);
    }));
  }

  // Creates sequences on every shard. If one shard fails, the others' sequences are released.
  absl::StatusOr<std::vector<uint64_t>> Make(
      absl::FunctionRef<absl::StatusOr<std::vector<Sequence>>(size_t)> make,
      absl::FunctionRef<int64_t(size_t)> first_of) {
    std::vector<absl::StatusOr<std::vector<Sequence>>> made(pools_.size());
    absl::Status status = Worst(
        Together(made.size(), [&](size_t shard) { return (made[shard] = make(shard)).status(); }));
    if (!status.ok()) return status;
    std::vector<uint64_t> handles;
    for (size_t index = 0; index < made[0]->size(); ++index) {
      ShardedSequence spread = {.first = first_of(index)};
      for (auto& part : made) spread.parts.push_back(std::move((*part)[index]));
      handles.push_back(spread.parts[0].handle());
      sequences_.emplace(handles.back(), std::move(spread));
    }
    return handles;
  }

  // Brings `partition_` up to date. It lasts for all layers of a batch.
  absl::Status Deal(const v1::StepRequest& request) {
    if (request.has_batch()) {
      batch_ = request.batch();
      partition_.clear();
      checked_.clear();
    }
    if (!batch_) return Refuse("batch is missing, and the pool has had none yet");
    if (absl::Status status = sharding_.CheckStep(request, *batch_); !status.ok()) return status;
    const std::optional<int64_t> chunk = sharding_.MaskedChunk(request);
    if (!partition_.empty() && chunk == masked_chunk_) return absl::OkStatus();

    std::vector<uint64_t> handles;
    for (const v1::StepSequence& sequence : batch_->sequences()) {
      if (servers_pages()) handles.push_back(sequence.sequence());
    }
    if (absl::Status status = CheckKnown(handles); !status.ok()) return status;
    std::vector<int64_t> firsts;
    std::ranges::transform(handles, std::back_inserter(firsts),
                           [&](uint64_t handle) { return sequences_.at(handle).first; });
    partition_ = sharding_.Deal(*batch_, firsts, chunk);
    for (size_t shard = 0; shard < partition_.size(); ++shard) {
      v1::StepBatch& batch = partition_[shard].batch;
      batch.set_pool(pools_[shard].handle());
      int index = 0;
      for (const uint64_t own : On(shard, handles)) {
        batch.mutable_sequences(index++)->set_sequence(own);
      }
    }
    masked_chunk_ = chunk;
    streams_have_batch_ = false;
    return absl::OkStatus();
  }

  absl::Status InShard(size_t shard, const absl::Status& status) const {
    if (status.ok() || IsInDoubt(status)) return status;
    return WithNote(status, "in the shard at " + leases_[shard].client().address());
  }

  // An undo cannot restore pages that left a window, or share a copied page again. When sharded by
  // key range, one server may be full while another is not, so every server checks a group's first
  // step before any runs it.
  absl::Status CheckFirst(const v1::StepRequest& request, const std::vector<size_t>& used,
                          const Budget& budget) {
    const v1::LayerGroup& group = GroupOf(sharding_.spec, request.layer());
    if (!sharding_.by_keys() || used.size() < 2 || !request.has_k() || request.has_order() ||
        !(forked_ || group.has_window_left()) || checked_.contains(&group)) {
      return absl::OkStatus();
    }
    streams_have_batch_ = false;
    absl::Status status = Worst(Together(used.size(), [&](size_t index) {
      const size_t shard = used[index];
      const v1::StepBatch& batch = partition_[shard].batch;
      const auto limits = leases_[shard].client().connection()->LimitsFor(
          [&](PartLimits tried) { return batch.sequences_size() <= tried.sequences; }, budget);
      if (!limits.ok()) return limits.status();
      const auto send = [&](const auto& part) { return streams_[shard].Step(part, budget.Left()); };
      GrownSequences unused;
      return InShard(shard, Announce({sharding_.PartOf(request, partition_, shard), batch},
                                     v1::STEP_PHASE_CHECK, *limits, send, unused));
    }));
    if (status.ok()) checked_.insert(&group);
    return status;
  }

  bool UndoOn(size_t shard, int64_t layer) const {
    GrownSequences grown;
    for (const v1::StepSequence& sequence : partition_[shard].batch.sequences()) {
      if (AppendedBy(sequence) > 0) grown.emplace(sequence.sequence(), sequence.position());
    }
    return Undo(*leases_[shard].client().connection(), layer, grown);
  }

  Sharding sharding_;
  int64_t next_first_ = 0;
  std::optional<v1::StepBatch> batch_;
  std::vector<ShardBatch> partition_;
  std::optional<int64_t> masked_chunk_;
  bool streams_have_batch_ = false;
  bool forked_ = false;
  std::set<const v1::LayerGroup*> checked_;  // For this batch.
  // The leases are destroyed first, so that what they own needs no calls to free it.
  std::map<uint64_t, ShardedSequence> sequences_;
  std::vector<Pool> pools_;
  std::vector<Lease> leases_;
  std::vector<StepStream> streams_;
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
  return state_->Step(request, options);
}

absl::StatusOr<std::vector<uint64_t>> ShardedPool::CreateSequences(int64_t count,
                                                                   const CallOptions& options) {
  return state_->CreateSequences(count, options);
}

absl::StatusOr<std::vector<uint64_t>> ShardedPool::Fork(Handles parents,
                                                        const CallOptions& options) {
  return state_->Fork(parents, options);
}

absl::Status ShardedPool::Truncate(Handles sequences, std::span<const int64_t> lengths,
                                   const CallOptions& options) {
  return state_->Truncate(sequences, lengths, options);
}

absl::StatusOr<v1::InspectSequencesResponse> ShardedPool::Inspect(Handles sequences,
                                                                  const CallOptions& options) {
  return state_->Inspect(sequences, options);
}

absl::Status ShardedPool::Release(Handles sequences, const CallOptions& options) {
  return state_->Release(sequences, options);
}

std::span<const Pool> ShardedPool::shards() const { return state_->pools(); }

}  // namespace attnd::client
