// Interleaves calls on the sequences of one pool, and compares the store with a plain model. A step
// stays open, as if on a device, until the input ends it. Each token is one number, its stamp,
// which is its key or its key's scale.
#include <list>
#include <map>
#include <random>
#include <set>

#include <fuzzer/FuzzedDataProvider.h>

#include "server/rpc/convert/batch_requests.h"
#include "server/store/kv/sequences.h"
#include "tests/fuzz/device.h"
#include "tests/fuzz/target.h"

namespace attnd::fuzz {
namespace {

using store::Handle;

constexpr size_t kMostSequences = 24;
constexpr int kMostOperations = 200;

struct Model {
  std::vector<std::vector<float>> stamps;  // For each layer.
  uint64_t number = 0;                     // Of its last write.
};

// A call that has lined up for its sequences.
struct Call {
  store::Selection selection;
  std::unique_ptr<engine::PlacedBatch> placed;
  std::function<absl::Status(Call&)> work;
  bool has_turn = false;
  store::StepSpec spec;
  Problem problem;
  Tensors tensors;
  std::unique_ptr<store::SequenceLock> held;
  std::unique_ptr<store::Step> step;  // While it is open.
};

class Session {
 public:
  Session(store::Store& store, store::Identity& caller, std::string_view input)
      : store_(store),
        caller_(caller),
        input_(reinterpret_cast<const uint8_t*>(input.data()), input.size()),
        leases_{OpenLease(), OpenLease()},
        pool_(store.pools().Find(caller, CreatePool()).value().pool) {}

  // Returns whether a step was committed.
  bool Play() {
    Create();
    for (int i = 0; i < kMostOperations && input_.remaining_bytes() > 0; ++i) {
      Operate();
      Advance();
      if (calls_.empty()) CheckAtRest();
    }
    while (!calls_.empty()) {
      EndStep();
      Advance();
    }
    caller_.bytes.set_limit(store::Quota::kUnlimited);
    store_.pools().ReleaseSequences(caller_, handles_);
    Require(CheckAtRest() == 0, "all pages are free in the end");
    for (const Handle lease : leases_) store_.leases().Close(caller_, lease);
    return committed_;
  }

 private:
  int Upto(int most) { return input_.ConsumeIntegralInRange(0, most); }
  bool Seldom() { return Upto(7) == 7; }
  // Mostly the right value.
  int64_t Near(int64_t right) {
    return Seldom() ? std::max<int64_t>(right + Upto(6) - 4, 0) : right;
  }

  Handle OpenLease() { return store_.leases().Open(caller_, std::chrono::hours(1)).value(); }
  store::Request Name(std::string_view method) {
    return {caller_, leases_[Upto(1)], Seldom() ? uint64_t{1} + Upto(1) : 0, method};
  }

  Handle CreatePool() {
    store::PoolSpec spec{.server_pages = true};
    spec.groups.resize(1 + Upto(1));
    int32_t layers = 0;
    for (store::GroupSpec& group : spec.groups) {
      for (int count = 1 + Upto(1); count > 0; --count) group.layers.push_back(layers++);
      group.v_in_k = true;
      if (Upto(2) == 2) {
        group.dtype = DType::kInt8;
        group.scaling = Scaling::kByToken;
      }
      group.page_size = 1 + Upto(3);
      group.pages = 24 - Upto(23);
      if (Upto(1) == 0) continue;
      group.window_left = Upto(5);
      group.rewind_tokens = Upto(2);
    }
    return store_.pools().Create({caller_, leases_[0]}, spec).value();
  }

  void Operate() {
    const int choice = Upto(31);
    if (choice < 12) return BeginStep();
    if (choice < 22) return EndStep();
    if (choice < 25) return Fork();
    if (choice < 28) return Truncate();
    if (choice < 29) return Create();
    if (choice < 30) return store_.pools().ReleaseSequences(caller_, Choose());
    if (choice < 31) {
      return caller_.bytes.set_limit(Upto(1) == 0 ? store::Quota::kUnlimited
                                                  : caller_.bytes.used() + 8 * Upto(255));
    }
    if (Upto(15) == 15) return store_.pools().Delete(caller_, pool_->handle);
    store_.leases().Close(caller_, std::exchange(leases_[1], OpenLease()));
  }

