#include "server/store/kv/pool.h"

#include "kernels/base/status_macros.h"

namespace attnd::store {
namespace {

constexpr size_t kMaxWriters = 1 << 16;
// No call is this late, so a writer that has been quiet for longer may be forgotten.
constexpr std::chrono::minutes kWriterMemory(10);

}  // namespace

StoredSequence::StoredSequence(std::shared_ptr<Pool> pool, Charge charge)
    : pool(std::move(pool)),
      charge(std::move(charge)),
      lengths(this->pool->layout.layers.size()),
      tables(this->pool->spec.groups.size()) {}

void Pool::DropEntries(size_t group, Table& table, int64_t first, int64_t last) {
  if (first >= last) return;
  for (int64_t entry = first; entry < last; ++entry) pages[group].Drop(table.pages[entry]);
  table.pages.erase(table.pages.begin() + first, table.pages.begin() + last);
  if (table.pages.size() < table.pages.capacity() / 4) table.pages.shrink_to_fit();
  ++table.version;
  charge.Remove((last - first) * kBytesPerEntry);
}

void Pool::FreeReleased() {
  std::erase_if(released, [this](const std::shared_ptr<StoredSequence>& sequence) {
    if (!sequence->waiters.empty()) return false;
    for (size_t group = 0; group < pages.size(); ++group) {
      Table& table = sequence->tables[group];
      DropEntries(group, table, 0, std::ssize(table.pages));
    }
    return true;
  });
}

absl::StatusOr<std::shared_ptr<Writer>> Pool::FindWriter(uint64_t name) {
  const Clock::time_point now = Clock::now();
  auto found = writers.find(name);
  if (found == writers.end()) {
    if (writers.size() == kMaxWriters) {
      absl::erase_if(writers, [now](const auto& entry) {
        const Writer& writer = *entry.second;
        return writer.waiters.empty() &&
               (writer.last.number == 0 || now - writer.used > kWriterMemory);
      });
    }
    if (writers.size() == kMaxWriters) {
      return Exhausted("order.writer is new, but the pool has had ", kMaxWriters,
                       " writers in the last ", kWriterMemory.count(), " minutes: reuse one");
    }
    Charge record(records);
    ATTND_TRY(record.Add(2 * sizeof(Writer)));
    found = writers.emplace(name, std::make_shared<Writer>(std::move(record))).first;
  }
  found->second->used = now;
  return found->second;
}

PoolUse UseOf(Pool& pool) {
  const std::lock_guard lock(pool.mutex);
  PoolUse use{.sequences = pool.sequences};
  for (const PageAllocator& group : pool.pages) use.free_pages.push_back(group.free_pages());
  return use;
}

}  // namespace attnd::store
