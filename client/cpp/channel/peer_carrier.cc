#include "client/cpp/channel/peer_carrier.h"

#include <algorithm>
#include <bit>

#include "client/cpp/base/cuda.h"
#include "client/cpp/split/parts.h"

namespace attnd::client {
namespace {

using dataplane::Flags;

// The largest layers that an area is made for ahead of a step.
constexpr int64_t kMostFromHost = int64_t{64} << 20;
constexpr int64_t kMostFromGpu = int64_t{1152} << 20;
// A recording's requests are all written before any is posted, so they must fit the mailbox.
constexpr size_t kMostRecordedBytes = 512 << 10;

// Stands for whichever stream replays a graph.
int graph_stream = 0;

absl::Status Failed() {
  return Tagged(ErrorTag::kReleased, absl::AbortedError("the step has failed"));
}

int64_t NewTokens(const v1::StepBatch& batch, const v1::PoolSpec& spec, int64_t layer) {
  int64_t tokens = 0;
  if (spec.owner() == v1::PAGE_OWNER_SERVER) {
    for (const v1::StepSequence& sequence : batch.sequences()) {
      tokens = Moved(tokens, AppendedBy(sequence));
    }
  }
  for (const v1::GroupTables& tables : batch.tables()) {
    const bool own = tables.group() >= 0 && tables.group() < spec.groups_size() &&
                     &spec.groups(static_cast<int>(tables.group())) == &GroupOf(spec, layer);
    if (own && tables.slots().shape_size() == 1) tokens = tables.slots().shape(0);
  }
  return tokens;
}

// Whether a layer's tensors would be staged just where the last one's were.
bool LieAlike(const StagedTensors& next, const StagedTensors& last) {
  for (size_t i = 0; i < kMembers.size(); ++i) {
    const TensorView& one = next.given.*kMembers[i];
    const TensorView& other = last.given.*kMembers[i];
    if (one.dtype != other.dtype || one.shape != other.shape || one.stream != other.stream ||
        next.homes[i] != last.homes[i] || (next.homes[i] != nullptr && one.data != other.data)) {
      return false;
    }
  }
  return true;
}

// Keeps a recorded layer's first rows, and gives the caller's own regions their present generation.
absl::Status Narrow(const Recording::Layer& recorded, int64_t sequences, int64_t queries,
                    int64_t tokens, v1::StepRequest& layer) {
  const v1::Tensor* const q = InputOf(layer, kQ);
  const int64_t most_queries = q == nullptr ? 0 : q->shape(0);
  const int64_t most_tokens = layer.has_k() ? layer.k().shape(0) : 0;
  if ((q != nullptr && (queries < 0 || queries > most_queries)) ||
      (layer.has_k() && (tokens < 0 || tokens > most_tokens))) {
    return Refuse("the batch has ", queries, " queries and ", tokens, " new tokens, but layer ",
                  layer.layer(), " was recorded with ", most_queries, " and ", most_tokens);
  }
  const auto cut = [&](size_t member, v1::RegionSlice& slice, int64_t rows, int64_t of) {
    slice.set_size(slice.size() / of * rows);
    if (const auto& home = recorded.homes[member]) {
      slice.set_generation(home->region.Slice(0, 0).generation());
    }
  };
  for (size_t i = 0; i < kInputs; ++i) {
    if (InputOf(layer, i) == nullptr || !InputOf(layer, i)->has_slice()) continue;
    v1::Tensor& input = MutableInputOf(layer, i);
    int64_t rows = i == kK || i == kV ? tokens : queries;
    if (i == kBias) rows = input.shape_size() == 4 ? std::max<int64_t>(sequences, 1) : INT64_MAX;
    rows = std::min(rows, input.shape(0));
    cut(i, *input.mutable_slice(), rows, input.shape(0));
    input.set_shape(0, rows);
  }
  v1::RegionUse& regions = *layer.mutable_regions();
  if (regions.has_out()) cut(kOut, *regions.mutable_out(), queries, most_queries);
  if (regions.has_lse()) cut(kLse, *regions.mutable_lse(), queries, most_queries);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<PeerCarrier>> PeerCarrier::Open(std::unique_ptr<Peer> peer, int gpu,
                                                               const v1::PoolSpec& spec,
                                                               const Budget& budget) {
  auto carrier = std::make_unique<PeerCarrier>(std::move(peer), gpu, spec);
  if (carrier->on_gpu()) {
    ATTND_ASSIGN(carrier->on_stream_, StreamFlags::Of(gpu, *carrier->flags_));
    carrier->copier_ = LayerCopier::For(gpu);
  }
  ATTND_TRY(carrier->Grow(1, budget));
  return carrier;
}

// The flags are released between steps, so that a graph that is replayed then cannot hang.
PeerCarrier::PeerCarrier(std::unique_ptr<Peer> peer, int gpu, const v1::PoolSpec& spec)
    : gpu_(gpu), spec_(spec), flags_(peer->flags()), peer_(std::move(peer)) {
  if (flags_ != nullptr) flags_->released = 1;
}

PeerCarrier::~PeerCarrier() {
  if (flags_ != nullptr) flags_->released = 1;
}

absl::Status PeerCarrier::Grow(int64_t bytes, const Budget& budget) {
  if (bytes <= area_.bytes) return absl::OkStatus();
  repeatable_.reset();
  ATTND_ASSIGN(Area larger, peer_->NewArea(AreaSizeFor(bytes), budget));
  in_use_.push_back(std::exchange(area_, std::move(larger)).memory);
  return absl::OkStatus();
}

absl::Status PeerCarrier::UseStream(void* stream) {
  if (stream_ && stream_ != stream) ATTND_TRY(cuda::SynchronizeAll(gpu_));
  stream_ = stream;
  return absl::OkStatus();
}

absl::Status PeerCarrier::Use(const decltype(StagedTensors::homes)& homes, const Budget& budget) {
  for (const std::shared_ptr<SharedMemory>& home : homes) {
    if (home == nullptr || std::ranges::count(homes_, home) > 0) continue;
    ATTND_TRY(home->region.Settle(budget.Left()));
    homes_.push_back(home);
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> PeerCarrier::Start(const Batch& batch, int64_t layer_bytes,
                                        const Budget& budget) {
  if (flags_ == nullptr) return peer_->Begin(batch, layer_bytes, budget);
  const bool strayed = !failed_ && flags_->state != Flags::kDone;
  if ((failed_ || strayed) && on_gpu()) {
    ATTND_TRY(cuda::SynchronizeAll(gpu_));
    stream_.reset();
  }
  if (failed_ || strayed) flags_->state = Flags::kDone;
  failed_ = false;
  if (strayed) {
    return absl::FailedPreconditionError(
        "a graph was replayed outside a step, so its outputs were wrong");
  }
  flags_->released = 0;
  absl::StatusOr<bool> begun = peer_->Begin(batch, layer_bytes, budget);
  if (!begun.value_or(false)) flags_->released = 1;
  return begun;
}

absl::StatusOr<bool> PeerCarrier::Begin(const Batch& batch, int64_t layer_bytes,
                                        const Budget& budget) {
  if (layer_bytes > (on_gpu() ? kMostFromGpu : kMostFromHost)) return false;
  const absl::Status grown = Grow(layer_bytes + std::ssize(kMembers) * kAlignment, budget);
  in_use_.clear();
  if (absl::IsResourceExhausted(grown)) return false;
  ATTND_TRY(grown);
  return Start(batch, layer_bytes, budget);
}

void PeerCarrier::Describe(const PostedLayer& layer, StagedTensors placed) {
  request_.set_tag(NextTag(request_.tag()));
  request_.set_on_stream(on_gpu());
  const bool plain = !layer.settings.has_fused() && !layer.settings.has_select();
  std::pair rules(layer.settings.options().SerializeAsString(), layer.settings.use_selection());
  if (plain && repeatable_ == rules && !layer.new_batch && LieAlike(placed, posted_)) {
    posted_.given = std::move(placed.given);
    return request_.set_repeat(layer.settings.layer());
  }
  repeatable_.reset();
  if (plain && peer_->repeats_layers() && recording_ == nullptr) repeatable_ = std::move(rules);
  posted_ = std::move(placed);
  Operands operands = posted_.Place(area_.memory.get(), area_.region, gpu_);
  v1::StepRequest& wire = *request_.mutable_layer() = layer.settings;
  if (layer.new_batch) *wire.mutable_batch() = *layer.batch;
  for (size_t i = 0; i < kInputs; ++i) {
    if (auto& input = operands.inputs[i]) MutableInputOf(wire, i) = std::move(input->header);
  }
  *wire.mutable_regions() = std::move(operands.regions);
  wire.set_want_lse(static_cast<bool>(layer.tensors.lse));
}

absl::Status PeerCarrier::HandOver(const PostedLayer& layer, const Budget& budget,
                                   bool stream_waits) {
  StagedTensors staged(layer.tensors, peer_->shared_gpu(), peer_->sharing());
  void* const stream = PlaceOf(layer.tensors).stream;
  if (on_gpu()) {
    ATTND_ASSIGN(const bool capturing, cuda::IsCapturing(gpu_, stream));
    if (capturing != (recording_ != nullptr)) {
      return absl::FailedPreconditionError(
          capturing ? "a graph is being captured, but no recording has begun"
                    : "a recording has begun, but no graph is being captured");
    }
  }
  if (recording_ == nullptr) {
    if (flags_ != nullptr && flags_->released != 0) return Failed();
    ATTND_TRY(Grow(staged.wanted, budget));
    ATTND_TRY(Use(staged.homes, budget));
    if (on_gpu()) ATTND_TRY(UseStream(stream));
  } else if (staged.wanted > area_.bytes) {
    return Refuse("the layer's tensors have ", staged.wanted,
                  " bytes, but the channel has room for ", area_.bytes,
                  ": give the recording their size, or run such a step first");
  }
  Describe(layer, std::move(staged));
  for (const auto member : kMembers) {
    char* const given = (posted_.given.*member).data;
    if (given != (posted_.staged.*member).data &&
        std::cmp_less(
            std::bit_cast<uintptr_t>(given) - std::bit_cast<uintptr_t>(area_.memory.get()),
            area_.bytes)) {
      return Refuse("a layer has some of the views that Place gave, but must have all or none");
    }
  }
  const int64_t width = layer.tensors.out ? layer.tensors.out.shape.back() : 0;
  if (recording_ == nullptr) {
    ATTND_TRY(peer_->Describe(request_, width, budget));
  } else {
    recording_->layers.push_back({request_, width, posted_.homes});
    recording_->layer_bytes = std::max(recording_->layer_bytes, posted_.wanted);
  }
  ATTND_TRY(copier_.Copy(posted_.given, posted_.staged, std::span(kMembers).first(kInputs)));
  return on_gpu() ? on_stream_.Enqueue(stream, request_.tag(), stream_waits)
                  : peer_->Post(request_, posted_.input_bytes, budget);
}

absl::Status PeerCarrier::TakeOutputs() const {
  return copier_.Copy(posted_.staged, posted_.given, std::span(kMembers).subspan(kInputs));
}

absl::Status PeerCarrier::Wait(const Budget& budget) {
  if (on_gpu()) {
    ATTND_TRY(on_stream_.Enqueue(PlaceOf(posted_.given).stream, 0, /*waits=*/true));
  } else {
    ATTND_ASSIGN(const bool done, peer_->Await(budget));
    if (!done) return Failed();
  }
  return TakeOutputs();
}

absl::Status PeerCarrier::Run(const PostedLayer& layer, const Budget& budget) {
  ATTND_TRY(HandOver(layer, budget, /*stream_waits=*/true));
  return on_gpu() ? TakeOutputs() : Wait(budget);
}

absl::StatusOr<v1::Execution> PeerCarrier::End(bool commit, const Budget& budget) {
  if (!commit && flags_ != nullptr) flags_->released = 1;
  absl::StatusOr<v1::Execution> ended = peer_->End(commit, budget);
  if (flags_ != nullptr) flags_->released = 1;
  failed_ = !commit || !ended.ok();
  for (const std::shared_ptr<SharedMemory>& home : std::exchange(homes_, {})) {
    if (broken()) ++peer_->sharing()->server()->regions().Find(home->region.handle())->wanted;
  }
  posted_.homes = {};
  repeatable_.reset();
  in_use_.clear();
  return ended;
}

absl::StatusOr<std::shared_ptr<void>> PeerCarrier::Place(Tensors& tensors, const Budget& budget) {
  StagedTensors placed(tensors, gpu_, nullptr);
  ATTND_TRY(Grow(placed.wanted, budget));
  in_use_.clear();
  placed.Place(area_.memory.get(), area_.region, gpu_);
  tensors = placed.staged;
  return area_.memory;
}

absl::Status PeerCarrier::BeginRecording(int64_t layer_bytes, const Budget& budget) {
  ATTND_TRY(Grow(layer_bytes + std::ssize(kMembers) * kAlignment, budget));
  in_use_.clear();
  recording_ = std::make_shared<Recording>(Recording{.area = area_, .flags = flags_});
  return absl::OkStatus();
}

absl::Status PeerCarrier::BeginReplay(const Batch& batch,
                                      const std::shared_ptr<const Recording>& recording,
                                      const Budget& budget) {
  if (recording->flags != flags_) {
    return absl::FailedPreconditionError(
        "the recording is of another channel, or its connection has broken since: capture again");
  }
  int64_t queries = 0;
  for (const v1::StepSequence& each : batch->sequences()) queries = Moved(queries, each.queries());
  homes_.clear();
  std::vector<v1::ChannelRequest> requests;
  requests.reserve(recording->layers.size());
  size_t bytes = 0;
  for (const Recording::Layer& recorded : recording->layers) {
    ATTND_TRY(Use(recorded.homes, budget));
    v1::StepRequest& layer = *requests.emplace_back(recorded.request).mutable_layer();
    ATTND_TRY(Narrow(recorded, batch->sequences_size(), queries,
                     NewTokens(*batch, spec_, layer.layer()), layer));
    bytes += requests.back().ByteSizeLong() + sizeof(uint32_t);
  }
  if (bytes > kMostRecordedBytes) {
    return Refuse("the recording's layers take ", bytes, " bytes, but may take ",
                  kMostRecordedBytes);
  }
  ATTND_ASSIGN(const bool begun, Start(batch, recording->layer_bytes, budget));
  if (!begun) return absl::ResourceExhaustedError("the batch is too large for one message");
  in_use_.push_back(recording);
  absl::Status described = UseStream(&graph_stream);
  for (size_t i = 0; described.ok() && i < requests.size(); ++i) {
    described = peer_->Describe(requests[i], recording->layers[i].width, budget);
  }
  if (!described.ok()) End(false, Budget(kCleanupOptions)).IgnoreError();
  return described;
}

}  // namespace attnd::client