  // One to three different sequences, which seldom have been released.
  std::vector<Handle> Choose() {
    const bool any = Seldom();
    std::vector<Handle> left;
    for (const auto& sequence : sequences_) {
      if (any || !sequence->released) left.push_back(sequence->handle);
    }
    std::vector<Handle> chosen;
    for (int count = 1 + Upto(2); count > 0 && !left.empty(); --count) {
      chosen.push_back(std::exchange(left[Upto(std::ssize(left) - 1)], left.back()));
      left.pop_back();
    }
    return chosen;
  }

  uint64_t NextNumber() { return std::max<int64_t>(Near(++last_number_), 1); }

  // All that a refused call must leave as it is.
  std::vector<int64_t> Snapshot() const {
    const store::PoolUse use = store::UseOf(*pool_);
    std::vector<int64_t> all = use.free_pages;
    all.insert(all.end(), {use.sequences, pool_->charge.amount()});
    for (const auto& sequence : sequences_) {
      all.push_back(static_cast<int64_t>(sequence->last.number));
      all.insert(all.end(), sequence->lengths.begin(), sequence->lengths.end());
      for (const store::Table& table : sequence->tables) {
        all.insert(all.end(), {table.freed, table.end()});
        all.insert(all.end(), table.pages.begin(), table.pages.end());
      }
    }
    return all;
  }

  bool Attempt(const std::function<absl::Status()>& work) {
    const std::vector<int64_t> before = Snapshot();
    const absl::Status status = work();
    Require(status.ok() || Snapshot() == before, "a refused call changes nothing",
            status.ToString());
    return status.ok();
  }

  // Returns the pages in use.
  size_t CheckAtRest() {
    const store::PoolUse use = store::UseOf(*pool_);
    std::vector<std::set<int32_t>> held(use.free_pages.size());
    int64_t live = 0;
    for (const auto& sequence : sequences_) {
      if (sequence->released) continue;
      ++live;
      const Model& model = models_.at(sequence->handle);
      for (const store::Layer& layer : pool_->layout.layers) {
        Require(sequence->lengths[layer.index] == std::ssize(model.stamps[layer.index]),
                "lengths are the model's");
        const std::vector<int32_t>& pages = sequence->tables[layer.group].pages;
        held[layer.group].insert(pages.begin(), pages.end());
      }
    }
    Require(use.sequences == live, "the pool counts its sequences");
    size_t used = 0;
    for (size_t group = 0; group < held.size(); ++group) {
      Require(std::ssize(held[group]) + use.free_pages[group] == pool_->spec.groups[group].pages,
              "each page is free or held");
      used += held[group].size();
    }
    return used;
  }

  void LineUp(std::unique_ptr<Call> call) {
    call->held = std::make_unique<store::SequenceLock>(call->selection);
    const auto now = call->held->Enter(std::nullopt, [&turn = call->has_turn] { turn = true; });
    if (!now.ok()) return;
    call->has_turn = *now;
    calls_.push_back(std::move(call));
  }

  void InTurn(const std::vector<Handle>& handles, std::function<absl::Status(Call&)> work) {
    if (handles.empty()) return;
    auto found = store_.pools().FindSequences(caller_, "sequences", handles);
    if (!found.ok()) return;
    auto call = std::make_unique<Call>();
    call->selection = *std::move(found);
    call->work = std::move(work);
    LineUp(std::move(call));
  }

  // Runs the calls whose turn has come. A call only ever lets later ones go on.
  void Advance() {
    for (auto next = calls_.begin(); next != calls_.end();) {
      Call& call = **next;
      if (call.has_turn && call.step == nullptr) Attempt([&] { return call.work(call); });
      next = call.has_turn && call.step == nullptr ? calls_.erase(next) : std::next(next);
    }
    Require(calls_.empty() || calls_.front()->step != nullptr, "the oldest call has its turn");
  }

  absl::Status Add(const store::Request& name, const store::Sequences& made, store::Lineage lineage,
                   const std::vector<Model>& models) {
    ATTND_ASSIGN(const std::vector<Handle> handles,
                 store_.pools().AddSequences(name, made, lineage));
    if (models_.contains(handles.front())) return absl::AlreadyExistsError("it is a retry");
    for (size_t i = 0; i < made.size(); ++i) {
      sequences_.push_back(made[i]);
      handles_.push_back(handles[i]);
      models_[handles[i]].stamps = models[i].stamps;
    }
    return absl::OkStatus();
  }

