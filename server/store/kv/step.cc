#include "server/store/kv/step.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "server/store/kv/pages.h"

namespace attnd::store {
namespace {

std::vector<float> ScalesOf(const std::vector<float>& all, const GroupSpec& group, int32_t rank) {
  if (all.empty()) return std::vector<float>(group.kv_heads, 1);
  const auto first = all.begin() + int64_t{rank} * group.kv_heads;
  return {first, first + group.kv_heads};
}

KeyRange VisibleKeys(const PositionRules& rules, const Sequence& sequence) {
  if (sequence.queries == 0) return {};
  return Visibility(rules).KeysOf(sequence, 0, sequence.queries);
}

// The first page that a step is given of a table. Freed ones are left out, unless the mask covers
// their keys.
int32_t FirstLentPage(const Table& table, const Sequence& sequence, int32_t page_size) {
  return table.freed == 0 ? 0 : std::min(table.freed, FirstMaskedKey(sequence) / page_size);
}

absl::Status CheckEntries(const CallerTables& tables, size_t row, KeyRange entries, int32_t group,
                          int32_t pages) {
  const std::span all(tables.table->data() + row * tables.width + entries.begin, entries.size());
  uint32_t highest = 0;  // A negative entry counts as a high one. This loop is vectorized.
  for (const int32_t page : all) highest = std::max(highest, static_cast<uint32_t>(page));
  if (highest < static_cast<uint32_t>(pages)) return absl::OkStatus();
  const auto bad = std::ranges::find(all, static_cast<int32_t>(highest));
  return Invalid("group ", group, "'s block_table[", row, ", ", entries.begin + (bad - all.begin()),
                 "] is ", *bad, ", but holds a visible key, so it must be 0 to ", pages - 1);
}

}  // namespace

void DescribeLayer(const PoolSpec& pool, const Layer& layer, Problem& problem) {
  const GroupSpec& group = pool.groups[layer.group];
  problem.page_size = group.page_size;
  problem.scaling = group.scaling;
  if (IsQuantized(pool.TypeOf(group))) problem.quantized = pool.TypeOf(group);
  if (problem.quantized && group.scaling == Scaling::kFixed) {
    problem.key_scales = ScalesOf(group.key_scales, group, layer.rank);
    problem.value_scales =
        group.v_in_k ? problem.key_scales : ScalesOf(group.value_scales, group, layer.rank);
  }
  if (std::optional<int64_t>& window = problem.rules.window_left; group.window_left) {
    window = std::min(window.value_or(*group.window_left), *group.window_left);
  }
}

void PointIntoTable(const Batch& batch, int32_t group, std::span<Sequence> sequences) {
  int32_t key_row = 0;
  for (size_t i = 0; i < sequences.size(); ++i) {
    Sequence& sequence = sequences[i];
    if (!batch.selection.pool->spec.server_pages) {
      sequence.first_page = static_cast<int32_t>(i) * batch.caller_tables[group].width;
      continue;
    }
    const ServerTables::Origin origin = batch.server_tables[group].origins[i];
    sequence.first_page = origin.entry;
    sequence.key_position = origin.key;
    sequence.keys = batch.sequences[i].keys - origin.key;
    sequence.key_row = key_row;
    key_row += sequence.keys;
  }
}

Step::Step(const SequenceLock& held, Batch& batch, const StepSpec& spec)
    : held_(held),
      batch_(batch),
      spec_(spec),
      group_(spec.layer->group),
      shape_(held.pool().spec.groups[group_]),
      cache_(spec.layer->In(held.memory())) {}

absl::Status Step::Reserve(const PositionRules& rules, Tensors& tensors) {
  tensors.caches = {&cache_, 1};
  if (spec_.layer->head_stride != 0) tensors.head_strides = {&spec_.layer->head_stride, 1};
  tensors.masks = batch_.masks.data();
  if (!held_.pool().spec.server_pages) return ReserveInCallersPool(rules, tensors);

  if (spec_.appends) writes_.reserve(batch_.appends.size());
  for (size_t i = 0; i < batch_.appends.size(); ++i) ATTND_TRY(CheckSequence(i, rules));
  if (spec_.attends) ATTND_TRY(ChargeTables());
  if (!writes_.empty()) {
    ATTND_TRY(TakePages());
    if (!announces()) ListSlots();
    tensors.slots = slots_;
  }
  if (spec_.attends && spec_.scope == StepSpec::Scope::kLayer) tensors.pages = LendTable();
  return absl::OkStatus();
}

absl::Status Step::ReserveInCallersPool(const PositionRules& rules, Tensors& tensors) {
  CallerTables& tables = batch_.caller_tables[group_];
  if (spec_.appends && tables.slots && !batch_.announces()) {
    const WriteKind kind = announces() ? WriteKind::kReserve : WriteKind::kStep;
    const WriteId id =
        IdOfWrite(spec_.order.number, kind, spec_.layer->number, tables.slots_digest);
    ATTND_ASSIGN(const bool retry, held_.writer().IsRetry(id, "writer", spec_.order.writer));
    if (!retry) {
      callers_write_ = id;
      tensors.slots = *tables.slots;
    }
  }
  for (size_t i = 0; spec_.attends && i < batch_.described().size(); ++i) {
    const KeyRange keys = VisibleKeys(rules, batch_.described()[i]);
    if (keys.size() == 0) continue;
    const KeyRange entries{keys.begin / shape_.page_size, CeilDiv(keys.end, shape_.page_size)};
    KeyRange& checked = tables.checked[i];
    if (entries.begin >= checked.begin && entries.end <= checked.end) continue;
    ATTND_TRY(CheckEntries(tables, i, entries, group_, shape_.pages));
    checked = entries;
  }
  tensors.pages = tables.table;
  return absl::OkStatus();
}

absl::Status Step::CheckSequence(size_t index, const PositionRules& rules) {
  const StoredSequence& stored = *held_.sequences()[index];
  const Append append = batch_.appends[index];
  const Layer& layer = *spec_.layer;
  const int32_t length = stored.lengths[layer.index];
  const WriteKind kind = announces() ? WriteKind::kReserve : WriteKind::kStep;
  const WriteId id =
      IdOfWrite(spec_.order.number, kind, layer.number, append.position, append.count);
  bool retry = false;
  if (spec_.appends && append.count > 0) {
    ATTND_ASSIGN(retry, stored.IsRetry(id, "sequence", stored.handle));
  }
  if (spec_.appends && !retry) {
    if (append.position != length) {
      return Unmet("batch.sequences[", index, "].position is ", append.position, ", but layer ",
                   layer.number, " has ", length, " tokens");
    }
    if (append.count > 0) writes_.push_back({index, id, CountExpired(index)});
  } else if (append.end() > length) {
    return Unmet("batch.sequences[", index, "] has position + appended = ", append.end(),
                 ", but the step has no k, and layer ", layer.number, " has ", length, " tokens");
  }
  const int64_t freed = int64_t{stored.tables[group_].freed} * shape_.page_size;
  if (freed == 0 || !spec_.attends) return absl::OkStatus();
  const KeyRange keys = VisibleKeys(rules, batch_.described()[index]);
  if (keys.size() == 0 || keys.begin >= freed) return absl::OkStatus();
  return Unmet("batch.sequences[", index, "] sees key ", keys.begin, ", but group ", group_,
               " has freed the first ", freed);
}

// Only a step that also attends frees pages: one that does not may be followed by its queries.
int32_t Step::CountExpired(size_t index) const {
  const Sequence& sequence = batch_.described()[index];
  if (batch_.phase == StepPhase::kPart) return 0;
  if (!shape_.window_left || !spec_.attends || sequence.queries == 0) return 0;
  const std::span lengths(
      held_.sequences()[index]->lengths.data() + spec_.layer->index - spec_.layer->rank,
      shape_.layers.size());
  const int64_t first_query = std::min<int64_t>(std::ranges::min(lengths), sequence.query_position);
  const int64_t first_kept = first_query - *shape_.window_left - shape_.rewind_tokens;
  return static_cast<int32_t>(
      std::max<int64_t>(first_kept / shape_.page_size - TableOf(index).freed, 0));
}

absl::Status Step::ChargeTables() {
  ServerTables& tables = batch_.server_tables[group_];
  int64_t entries = std::ssize(batch_.sequences) * 2;  // For the origins.
  for (size_t i = 0; i < batch_.sequences.size(); ++i) {
    const Sequence& sequence = batch_.sequences[i];
    entries += CeilDiv(sequence.keys, shape_.page_size) -
               FirstLentPage(TableOf(i), sequence, shape_.page_size);
  }
  if (entries <= tables.charged_entries) return absl::OkStatus();
  ATTND_TRY(batch_.charge.Add((entries - tables.charged_entries) * int64_t{sizeof(int32_t)}));
  tables.charged_entries = entries;
  return absl::OkStatus();
}

// Expired pages are freed first, so that a sequence can go round in a small pool. They stay freed
// if the step is cancelled, which its caller cannot tell from its having been committed.
absl::Status Step::TakePages() {
  Pool& pool = held_.pool();
  const std::lock_guard lock(pool.mutex);
  PageAllocator& allocator = pool.pages[group_];
  const auto for_entries_to_change = [&](const auto& held) {
    for (const Write& write : writes_) {
      const Append append = batch_.appends[write.sequence];
      Table& table = TableOf(write.sequence);
      const int32_t last = (append.end() - 1) / shape_.page_size;
      for (int32_t index = append.position / shape_.page_size; index <= last; ++index) {
        if (index >= table.end() || allocator.shared(table.at(index))) held(table, index);
      }
    }
  };
  int64_t needed = 0;
  for_entries_to_change([&](Table&, int32_t) { ++needed; });
  int64_t available = allocator.free_pages();
  for (const Write& write : writes_) {
    for (int32_t entry = 0; entry < write.expired; ++entry) {
      available += allocator.shared(TableOf(write.sequence).pages[entry]) ? 0 : 1;
    }
  }
  if (needed > available) {
    return Exhausted("the pool is full: the step needs ", needed, " pages of group ", group_,
                     ", but ", available, " of its ", shape_.pages, " are free");
  }
  if (checks()) return absl::OkStatus();
  changes_.reserve(needed);
  ATTND_TRY(pool.charge.Add(needed * kBytesPerEntry));

  for (const Write& write : writes_) {
    Table& table = TableOf(write.sequence);
    pool.DropEntries(group_, table, 0, write.expired);
    table.freed += write.expired;
  }
  if (needed == 0) return absl::OkStatus();
  for_entries_to_change([&](Table& table, int32_t index) {
    if (index == table.end()) table.pages.push_back(-1);
    const int32_t old_page = std::exchange(table.at(index), allocator.Take());
    changes_.push_back({&table, index, old_page});
    ++table.version;
    if (old_page < 0) return;
    sources_.push_back(old_page);
    targets_.push_back(table.at(index));
  });
  return absl::OkStatus();
}

// The rows of a sequence that is being retried go nowhere.
void Step::ListSlots() {
  slots_.resize(batch_.appended);
  auto slot = slots_.begin();
  size_t next = 0;
  for (const Write& write : writes_) {
    for (; next < write.sequence; ++next) slot += batch_.appends[next].count;
    const Append append = batch_.appends[next++];
    Table& table = TableOf(write.sequence);
    for (int32_t token = append.position; token < append.end(); ++token, ++slot) {
      slot->index =
          int64_t{table.at(token / shape_.page_size)} * shape_.page_size + token % shape_.page_size;
    }
  }
}

PageTable Step::LendTable() {
  ServerTables& tables = batch_.server_tables[group_];
  uint64_t version = 0;
  for (size_t i = 0; i < batch_.sequences.size(); ++i) version += TableOf(i).version;
  if (tables.table == nullptr || version != tables.version) {
    std::vector<int32_t> entries;
    entries.reserve(tables.charged_entries);
    tables.table = nullptr;
    tables.origins.clear();
    for (size_t i = 0; i < batch_.sequences.size(); ++i) {
      const Table& table = TableOf(i);
      const int32_t first = FirstLentPage(table, batch_.sequences[i], shape_.page_size);
      const int32_t end = CeilDiv(batch_.sequences[i].keys, shape_.page_size);
      tables.origins.push_back({static_cast<int32_t>(entries.size()), first * shape_.page_size});
      entries.insert(entries.end(), std::min(table.freed, end) - first, 0);
      entries.insert(entries.end(), table.pages.begin(),
                     table.pages.begin() + std::max(end - table.freed, 0));
    }
    tables.table = std::make_shared<const std::vector<int32_t>>(std::move(entries));
    tables.version = version;
  }
  return tables.table;
}

absl::Status Step::CopySharedPages() const { return CopyPages(held_, group_, sources_, targets_); }

void Step::Lengthen() const {
  for (const Write& write : writes_) {
    held_.sequences()[write.sequence]->lengths[spec_.layer->index] =
        batch_.appends[write.sequence].end();
  }
}

void Step::Commit() {
  if (checks()) return;
  if (callers_write_) held_.writer().last = *callers_write_;
  for (const Write& write : writes_) held_.sequences()[write.sequence]->last = write.id;
  if (!announces()) Lengthen();
  changes_.clear();
  if (sources_.empty()) return;
  // Until now these references kept the pages' other holders from writing to them.
  Pool& pool = held_.pool();
  const std::lock_guard lock(pool.mutex);
  for (const int32_t page : sources_) pool.pages[group_].Drop(page);
  pool.charge.Remove(std::ssize(sources_) * kBytesPerEntry);
}

Step::~Step() {
  if (changes_.empty()) return;
  Pool& pool = held_.pool();
  const std::lock_guard lock(pool.mutex);
  for (auto change = changes_.rbegin(); change != changes_.rend(); ++change) {
    Table& table = *change->table;
    pool.pages[group_].Drop(std::exchange(table.at(change->index), change->old_page));
    if (change->old_page < 0) table.pages.pop_back();
    ++table.version;
  }
  pool.charge.Remove(std::ssize(changes_) * kBytesPerEntry);
}

}  // namespace attnd::store
