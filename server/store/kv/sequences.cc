#include "server/store/kv/sequences.h"

#include <algorithm>
#include <utility>

#include "kernels/base/status_macros.h"

namespace attnd::store {
namespace {

absl::StatusOr<Sequences> MakeEmpty(const std::shared_ptr<Pool>& pool, int64_t count) {
  const size_t bytes = 2 * sizeof(StoredSequence) + pool->layout.layers.size() * sizeof(int32_t) +
                       pool->spec.groups.size() * sizeof(Table);
  Sequences made;
  for (int64_t i = 0; i < count; ++i) {
    Charge charge(pool->records);
    ATTND_TRY(charge.Add(static_cast<int64_t>(bytes)));
    made.push_back(std::make_shared<StoredSequence>(pool, std::move(charge)));
  }
  return made;
}

absl::Status CheckTruncate(const StoredSequence& sequence, size_t index, int64_t length,
                           const Layer* only) {
  const Pool& pool = *sequence.pool;
  for (const Layer& layer : pool.layout.layers) {
    if (sequence.lengths[layer.index] >= length || (only != nullptr && only != &layer)) continue;
    return Unmet("lengths[", index, "] is ", length, ", but layer ", layer.number, " has only ",
                 sequence.lengths[layer.index], " tokens");
  }
  if (length == 0 && only == nullptr) return absl::OkStatus();
  for (size_t group = 0; group < pool.spec.groups.size(); ++group) {
    if (only != nullptr && std::cmp_not_equal(only->group, group)) continue;
    const GroupSpec& spec = pool.spec.groups[group];
    const int64_t freed = int64_t{sequence.tables[group].freed} * spec.page_size;
    const int64_t least = freed + spec.window_left.value_or(0);
    if (freed == 0 || length >= least) continue;
    return Unmet("lengths[", index, "] is ", length, ", but must be ",
                 only == nullptr ? "0 or " : "", "at least ", least, ", as group ", group,
                 " has freed the first ", freed, " tokens");
  }
  return absl::OkStatus();
}

void Cut(StoredSequence& sequence, int32_t length, const Layer* only) {
  Pool& pool = *sequence.pool;
  ++sequence.truncations;
  std::vector<int32_t> longest(sequence.tables.size());
  for (const Layer& layer : pool.layout.layers) {
    if (only == nullptr || only == &layer) sequence.lengths[layer.index] = length;
    longest[layer.group] = std::max(longest[layer.group], sequence.lengths[layer.index]);
  }
  for (size_t group = 0; group < sequence.tables.size(); ++group) {
    Table& table = sequence.tables[group];
    if (longest[group] == 0) table.freed = 0;
    const int32_t kept = CeilDiv(longest[group], pool.spec.groups[group].page_size);
    pool.DropEntries(group, table, kept - table.freed, std::ssize(table.pages));
    ++table.version;
  }
}

}  // namespace

absl::StatusOr<Sequences> MakeSequences(const std::shared_ptr<Pool>& pool, int64_t count) {
  ATTND_ASSIGN(Sequences made, MakeEmpty(pool, count));
  const std::lock_guard lock(pool->mutex);
  pool->sequences += count;
  return made;
}

absl::StatusOr<Sequences> Fork(const SequenceLock& held) {
  const Sequences& parents = held.sequences();
  Pool& pool = held.pool();
  ATTND_ASSIGN(Sequences children, MakeEmpty(parents.front()->pool, std::ssize(parents)));
  int64_t entries = 0;
  for (const auto& parent : parents) {
    for (const Table& table : parent->tables) entries += std::ssize(table.pages);
  }
  const std::lock_guard lock(pool.mutex);
  ATTND_TRY(pool.charge.Add(entries * kBytesPerEntry));
  for (size_t i = 0; i < parents.size(); ++i) {
    children[i]->lengths = parents[i]->lengths;
    children[i]->tables = parents[i]->tables;
  }
  for (const auto& child : children) {
    for (size_t group = 0; group < child->tables.size(); ++group) {
      for (const int32_t page : child->tables[group].pages) pool.pages[group].Share(page);
    }
  }
  pool.sequences += std::ssize(children);
  return children;
}

absl::Status Truncate(const SequenceLock& held, std::span<const int64_t> lengths, uint64_t number,
                      const Layer* only) {
  const Sequences& sequences = held.sequences();
  const auto id_of = [&](size_t i) {
    return IdOfWrite(number, WriteKind::kTruncate, lengths[i], only);
  };
  // A retry finds the lengths that it asks for, so it cuts nothing.
  for (size_t i = 0; i < sequences.size(); ++i) {
    ATTND_TRY(sequences[i]->IsRetry(id_of(i), "sequence", sequences[i]->handle).status());
    ATTND_TRY(CheckTruncate(*sequences[i], i, lengths[i], only));
  }
  const std::lock_guard lock(held.pool().mutex);
  for (size_t i = 0; i < sequences.size(); ++i) {
    Cut(*sequences[i], static_cast<int32_t>(lengths[i]), only);
    sequences[i]->last = id_of(i);
  }
  return absl::OkStatus();
}

SequenceSummary Summarize(const StoredSequence& sequence) {
  SequenceSummary summary{.write_number = sequence.last.number};
  for (const Layer& layer : sequence.pool->layout.layers) {
    summary.lengths.push_back(sequence.lengths[layer.index]);
  }
  for (const Table& table : sequence.tables) summary.pages.push_back(std::ssize(table.pages));
  return summary;
}

void Release(const Sequences& sequences) {
  for (auto next = sequences.begin(); next != sequences.end();) {
    Pool& pool = *(*next)->pool;
    const std::lock_guard lock(pool.mutex);
    for (; next != sequences.end() && (*next)->pool.get() == &pool; ++next) {
      (*next)->released = true;
      pool.released.push_back(*next);
      --pool.sequences;
    }
    pool.FreeReleased();
  }
}

}  // namespace attnd::store