  void Create() {
    if (sequences_.size() >= kMostSequences) return;
    const std::vector models(1 + Upto(2),
                             Model{std::vector<std::vector<float>>(pool_->layout.layers.size())});
    Attempt([&] {
      ATTND_ASSIGN(const store::Sequences made, store::MakeSequences(pool_, std::ssize(models)));
      return Add(Name("Create"), made, store::Lineage::kRoot, models);
    });
  }

  void Fork() {
    if (sequences_.size() >= kMostSequences) return;
    std::vector<Handle> parents = Choose();
    if (!parents.empty() && Seldom()) parents.push_back(parents.front());
    InTurn(parents, [this, parents, name = Name("Fork")](Call& call) {
      std::vector<Model> models(parents.size());
      for (size_t i = 0; i < parents.size(); ++i) models[i] = models_.at(parents[i]);
      ATTND_ASSIGN(const store::Sequences children, store::Fork(*call.held));
      return Add(name, children, store::Lineage::kFork, models);
    });
  }

  void Truncate() {
    const std::vector<Handle> handles = Choose();
    std::vector<int64_t> lengths(handles.size());
    for (size_t i = 0; i < handles.size(); ++i) {
      const auto& stamps = models_.at(handles[i]).stamps;
      const size_t least = std::ranges::min(stamps, {}, &std::vector<float>::size).size();
      lengths[i] = Near(std::max(static_cast<int>(least) - Upto(4), 0));
    }
    InTurn(handles, [this, handles, lengths, number = NextNumber()](Call& call) {
      ATTND_TRY(store::Truncate(*call.held, lengths, number));
      for (size_t i = 0; i < handles.size(); ++i) {
        Model& model = models_.at(handles[i]);
        Require(number >= std::exchange(model.number, number), "a late truncate is refused");
        for (std::vector<float>& layer : model.stamps) {
          Require(lengths[i] <= std::ssize(layer), "a truncate adds nothing");
          layer.resize(lengths[i]);
        }
      }
      return absl::OkStatus();
    });
  }

  v1::StepBatch DescribeBatch(const store::StepSpec& spec) {
    v1::StepBatch batch;
    batch.set_pool(pool_->handle);
    for (const Handle handle : Choose()) {
      v1::StepSequence& each = *batch.add_sequences();
      each.set_sequence(handle);
      each.set_position(Near(std::ssize(models_.at(handle).stamps[spec.layer->index])));
      each.set_queries(Near(1 + Upto(3)));
      each.set_appended(Near(spec.appends ? each.queries() : 0));
      if (Seldom()) each.set_query_position(Near(each.position()));
      if (!Seldom()) continue;
      const int keys = Upto(static_cast<int>(each.position()));
      v1::Tensor& mask = *each.mutable_mask();
      mask.set_dtype(v1::DATA_TYPE_BOOL);
      mask.add_shape(each.queries());
      mask.add_shape(keys);
      mask.mutable_data()->resize(each.queries() * keys, 1);
    }
    return batch;
  }

  void BeginStep() {
    auto call = std::make_unique<Call>();
    store::StepSpec& spec = call->spec;
    spec.layer = &pool_->layout.layers[Upto(std::ssize(pool_->layout.layers) - 1)];
    spec.appends = !Seldom();
    spec.attends = !spec.appends || !Seldom();
    spec.order.number = NextNumber();
    // As on a stream, the last batch may serve again.
    if (Upto(2) == 2) call->placed = std::move(kept_);
    if (call->placed == nullptr) {
      v1::StepBatch wire = DescribeBatch(spec);
      rpc::Operands operands(store_, caller_);
      auto placed = rpc::ReadBatch(wire, store_, operands);
      if (!placed.ok()) return;
      call->placed = *std::move(placed);
    }
    call->selection = call->placed->batch.selection;
    call->problem.rules.causal = true;
    store::DescribeLayer(pool_->spec, *spec.layer, call->problem);
    if (spec.attends) call->problem.sequences = call->placed->batch.sequences;
    call->work = [](Call& self) {
      auto step = std::make_unique<store::Step>(*self.held, self.placed->batch, self.spec);
      ATTND_TRY(step->Reserve(self.problem.rules, self.tensors));
      store::PointIntoTable(self.placed->batch, self.spec.layer->group, self.problem.sequences);
      self.step = std::move(step);
      return absl::OkStatus();
    };
    LineUp(std::move(call));
  }

