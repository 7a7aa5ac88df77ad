#include "server/rpc/convert/batch_requests.h"

#include <array>
#include <limits>
#include <utility>

#include "server/rpc/convert/pool_requests.h"
#include "server/rpc/convert/projection_requests.h"
#include "server/rpc/convert/requests.h"
#include "server/rpc/convert/select_requests.h"

namespace attnd::rpc {
namespace {

constexpr int64_t kBytesPerSequence = 2 * sizeof(Sequence);
constexpr int64_t kBytesPerGroup = sizeof(store::CallerTables);

constexpr std::array kPhases = {std::pair{store::StepPhase::kWhole, v1::STEP_PHASE_WHOLE},
                                std::pair{store::StepPhase::kCheck, v1::STEP_PHASE_CHECK},
                                std::pair{store::StepPhase::kReserve, v1::STEP_PHASE_RESERVE},
                                std::pair{store::StepPhase::kPart, v1::STEP_PHASE_PART}};

int64_t IndexAt(const void* data, int element_bytes, int64_t index) {
  if (element_bytes == 4) return static_cast<const int32_t*>(data)[index];
  return static_cast<const int64_t*>(data)[index];
}

template <typename T>
absl::Status MustBeZero(const Field& field, T value, const char* whose) {
  if (value == 0) return absl::OkStatus();
  return Invalid(field.str(), " is ", value, ", but must be 0, as the pool's pages are ", whose);
}

// Returns the sequence's Lk.
absl::StatusOr<int64_t> ReadLength(const Field& field, const v1::StepSequence& wire,
                                   store::Batch& batch) {
  if (!batch.selection.pool->spec.server_pages) {
    ATTND_TRY(MustBeZero(field.Dot("sequence"), wire.sequence(), "the caller's"));
    ATTND_TRY(MustBeZero(field.Dot("position"), wire.position(), "the caller's"));
    ATTND_TRY(MustBeZero(field.Dot("appended"), wire.appended(), "the caller's"));
    ATTND_TRY(InRange(field.Dot("keys"), wire.keys(), 0, kMaxTokens));
    return wire.keys();
  }
  ATTND_TRY(MustBeZero(field.Dot("keys"), wire.keys(), "the server's"));
  const int64_t count = wire.has_appended() ? wire.appended() : wire.queries();
  ATTND_TRY(InRange(field.Dot("appended"), count, 0, kMaxTokens - batch.appended));
  ATTND_TRY(InRange(field.Dot("position"), wire.position(), 0, kMaxTokens - count));
  batch.appends.push_back({static_cast<int32_t>(wire.position()), static_cast<int32_t>(count)});
  batch.appended += count;
  return wire.position() + count;
}

absl::Status ReadSequences(v1::StepBatch& wire, Operands& operands, store::Batch& batch) {
  const Field list = "batch.sequences";
  Problem rows;
  rows.sequences.reserve(wire.sequences_size());
  int64_t mask_bytes = 0;
  for (const v1::StepSequence& each : wire.sequences()) {
    const Field field = list[std::ssize(rows.sequences)];
    ATTND_TRY(InRange(field.Dot("queries"), each.queries(), 0, kMaxTokens - rows.query_rows()));
    ATTND_TRY(
        InRange(field.Dot("query_position"), each.query_position(), -kMaxPosition, kMaxPosition));
    ATTND_ASSIGN(const int64_t keys, ReadLength(field, each, batch));
    if (each.queries() > 0 && keys > kMaxTokens - rows.key_rows()) {
      return Invalid(field.str(), " takes the batch to ", rows.key_rows() + keys,
                     " keys, but it may have ", kMaxTokens);
    }
    Sequence& sequence =
        rows.Append(static_cast<int32_t>(each.queries()), static_cast<int32_t>(keys));
    if (each.has_query_position()) sequence.query_position = each.query_position();
    if (each.has_mask()) ATTND_TRY(ReadMask(field.Dot("mask"), each.mask(), sequence, mask_bytes));
    if (sequence.queries == 0) sequence.keys = sequence.mask_keys = 0;
  }
  batch.sequences = std::move(rows.sequences);
  ATTND_TRY(batch.charge.Add(mask_bytes));
  ATTND_ASSIGN(batch.masks, TakeMasks(list, *wire.mutable_sequences(), operands));
  return absl::OkStatus();
}

// Its entries are checked by the steps, which know which of them hold visible keys.
absl::Status ReadBlockTable(const Field& field, const v1::Tensor& wire, int32_t page_size,
                            Operands& operands, store::Batch& batch, store::CallerTables& tables) {
  const int64_t rows = std::ssize(batch.sequences);
  int32_t longest = 0;
  for (const Sequence& sequence : batch.sequences) longest = std::max(longest, sequence.keys);
  ATTND_ASSIGN(const int element, ReadEnum(field.Dot("dtype"), wire.dtype(), kIndexTypes));
  ATTND_TRY(
      CheckShape(field, wire, element,
                 {Exactly("sequences", rows), {"pages", CeilDiv(longest, page_size), kMaxTokens}}));
  const int64_t count = rows * wire.shape(1);
  if (count > kMaxTableEntries) {
    return Invalid(field.str(), " has ", count, " entries, but a block table has at most ",
                   kMaxTableEntries);
  }
  ATTND_TRY(batch.charge.Add(count * int64_t{sizeof(int32_t)} + rows * int64_t{sizeof(KeyRange)}));
  ATTND_ASSIGN(const void* const data, operands.OnHost(field, wire));
  std::vector<int32_t> entries;
  if (element == sizeof(int32_t)) {
    entries.assign(static_cast<const int32_t*>(data), static_cast<const int32_t*>(data) + count);
  } else {
    // Saturated, so that an entry that is out of range stays so.
    using Limits = std::numeric_limits<int32_t>;
    entries.resize(count);
    std::transform(static_cast<const int64_t*>(data), static_cast<const int64_t*>(data) + count,
                   entries.begin(),
                   [](int64_t page) { return Clamp<int64_t>(page, Limits::min(), Limits::max()); });
  }
  tables.table = std::make_shared<const std::vector<int32_t>>(std::move(entries));
  tables.width = static_cast<int32_t>(wire.shape(1));
  tables.checked.resize(rows);
  return absl::OkStatus();
}

absl::Status ReadSlots(const Field& field, const v1::Tensor& wire, const store::GroupSpec& group,
                       Operands& operands, store::Batch& batch, store::CallerTables& tables) {
  ATTND_ASSIGN(const int element, ReadEnum(field.Dot("dtype"), wire.dtype(), kIndexTypes));
  ATTND_TRY(CheckShape(field, wire, element, {{"tokens", 0, kMaxTokens}}));
  const int64_t count = wire.shape(0);
  ATTND_TRY(batch.charge.Add(count * int64_t{sizeof(Slot) + sizeof(int64_t)}));
  ATTND_ASSIGN(const void* const data, operands.OnHost(field, wire));
  std::vector<int64_t> indices(count);
  for (int64_t i = 0; i < count; ++i) indices[i] = IndexAt(data, element, i);
  std::vector<Slot>& slots = tables.slots.emplace(count);
  for (int64_t i = 0; i < count; ++i) {
    ATTND_TRY(InRange(field[i], indices[i], -1, int64_t{group.pages} * group.page_size - 1));
    slots[i].index = indices[i];
  }
  tables.slots_digest = absl::HashOf(indices);
  std::erase(indices, -1);
  return CheckDistinct(field, "slot", std::move(indices));
}

absl::Status ReadPositions(const v1::Tensor& wire, Operands& operands, store::Batch& batch) {
  const Field field = "batch.positions";
  ATTND_ASSIGN(const int element, ReadEnum(field.Dot("dtype"), wire.dtype(), kIndexTypes));
  if (batch.announces()) {
    ATTND_TRY(CheckShape(field, wire, element, {{"tokens", 0, kMaxTokens}}));
  } else {
    ATTND_TRY(CheckShape(field, wire, element, {Exactly("the batch's queries", batch.queries())}));
  }
  const int64_t count = wire.shape(0);
  ATTND_TRY(batch.charge.Add(count * int64_t{sizeof(int32_t)}));
  ATTND_ASSIGN(const void* const data, operands.OnHost(field, wire));
  batch.positions.given = true;
  batch.positions.rows.reserve(count);
  for (int64_t i = 0; i < count; ++i) batch.positions.Add(IndexAt(data, element, i));
  return absl::OkStatus();
}

absl::Status ReadTables(const v1::StepBatch& wire, Operands& operands, store::Batch& batch) {
  const std::vector<store::GroupSpec>& groups = batch.selection.pool->spec.groups;
  batch.caller_tables.resize(groups.size());
  const Field list = "batch.tables";
  std::vector<int64_t> named;
  for (const v1::GroupTables& each : wire.tables()) named.push_back(each.group());
  ATTND_TRY(CheckDistinct(list, "group", std::move(named)));
  for (int i = 0; i < wire.tables_size(); ++i) {
    const Field field = list[i];
    const v1::GroupTables& each = wire.tables(i);
    ATTND_TRY(InRange(field.Dot("group"), each.group(), 0, std::ssize(groups) - 1));
    const store::GroupSpec& group = groups[each.group()];
    store::CallerTables& tables = batch.caller_tables[each.group()];
    if (each.has_block_table()) {
      ATTND_TRY(ReadBlockTable(field.Dot("block_table"), each.block_table(), group.page_size,
                               operands, batch, tables));
    }
    if (each.has_slots()) {
      ATTND_TRY(ReadSlots(field.Dot("slots"), each.slots(), group, operands, batch, tables));
    }
  }
  return absl::OkStatus();
}

absl::Status FindSequences(const v1::StepBatch& wire, store::Store& store,
                           const store::Identity& caller, store::Batch& batch) {
  if (!wire.tables().empty()) {
    return Invalid("batch.tables must be empty, as the pool's pages are the server's");
  }
  std::vector<store::Handle> handles;
  handles.reserve(wire.sequences_size());
  for (const v1::StepSequence& each : wire.sequences()) handles.push_back(each.sequence());
  ATTND_ASSIGN(batch.selection, store.pools().FindSequences(caller, "batch.sequences", handles,
                                                            batch.selection.pool));
  batch.server_tables.resize(batch.selection.pool->spec.groups.size());
  return CheckDistinct("batch.sequences", "sequence", std::move(handles));
}

// Leaves the batch no tokens, and keeps what is needed to check the step that it announces.
void SetTokensAside(store::Batch& batch) {
  batch.announced = std::exchange(batch.sequences, {});
  batch.appended = 0;
  for (store::CallerTables& tables : batch.caller_tables) {
    if (tables.slots) tables.slots->clear();
  }
  for (const Sequence& sequence : batch.announced) {
    if (batch.positions.given || sequence.queries == 0) continue;
    batch.positions.Add(sequence.query_position);
    batch.positions.Add(sequence.query_position + sequence.queries - 1);
  }
  batch.positions.rows.clear();
}

// The type of the hidden states, or else of q, or else of k.
absl::StatusOr<DType> ReadType(const v1::StepRequest& request, const store::PoolSpec& pool,
                               const store::GroupSpec& group) {
  const auto read = [&](const Field& field, const v1::Tensor& tensor) -> absl::StatusOr<DType> {
    if (const DType stored = pool.TypeOf(group); !IsQuantized(stored)) {
      ATTND_TRY(CheckType(field, tensor, ToWire(kDTypes, stored), WhoseType(group)));
    }
    return ReadEnum(field.Dot("dtype"), tensor.dtype(), kDTypes);
  };
  if (request.has_fused()) return read("fused.hidden", request.fused().hidden());
  return request.has_q() ? read("q", request.q()) : read("k", request.k());
}

absl::Status CheckParts(const v1::StepRequest& request) {
  if (request.has_select()) ATTND_TRY(CheckSelectAlone(request));
  if (request.has_indices() && request.use_selection()) {
    return Invalid("use_selection is set, so indices must be absent");
  }
  if (request.has_fused()) {
    if (request.has_q() || request.has_k() || request.has_v()) {
      return Invalid("fused is set, so q, k and v must be absent");
    }
    if (request.want_lse() || request.regions().has_lse()) {
      return Invalid("want_lse or regions.lse is set, but a fused step has no lse");
    }
    return request.fused().has_hidden() ? absl::OkStatus() : Invalid("fused.hidden is missing");
  }
  if (!request.has_q() && !request.has_k()) {
    return Invalid("q and k are both missing, but a step needs one of them");
  }
  if (request.has_v() && !request.has_k()) return Invalid("v is set, but k is missing");
  if (!request.has_q() && (request.regions().has_out() || request.regions().has_lse())) {
    return Invalid("regions names an output, but q is missing");
  }
  if (!request.has_q() &&
      (request.has_indices() || request.use_selection() || request.has_bias())) {
    return Invalid("indices, use_selection or bias is set, but q is missing");
  }
  return absl::OkStatus();
}

// That the step can attend. `user` is the field that makes it.
absl::Status CheckBlockTable(const StepInputs& step, const char* user) {
  const store::Batch& batch = step.batch;
  const int32_t group = step.layer.spec.layer->group;
  const Sequence last = batch.described().empty() ? Sequence() : batch.described().back();
  if (batch.caller_tables.empty() || batch.caller_tables[group].table != nullptr ||
      last.key_row + last.keys == 0) {
    return absl::OkStatus();
  }
  return Invalid("batch.tables has no block_table for group ", group, ", which ", user, " needs");
}

// How many tokens the step appends. `user` is the field that makes it.
absl::StatusOr<int64_t> CountNewTokens(const StepInputs& step, const char* user) {
  const store::Batch& batch = step.batch;
  if (batch.caller_tables.empty()) return batch.appended;
  const int32_t group = step.layer.spec.layer->group;
  if (const auto& slots = batch.caller_tables[group].slots) return std::ssize(*slots);
  return Invalid("batch.tables has no slots for group ", group, ", which ", user, " needs");
}

absl::Status ReadQueries(const v1::StepRequest& request, Operands& operands, StepInputs& step) {
  Problem& problem = step.options;
  const v1::Tensor& q = request.q();
  ATTND_TRY(CheckShape("q", q, SizeOf(problem.dtype),
                       {Exactly("the batch's queries", step.batch.queries()),
                        {"heads", 1, kMaxHeads},
                        Exactly("head size", problem.key_dim)}));
  if (q.shape(1) % problem.kv_heads != 0) {
    return Invalid("the layer has ", problem.kv_heads, " KV heads, which does not divide q's ",
                   q.shape(1));
  }
  ATTND_TRY(CheckBlockTable(step, "q"));
  problem.q_heads = static_cast<int32_t>(q.shape(1));
  ATTND_ASSIGN(step.layer.tensors.q, operands.Input("q", q));
  return ReadOptions(request.options(), problem);
}

// That each token of the batch is both a query and a new key.
absl::Status CheckFusable(const StepInputs& step, bool latent) {
  const store::Batch& batch = step.batch;
  const int32_t group = step.layer.spec.layer->group;
  if (!latent && step.options.v_in_k) {
    return Invalid("fused is set, but group ", group, " has v_in_k, which needs fused.latent");
  }
  if (latent && (!step.options.v_in_k || step.options.kv_heads != 1)) {
    return Invalid("fused.latent is set, so group ", group, " must have v_in_k and one KV head");
  }
  for (size_t i = 0; i < batch.appends.size(); ++i) {
    if (batch.appends[i].count == batch.described()[i].queries) continue;
    return Invalid("batch.sequences[", i, "].appended is ", batch.appends[i].count,
                   ", but a fused step appends as many as its ", batch.described()[i].queries,
                   " queries");
  }
  ATTND_ASSIGN(const int64_t slots, CountNewTokens(step, "fused"));
  if (slots != batch.queries()) {
    return Invalid("batch.tables has ", slots, " slots for group ", group,
                   ", but a fused step needs one for each of its ", batch.queries(), " queries");
  }
  return CheckBlockTable(step, "fused");
}

absl::Status ReadNewTokens(const v1::StepRequest& request, Operands& operands, StepInputs& step) {
  const store::Pool& pool = *step.batch.selection.pool;
  const int32_t group = step.layer.spec.layer->group;
  ATTND_ASSIGN(const int64_t rows, CountNewTokens(step, "k"));
  ATTND_TRY(CheckKeysAndValues(request, pool.spec.groups[group], rows, step.options.key_dim,
                               step.options.dtype, request.has_q() ? "q's" : "k's"));
  ATTND_ASSIGN(step.layer.spec.order, ReadOrder(request.order(), pool));
  ATTND_ASSIGN(step.layer.tensors.k, operands.Input("k", request.k()));
  ATTND_ASSIGN(step.layer.tensors.v,
               step.options.v_in_k ? step.layer.tensors.k : operands.Input("v", request.v()));
  return absl::OkStatus();
}

absl::Status ReadListsAndBias(const v1::StepRequest& request, Operands& operands,
                              StepInputs& step) {
  Problem& problem = step.options;
  if (request.use_selection()) ATTND_TRY(ReadUseOfSelection(step));
  if (request.has_bias()) {
    ATTND_ASSIGN(const Bias bias, ReadBias(request.bias(), problem, step.batch.sequences));
    if (bias.elements > 0 && step.batch.queries() > 0) problem.bias = bias;
  }
  if (step.batch.queries() == 0) problem.lists.reset();
  return FindListsAndBias(request, operands, step.layer.tensors);
}

}  // namespace

absl::StatusOr<std::unique_ptr<engine::PlacedBatch>> ReadBatch(v1::StepBatch& wire,
                                                               store::Store& store,
                                                               Operands& operands) {
  auto placed =
      std::make_unique<engine::PlacedBatch>(operands.caller().Within(store.quotas().batches()));
  store::Batch& batch = placed->batch;
  ATTND_TRY(CheckCount("batch.sequences", wire.sequences_size(), 0, kMaxSequences));
  ATTND_ASSIGN(batch.phase, ReadEnum("batch.phase", wire.phase(), kPhases));
  ATTND_ASSIGN(placed->placement, ReadPlacement(wire.placement()));
  ATTND_ASSIGN(batch.selection, store.pools().Find(operands.caller(), wire.pool()));
  const store::PoolSpec& spec = batch.selection.pool->spec;
  std::string& device = placed->placement.device;
  if (!device.empty() && device != spec.device) {
    return Invalid("batch.placement.device is \"", device, "\", but the pool is on ", spec.device);
  }
  device = spec.device;
  ATTND_TRY(batch.charge.Add(wire.sequences_size() * kBytesPerSequence +
                             std::ssize(spec.groups) * kBytesPerGroup));
  ATTND_TRY(ReadSequences(wire, operands, batch));
  if (wire.has_positions()) ATTND_TRY(ReadPositions(wire.positions(), operands, batch));
  ATTND_TRY(spec.server_pages ? FindSequences(wire, store, operands.caller(), batch)
                              : ReadTables(wire, operands, batch));
  if (batch.announces()) SetTokensAside(batch);
  return placed;
}

absl::Status ReadStep(const v1::StepRequest& request, Operands& operands, StepInputs& step) {
  const store::Pool& pool = *step.batch.selection.pool;
  ATTND_ASSIGN(step.layer.spec.layer, pool.layout.Find(request.layer()));
  ATTND_TRY(CheckParts(request));
  step.layer.spec.attends = request.has_q() || request.has_fused();
  step.layer.spec.appends = request.has_k() || request.has_fused();
  const store::GroupSpec& group = pool.spec.groups[step.layer.spec.layer->group];
  Problem& problem = step.options;
  ATTND_ASSIGN(problem.dtype, ReadType(request, pool.spec, group));
  problem.q_heads = problem.kv_heads = group.kv_heads;
  problem.key_dim = group.key_dim;
  problem.value_dim = group.value_dim;
  problem.v_in_k = group.v_in_k;
  if (request.has_indices()) {
    ATTND_ASSIGN(problem.lists, ReadLists(request.indices(), step.batch.queries(), group.kv_heads));
  }
  if (request.has_fused()) {
    ATTND_TRY(CheckFusable(step, request.fused().has_latent()));
    ATTND_ASSIGN(step.layer.spec.order, ReadOrder(request.order(), pool));
    ATTND_TRY(ReadFusedStep(request, operands, step));
  }
  if (request.has_q()) ATTND_TRY(ReadQueries(request, operands, step));
  if (request.has_k()) ATTND_TRY(ReadNewTokens(request, operands, step));
  return request.has_select() ? ReadSelect(request.select(), operands, step)
                              : ReadListsAndBias(request, operands, step);
}

}  // namespace attnd::rpc
