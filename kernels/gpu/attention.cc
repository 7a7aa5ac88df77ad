#include "kernels/gpu/attention.h"

#include <algorithm>

#include "kernels/api/rules/lists.h"
#include "kernels/base/status_macros.h"
#include "kernels/gpu/kernels/merge.h"

namespace attnd::gpu {
namespace {

// `resident` counts one domain's blocks. Every block does a slice of steps unless the plan runs
// out. There are spare ones, which end at once, so that no multiprocessor runs out of blocks before
// the plan ends.
uint32_t BlocksForSlices(const Plan& plan, const Piece& piece, int64_t resident,
                         int64_t slice_steps) {
  int64_t most = 0;
  for (uint32_t domain = 0; domain < piece.domains.count; ++domain) {
    const std::span<const WorkItem> items = piece.Of(plan.domains, domain);
    int64_t steps = 0;
    for (const WorkItem& item : items) steps += StepsOf(item, plan.tiling.keys);
    const int64_t waves = CeilDiv(steps, slice_steps * resident);
    const bool one_is_plenty = steps * 4 <= slice_steps * resident * 3;
    most = std::max(most, std::min(std::ssize(items), resident * (one_is_plenty ? 1 : waves + 1)));
  }
  return most * plan.domains.size();
}

}  // namespace

Attention::Attention(const Call& call, const Problem& problem, const Tensors& tensors,
                     std::span<const Pass> passes)
    : gpu_(call.gpu),
      context_(call.context),
      tables_(call.tables),
      problem_(problem),
      tensors_(tensors),
      passes_(passes),
      stop_(call.stop),
      piece_(call.piece),
      staging_(call, problem, tensors,
               std::ranges::all_of(passes, &Kernel::for_decode, &Pass::kernel)),
      arguments_(staging_.arguments()) {}

absl::Status Attention::StageLists(const KeyLists& shape) {
  lists_ = {.shape = shape,
            .indices = tensors_.indices,
            .count = problem_.query_rows() * shape.heads,
            .bad = new (context_.report()) BadEntry{.query_row = -1}};
  if (tensors_.indices_memory == Memory::kHost) {
    ATTND_ASSIGN(void* indices, context_.Upload(tensors_.indices, bytes().indices, stop_));
    lists_.indices = static_cast<int32_t*>(indices);
  }
  std::vector<int32_t> sequence_of_row;
  int32_t longest = 0;
  for (int32_t index = 0; index < std::ssize(problem_.sequences); ++index) {
    const Sequence& sequence = problem_.sequences[index];
    if (sequence.queries == 0) continue;
    sequence_of_row.insert(sequence_of_row.end(), sequence.queries, index);
    longest = std::max(
        longest, MostListed(shape, arguments_.visibility.KeysOf(sequence, 0, sequence.queries)));
  }
  ATTND_TRY(tables_.Get<int32_t>(sequence_of_row, lists_.sequence_of_row));
  const int32_t pitch = RoundUp(longest, ResolvedLists::kPadding);
  ATTND_ASSIGN(void* memory,
               context_.Allocate(lists_.count * (pitch + 1) * int64_t{sizeof(int32_t)}));
  const auto* keys = static_cast<int32_t*>(memory);
  arguments_.lists = {keys, keys + lists_.count * pitch, shape.heads, pitch};
  return absl::OkStatus();
}

absl::Status Attention::Prepare() {
  ATTND_ASSIGN(arguments_.out, staging_.StageOutput(tensors_.out, bytes().out));
  ATTND_ASSIGN(void* lse, staging_.StageOutput(tensors_.lse, bytes().lse));
  arguments_.lse = static_cast<float*>(lse);
  ATTND_TRY(staging_.Prepare());
  if (problem_.lists && bytes().indices > 0) ATTND_TRY(StageLists(*problem_.lists));
  for (const Pass& pass : passes_) {
    if (pass.plan->size() == 0) continue;
    ATTND_ASSIGN(Launch launch, PrepareLaunch(pass));
    launches_.push_back(std::move(launch));
  }
  return absl::OkStatus();
}

absl::StatusOr<Attention::Launch> Attention::PrepareLaunch(const Pass& pass) {
  const Plan& plan = *pass.plan;
  const KernelSpec& spec = static_cast<const DeviceKernel*>(pass.kernel)->spec();
  Launch launch{&spec, &plan, arguments_};
  Arguments& arguments = launch.arguments;
  ATTND_TRY(tables_.Get(std::span(plan.members), arguments.members));
  arguments.cancellable = !context_.high_priority();
  ATTND_ASSIGN(arguments.tickets, context_.TakeTickets());
  if (spec.slice_steps > 0) context_.UseTickets();
  if (plan.partials > 0) {
    const int64_t rows = int64_t{plan.partials} * plan.partial_rows;
    ATTND_ASSIGN(void* states, context_.Allocate(rows * int64_t{sizeof(float2)}));
    ATTND_ASSIGN(void* outputs,
                 context_.Allocate(rows * PartialPitch(arguments) * int64_t{sizeof(float)}));
    arguments.partials = {static_cast<float2*>(states), static_cast<float*>(outputs),
                          plan.partial_rows};
    ATTND_TRY(tables_.Get(std::span(plan.merges), launch.merges));
  }
  if (const int64_t bytes = spec.packed_bytes == nullptr ? 0 : spec.packed_bytes(problem_)) {
    ATTND_TRY(MakeRoomToPack(plan, bytes, arguments.packed));
  }
  ATTND_TRY(PrepareGrids(launch));
  return launch;
}

std::vector<Piece> Attention::Cut(const KernelSpec& spec, const Plan& plan) const {
  constexpr int32_t kLeastDim = 64;  // Kernels pad smaller heads.
  const double pair_seconds =
      2.0 * (std::max(problem_.key_dim, kLeastDim) + std::max(problem_.value_dim, kLeastDim)) /
      gpu_.flops_per_second;
  const Tiling& tiling = plan.tiling;
  const PieceRules rules{spec.ignores_items ? Seconds() : piece_,
                         int64_t{gpu_.multiprocessors} * tiling.items_per_worker};
  return CutIntoPieces(plan.domains, rules, [&](const WorkItem& item) {
    return Seconds(pair_seconds * RoundUp(item.rows(), tiling.row_step) * tiling.keys *
                   StepsOf(item, tiling.keys));
  });
}

absl::Status Attention::PrepareGrids(Launch& launch) {
  const KernelSpec& spec = *launch.spec;
  const Plan& plan = *launch.plan;
  const std::vector<Piece> pieces = Cut(spec, plan);
  ATTND_TRY(tables_.Get(plan.domains, pieces, launch.arguments.items));
  // Persistent blocks count tickets up, so each piece has its own. It is short, and left to end.
  uint32_t* own_tickets = nullptr;
  if (spec.slice_steps > 0 && pieces.size() > 1) {
    const std::vector<uint32_t> zeros(pieces.size() * kMaxDomains);
    ATTND_ASSIGN(void* uploaded,
                 context_.Upload(zeros.data(), std::span(zeros).size_bytes(), stop_));
    own_tickets = static_cast<uint32_t*>(uploaded);
  }
  std::array<void*, 2> scratch{};  // For the pieces that are in flight.
  for (size_t i = 0; spec.prepare && i < std::min(pieces.size(), scratch.size()); ++i) {
    uint32_t most_items = 0;
    for (const Piece& piece : pieces) most_items = std::max(most_items, piece.domains.total());
    const Scratch wanted = spec.prepare(problem_, most_items);
    if (!wanted.failure.empty()) return absl::InternalError(wanted.failure);
    ATTND_ASSIGN(scratch[i], context_.Allocate(wanted.bytes));
  }
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Piece& piece = pieces[i];
    auto& [blocks, arguments] =
        launch.grids.emplace_back(Grid{piece.domains.BlocksForAll(), launch.arguments});
    arguments.items += piece.offset;
    arguments.domains = piece.domains;
    arguments.item_count = piece.domains.total();
    arguments.scratch = scratch[i % 2];
    if (own_tickets != nullptr) arguments.tickets = own_tickets + i * kMaxDomains;
    if (spec.slice_steps == 0) continue;
    arguments.slice_steps = spec.slice_steps;
    arguments.resident =
        std::min<uint32_t>(blocks, gpu_.multiprocessors * plan.tiling.items_per_worker) /
        piece.domains.count;
    blocks = BlocksForSlices(plan, piece, arguments.resident, spec.slice_steps);
  }
  return absl::OkStatus();
}

