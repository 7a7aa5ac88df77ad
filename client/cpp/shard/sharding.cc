#include "client/cpp/shard/sharding.h"

#include <algorithm>
#include <utility>

#include "attnd/merge.h"
#include "attnd/tensor.h"
#include "client/cpp/split/lists_and_bias.h"
#include "client/cpp/split/parts.h"
#include "client/cpp/split/split_step.h"

namespace attnd::client {
namespace {

// The server's limits. Sums of a few such numbers cannot overflow.
constexpr int64_t kMaxTokens = int64_t{1} << 30;
constexpr int64_t kMaxPosition = int64_t{1} << 48;

Range HeadsOf(int64_t kv_heads, int64_t shard, int64_t shards) {
  return {kv_heads * shard / shards, kv_heads * (shard + 1) / shards};
}

int64_t FloorDiv(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

absl::Status CheckHeads(const WholeStep& step, int64_t kv_heads) {
  const auto& [q, k, v, out, lse, indices, bias, weights] = step.tensors;
  for (const auto& [name, tensor] : {std::pair{"k", &k}, {"v", &v}}) {
    if (!*tensor || tensor->shape[1] == kv_heads) continue;
    return Refuse(name, " has ", tensor->shape[1], " heads, but the layer has ", kv_heads);
  }
  if (!q) return absl::OkStatus();
  if (q.shape[1] % kv_heads != 0) {
    return Refuse("the layer has ", kv_heads, " KV heads, which does not divide q's ", q.shape[1]);
  }
  ATTND_TRY(CheckLists(indices, step.request.options(), q.rows(), kv_heads));
  return CheckPerHead(step.request.options(), q.shape[1]);
}

absl::Status CheckPositions(const v1::StepSequence& sequence, int index) {
  const auto outside = [&](const char* name, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return absl::OkStatus();
    return Refuse("batch.sequences[", index, "].", name, " is ", value, ", but must be ", least,
                  " to ", most);
  };
  ATTND_TRY(outside("queries", sequence.queries(), 0, kMaxTokens));
  ATTND_TRY(outside("position", sequence.position(), 0, kMaxPosition));
  ATTND_TRY(outside("appended", AppendedBy(sequence), 0, kMaxTokens));
  ATTND_TRY(outside("query_position", sequence.query_position(), -kMaxPosition, kMaxPosition));
  return CheckMaskWidth(sequence, index);
}

// The mask of `part`, whose keys start at position `offset`, with other chunks hidden too. A window
// of the chunk's length hides the keys that come before the mask.
v1::Tensor ChunkMask(const v1::StepSequence& part, int64_t offset, int64_t chunk) {
  const int64_t keys = part.position() + part.appended();
  const int64_t given = part.has_mask() ? part.mask().shape(1) : 0;
  const int64_t start = std::clamp<int64_t>(
      part.query_position() - std::min(chunk, 4 * kMaxPosition) + 1, 0, keys - given);
  std::string mask;
  mask.reserve(part.queries() * (keys - start));
  for (int64_t query = 0; query < part.queries(); ++query) {
    const int64_t own = FloorDiv(offset + part.query_position() + query, chunk);
    for (int64_t key = start; key < keys; ++key) {
      const int64_t column = key - (keys - given);
      const bool shown = column < 0 || part.mask().data()[query * given + column] != 0;
      mask += static_cast<char>(shown && (offset + key) / chunk == own);
    }
  }
  return MakeTensor(v1::DATA_TYPE_BOOL, {part.queries(), keys - start}, std::move(mask));
}

// What the shard that holds the positions `held` sees of a sequence.
v1::StepSequence RangeOf(const v1::StepSequence& whole, Range held) {
  const auto local = [&](int64_t position) {
    return std::clamp(position, held.begin, held.end) - held.begin;
  };
  const int64_t keys = whole.position() + AppendedBy(whole);
  v1::StepSequence part;
  part.set_queries(whole.queries());
  part.set_keys(whole.keys());
  part.set_sequence(whole.sequence());
  part.set_position(local(whole.position()));
  part.set_appended(local(keys) - part.position());
  part.set_query_position(
      (whole.has_query_position() ? whole.query_position() : keys - whole.queries()) - held.begin);
  if (!whole.has_mask()) return part;
  const int64_t first_masked = keys - whole.mask().shape(1);
  const Range masked = {local(first_masked), local(keys)};
  if (masked.size() > 0) {
    *part.mutable_mask() =
        Gather(whole.mask(), {0, whole.queries()}, masked.Plus(held.begin - first_masked));
  }
  return part;
}

// Several runs of rows are gathered into `memory`.
absl::StatusOr<TensorView> RowsIn(const TensorView& whole, std::span<const Range> runs,
                                  v1::Tensor& memory) {
  if (!whole || runs.size() < 2) return RowsOf(whole, runs.empty() ? Range() : runs[0]);
  TensorView::Sizes shape = whole.shape;
  shape[0] = 0;
  for (const Range rows : runs) shape[0] += rows.size();
  TensorView part = Allocate(whole.dtype, shape, memory);
  Range filled;
  for (const Range rows : runs) {
    filled = {filled.end, filled.end + rows.size()};
    ATTND_TRY(Copy(RowsOf(whole, rows), RowsOf(part, filled)));
  }
  return part;
}

// The positions that a shard holds of a sequence, once the step's keys are stored.
Range HeldOf(const ShardBatch& shard, int index) {
  const v1::StepSequence& part = shard.batch.sequences(index);
  return Range{0, part.position() + part.appended()}.Plus(shard.origins[index]);
}

// The step's lists, with only the shard's keys and in its own positions.
absl::StatusOr<TensorView> ListsIn(const WholeStep& step, const ShardBatch& shard,
                                   v1::Tensor& memory) {
  if (!step.tensors.indices) return TensorView();
  ATTND_ASSIGN(TensorView lists, CopyInto(step.tensors.indices, memory));
  Range rows;
  for (int i = 0; i < step.batch.sequences_size(); ++i) {
    const v1::StepSequence& whole = step.batch.sequences(i);
    rows = {rows.end, rows.end + whole.queries()};
    ATTND_TRY(KeepEntries(lists, rows, IndexBlockOf(step.request.options()),
                          {{0, step.Length(whole)}, HeldOf(shard, i), shard.origins[i]}));
  }
  return lists;
}

// The columns of the shard's keys, which differ among the sequences.
absl::StatusOr<TensorView> BiasIn(const TensorView& whole, const ShardBatch& shard,
                                  v1::Tensor& memory) {
  const int count = shard.batch.sequences_size();
  if (!whole || BiasOf(whole, {}).shape[3] <= 1 || count == 0) return whole;
  TensorView::Sizes shape = BiasOf(whole, {}).shape;
  shape[0] = count;
  shape[3] = 1;
  for (int i = 0; i < count; ++i) shape[3] = std::max(shape[3], HeldOf(shard, i).size());
  TensorView part = Allocate(whole.dtype, shape, memory);
  for (int i = 0; i < count; ++i) {
    const Range held = HeldOf(shard, i);
    if (held.size() == 0 || shard.batch.sequences(i).queries() == 0) continue;
    ATTND_TRY(Copy(BiasOf(whole, {.sequences = {i, i + 1}, .keys = held}),
                   BiasOf(part, {.sequences = {i, i + 1}, .keys = {0, held.size()}})));
  }
  return part;
}

}  // namespace

absl::Status Sharding::Check() const {
  if (shards < 1) return Refuse("servers is empty, but a sharded pool needs at least one");
  if (by_keys()) {
    if (spec.owner() == v1::PAGE_OWNER_SERVER) return absl::OkStatus();
    return Refuse("spec.owner must be PAGE_OWNER_SERVER to shard by keys, ",
                  "as slots do not say which keys they hold");
  }
  for (int i = 0; i < spec.groups_size(); ++i) {
    const v1::LayerGroup& group = spec.groups(i);
    if (group.kv_heads() < shards || group.kv_heads() > kMaxTokens) {
      return Refuse("spec.groups[", i, "].kv_heads is ", group.kv_heads(),
                    ", but must be at least ", shards, ", one for each server, and at most ",
                    kMaxTokens);
    }
    const int64_t wanted = group.layers_size() * group.kv_heads();
    for (const auto& [name, size] : {std::pair{"key_scales", group.key_scales_size()},
                                     {"value_scales", group.value_scales_size()}}) {
      if (size == 0 || size == wanted) continue;
      return Refuse("spec.groups[", i, "].", name, " has ", size, " entries, but must have ",
                    wanted);
    }
  }
  return absl::OkStatus();
}

v1::PoolSpec Sharding::SpecOf(int64_t shard) const {
  v1::PoolSpec part = spec;
  if (by_keys()) return part;
  for (v1::LayerGroup& group : *part.mutable_groups()) {
    const Range heads = HeadsOf(group.kv_heads(), shard, shards);
    for (auto* scales : {group.mutable_key_scales(), group.mutable_value_scales()}) {
      std::vector<float> own;
      for (auto layer = scales->begin(); layer != scales->end(); layer += group.kv_heads()) {
        own.insert(own.end(), layer + heads.begin, layer + heads.end);
      }
      scales->Assign(own.begin(), own.end());
    }
    group.set_kv_heads(heads.size());
  }
  return part;
}

Range Sharding::KeysOf(int64_t shard, int64_t first) const {
  if (!by_keys()) return {0, INT64_MAX};
  const int64_t range = (shard + shards - first) % shards;
  return {range * range_tokens, range + 1 < shards ? (range + 1) * range_tokens : INT64_MAX};
}

int64_t Sharding::LengthOn(int64_t shard, int64_t first, int64_t length) const {
  const Range held = KeysOf(shard, first);
  return std::clamp(length, held.begin, held.end) - held.begin;
}

v1::SequenceState Sharding::Join(std::span<const v1::SequenceState* const> states,
                                 int64_t first) const {
  v1::SequenceState whole = *states[first];
  for (int64_t turn = 1; turn < shards; ++turn) {
    const v1::SequenceState& part = *states[(first + turn) % shards];
    for (int i = 0; i < std::min(whole.lengths_size(), part.lengths_size()); ++i) {
      int64_t& length = *whole.mutable_lengths()->Mutable(i);
      if (!by_keys()) length = std::min(length, part.lengths(i));
      if (by_keys() && length == turn * range_tokens) length += part.lengths(i);
    }
    for (int i = 0; by_keys() && i < std::min(whole.pages_size(), part.pages_size()); ++i) {
      whole.set_pages(i, whole.pages(i) + part.pages(i));
    }
    whole.set_write_number(std::max(whole.write_number(), part.write_number()));
  }
  return whole;
}

absl::Status Sharding::CheckBatch(const v1::StepBatch& batch) const {
  if (!by_keys()) return absl::OkStatus();
  if (!batch.tables().empty()) {
    return Refuse("batch.tables must be empty, as the pool's pages are the server's");
  }
  for (int i = 0; i < batch.sequences_size(); ++i) ATTND_TRY(CheckPositions(batch.sequences(i), i));
  return absl::OkStatus();
}

absl::Status Sharding::CheckStep(const WholeStep& step) const {
  const v1::StepRequest& request = step.request;
  if (request.has_fused()) return absl::UnimplementedError("a sharded pool takes no fused steps");
  // The best keys of several shards could be found only from their scores, which stay there.
  if (request.has_select() || request.use_selection()) {
    return absl::UnimplementedError(
        "a sharded pool cannot select: keep the index keys in a pool of their own");
  }
  const v1::LayerGroup& group = GroupOf(spec, request.layer());
  ATTND_TRY(CheckLayer(group, request.layer()));
  // The batch decides which shard has the sinks.
  if (by_keys() && request.options().batch_invariant() && !request.options().sinks().empty()) {
    return absl::UnimplementedError("a pool sharded by keys cannot be batch_invariant with sinks");
  }
  ATTND_TRY(CheckCuttable(step));
  if (const int64_t block = IndexBlockOf(request.options());
      step.tensors.indices && range_tokens % block != 0) {
    return absl::UnimplementedError(absl::StrCat(
        "options.index_block is ", block, ", which does not divide range_tokens, ", range_tokens));
  }
  ATTND_TRY(CheckBatch(step.batch));
  return CheckHeads(step, group.kv_heads());
}

std::optional<int64_t> Sharding::MaskedChunk(const WholeStep& step) const {
  const int64_t chunk = step.request.options().chunk();
  if (!step.tensors.q || chunk < 1 || range_tokens % chunk == 0) return std::nullopt;
  return chunk;
}

std::vector<ShardBatch> Sharding::Deal(const v1::StepBatch& batch, std::span<const int64_t> firsts,
                                       std::optional<int64_t> masked_chunk) const {
  if (!by_keys()) return std::vector<ShardBatch>(shards, {batch});
  std::vector<ShardBatch> dealt(shards);
  for (int64_t shard = 0; shard < shards; ++shard) {
    ShardBatch& own = dealt[shard];
    *own.batch.mutable_placement() = batch.placement();
    own.used = shard == 0 && batch.sequences().empty();
    int64_t row = 0;
    for (int i = 0; i < batch.sequences_size(); ++i) {
      const v1::StepSequence& whole = batch.sequences(i);
      const Range held = KeysOf(shard, firsts[i]);
      v1::StepSequence& part = *own.batch.add_sequences() = RangeOf(whole, held);
      own.origins.push_back(held.begin);
      if (masked_chunk) *part.mutable_mask() = ChunkMask(part, held.begin, *masked_chunk);
      own.used |= held.begin == 0 || part.position() + part.appended() > 0;
      if (part.appended() > 0) {
        const int64_t skipped = held.begin + part.position() - whole.position();
        const Range rows = Range{0, part.appended()}.Plus(row + skipped);
        if (own.rows.empty() || own.rows.back().end != rows.begin) own.rows.push_back(rows);
        own.rows.back().end = rows.end;
      }
      row += AppendedBy(whole);
    }
  }
  return dealt;
}

absl::Status Sharding::Cut(const WholeStep& step, std::span<const ShardBatch> batches,
                           int64_t shard, ShardStep& part) const {
  const auto& [q, k, v, out, lse, indices, bias, weights] = step.tensors;
  part.settings = step.request;
  v1::AttentionOptions& options = *part.settings.mutable_options();
  if (!by_keys()) {
    const int64_t kv_heads = GroupOf(spec, step.request.layer()).kv_heads();
    const Range own = HeadsOf(kv_heads, shard, shards);
    const Range heads = own.Times(q ? q.shape[1] / kv_heads : 0);
    part.tensors = {ColumnsOf(q, heads),           ColumnsOf(k, own),     ColumnsOf(v, own),
                    ColumnsOf(out, heads),         ColumnsOf(lse, heads), ListsOf(indices, own),
                    BiasOf(bias, {.heads = heads})};
    if (q) KeepHeads(heads, options);
    return absl::OkStatus();
  }
  part.tensors = step.tensors;
  ATTND_ASSIGN(part.tensors.k, RowsIn(k, batches[shard].rows, part.k));
  ATTND_ASSIGN(part.tensors.v, RowsIn(v, batches[shard].rows, part.v));
  if (!q) return absl::OkStatus();
  ATTND_ASSIGN(part.tensors.indices, ListsIn(step, batches[shard], part.indices));
  ATTND_ASSIGN(part.tensors.bias, BiasIn(bias, batches[shard], part.bias));
  if (std::ranges::count(batches, true, &ShardBatch::used) > 1) {
    AllocateOutputs(out.shape[2], true, part.result, part.tensors);
  }
  if (std::ranges::any_of(batches.first(shard), &ShardBatch::used)) options.clear_sinks();
  if (const std::optional<int64_t> chunk = MaskedChunk(step)) {
    options.clear_chunk();
    options.set_window_left(
        std::min(options.has_window_left() ? options.window_left() : INT64_MAX, *chunk - 1));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Execution> JoinShards(std::span<const ShardStep> parts, const Tensors& whole) {
  if (parts[0].result.has_out()) {
    Merger merger;
    for (const ShardStep& part : parts) ATTND_TRY(merger.Add(part.result));
    ATTND_TRY(merger.Write(whole.out, whole.lse));
  }
  // Servers may have different kernels, so the step reports its shards' lowest precision.
  const auto rank = [](const ShardStep& part) {
    const v1::Execution& ran = part.result.execution();
    return std::pair(ran.precision() != v1::PRECISION_EXACT, ran.kernel_us());
  };
  return std::ranges::max_element(parts, {}, rank)->result.execution();
}

}  // namespace attnd::client