  // Stores a sequence's new tokens as a device would, and adds them to `model`.
  void Write(const Call& call, store::Append append, int64_t first_row, Model& model) {
    std::vector<float>& stamps = model.stamps[call.spec.layer->index];
    const uint64_t number = call.spec.order.number;
    const bool has_tokens = call.spec.appends && append.count > 0;
    const bool writes = has_tokens && number != model.number;
    Require(!has_tokens || number >= model.number, "a late step is refused");
    Require(writes ? append.position == std::ssize(stamps) : append.end() <= std::ssize(stamps),
            "a gap is refused");
    for (int64_t row = first_row; row < first_row + append.count; ++row) {
      const int64_t slot = call.tensors.slots.empty() ? -1 : call.tensors.slots[row].index;
      Require((slot >= 0) == writes, "only a new write has slots");
      if (writes) StampsOf(call)[slot] = stamps.emplace_back(++last_stamp_);
    }
    if (writes) model.number = number;
  }

  // Reads what a sequence's queries see, as a device would.
  static void Read(const Call& call, size_t index, const Model& model) {
    const Sequence& sequence = call.problem.sequences[index];
    if (sequence.queries == 0) return;
    const int64_t page_size = call.problem.page_size;
    const int64_t window = call.problem.rules.window_left.value_or(kMaxTokens);
    const int64_t end = std::min<int64_t>(sequence.query_position + sequence.queries,
                                          call.placed->batch.appends[index].end());
    for (int64_t token = std::max<int64_t>(sequence.query_position - window, 0); token < end;
         ++token) {
      const int64_t key = token - sequence.key_position;
      Require(key >= 0 && key < sequence.keys, "a step is lent every key that it sees");
      const int64_t page = call.tensors.pages->at(sequence.first_page + key / page_size);
      Require(StampsOf(call)[page * page_size + key % page_size] ==
                  model.stamps[call.spec.layer->index][token],
              "a key is what was appended");
    }
  }

  static float* StampsOf(const Call& call) {
    const CacheLayer& cache = call.tensors.caches[0];
    return call.problem.quantized ? cache.k_scales : static_cast<float*>(cache.k);
  }

  // Runs an open step, and then commits it, or undoes it as if the device had failed.
  void EndStep() {
    if (calls_.empty()) return;
    auto chosen = std::next(calls_.begin(), Upto(std::ssize(calls_) - 1));
    if ((*chosen)->step == nullptr) chosen = calls_.begin();
    Call& call = **chosen;
    const bool commits = !Seldom();
    Require(call.step->CopySharedPages().ok(), "shared pages are copied");
    int64_t row = 0;
    for (size_t i = 0; i < call.selection.sequences.size(); ++i) {
      Model& model = models_.at(call.selection.sequences[i]->handle);
      Model after = model;
      const store::Append append = call.placed->batch.appends[i];
      Write(call, append, std::exchange(row, row + append.count), after);
      if (call.spec.attends) Read(call, i, after);
      if (commits) model = std::move(after);
    }
    if (commits) call.step->Commit();
    committed_ |= commits;
    call.step = nullptr;
    kept_ = std::move(call.placed);
    calls_.erase(chosen);
  }

  store::Store& store_;
  store::Identity& caller_;
  FuzzedDataProvider input_;
  std::array<Handle, 2> leases_;  // The pool's, and one that comes and goes.
  const std::shared_ptr<store::Pool> pool_;
  store::Sequences sequences_;   // All that there have been.
  std::vector<Handle> handles_;  // Theirs.
  std::map<Handle, Model> models_;
  std::list<std::unique_ptr<Call>> calls_;  // In order of arrival.
  std::unique_ptr<engine::PlacedBatch> kept_;
  int64_t last_number_ = 0;
  float last_stamp_ = 0;
  bool committed_ = false;
};

store::Store& OpenStore() {
  constexpr int64_t kBytes = 1 << 30;
  auto& store = *new store::Store(kBytes, kBytes);
  const Backend cpu = OpenCpu();
  store.quotas().AddDevice(cpu.device, cpu.runtime, {kBytes, kBytes});
  return store;
}

}  // namespace

// Most choices that random bytes make are good ones.
std::vector<std::string> Seeds() {
  std::mt19937 random;
  std::vector<std::string> seeds(8, std::string(600, 0));
  for (std::string& seed : seeds) std::ranges::generate(seed, std::ref(random));
  return seeds;
}

bool Run(std::string_view input) {
  static store::Store& store = OpenStore();
  store::Identity& caller = store.quotas().IdentityNamed("");
  const bool committed = Session(store, caller, input).Play();
  RequireEmpty(store, caller);
  return committed;
}

}  // namespace attnd::fuzz