absl::Status Attention::MakeRoomToPack(const Plan& plan, int64_t tile_bytes, Packed& packed) {
  std::vector<bool> planned(problem_.sequences.size());
  for (const std::vector<WorkItem>& items : plan.domains) {
    for (const WorkItem& item : items) planned[item.sequence] = true;
  }
  std::vector<Packed::Tile> tiles;
  std::vector<int32_t> offsets(planned.size());
  for (int32_t index = 0; index < std::ssize(planned); ++index) {
    if (!planned[index]) continue;
    const Sequence& sequence = problem_.sequences[index];
    const KeyRange keys = arguments_.visibility.KeysOf(sequence, 0, sequence.queries);
    const int32_t first = keys.begin / Packed::kKeys;
    offsets[index] = static_cast<int32_t>(tiles.size()) - first;
    for (int32_t key = first * Packed::kKeys; key < keys.end; key += Packed::kKeys) {
      tiles.push_back({index, key});
    }
  }
  packed.count = tiles.size();
  ATTND_TRY(tables_.Get<Packed::Tile>(tiles, packed.tiles));
  ATTND_TRY(tables_.Get<int32_t>(offsets, packed.tile_offsets));
  ATTND_ASSIGN(void* data, context_.Allocate(tile_bytes * packed.count));
  packed.data = static_cast<char*>(data);
  return absl::OkStatus();
}

absl::Status Attention::Enqueue(Launcher& launcher) {
  StreamHandle stream = launcher.stream();
  ATTND_TRY(staging_.EnqueueAppend(stream));
  if (lists_.count > 0) {
    ATTND_GPU_CHECK(LaunchResolve(arguments_, lists_, staging_.appends(), stream));
  }
  for (const Launch& launch : launches_) {
    const KernelSpec& spec = *launch.spec;
    if (launch.arguments.packed.count > 0) ATTND_GPU_CHECK(spec.pack(launch.arguments, stream));
    ATTND_TRY(launcher.InPieces(launch.grids.size(), true, [&](size_t piece, StreamHandle on) {
      const Grid& grid = launch.grids[piece];
      return ToStatus(spec.launch(problem_, grid.arguments, grid.blocks, on), spec.name.c_str());
    }));
    if (launch.merges == nullptr) continue;
    ATTND_GPU_CHECK(LaunchMerge(launch.arguments, launch.plan->merges, launch.merges, stream));
  }
  return absl::OkStatus();
}

absl::Status Attention::CheckLists() const {
  if (lists_.count == 0 || lists_.bad->query_row < 0) return absl::OkStatus();
  return IndexOutOfRange(lists_.bad->query_row, lists_.bad->entry);
}

absl::Status Attention::Fetch() {
  ATTND_TRY(CheckLists());
  ATTND_TRY(staging_.FetchOutput(tensors_.out, arguments_.out, bytes().out));
  return staging_.FetchOutput(tensors_.lse, arguments_.lse, bytes().lse);
}

}  // namespace attnd::gpu
