// A pool, and the sequences that live in it.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/api/backend.h"
#include "server/store/kv/layout.h"
#include "server/store/kv/page_allocator.h"
#include "server/store/kv/write_log.h"
#include "server/store/leases/lease.h"
#include "server/store/leases/quota.h"

namespace attnd::store {

// What an entry of a sequence's table may take, with its vector's spare room.
inline constexpr int64_t kBytesPerEntry = 2 * sizeof(int32_t);

struct Pool;

// One sequence's pages in one layer group.
struct Table {
  int32_t end() const { return freed + static_cast<int32_t>(pages.size()); }
  // The page that holds tokens from index * page_size on.
  int32_t& at(int32_t index) { return pages[index - freed]; }

  int32_t freed = 0;  // Leading pages that have left the window.
  std::vector<int32_t> pages;
  uint64_t version = 0;  // Rises with every change.
};

// Its lengths and tables are for the lock that has its turn.
struct StoredSequence : WriteLog {
  StoredSequence(std::shared_ptr<Pool> pool, Charge charge);

  const std::shared_ptr<Pool> pool;
  const Charge charge;
  Handle handle = 0;
  std::shared_ptr<Lease> lease;
  bool released = false;         // Guarded by the pool's mutex.
  std::vector<int32_t> lengths;  // By Layer::index.
  std::vector<Table> tables;     // For each group.
  uint64_t truncations = 0;      // After one, a position may hold another token.
};

using Sequences = std::vector<std::shared_ptr<StoredSequence>>;

struct Writer : WriteLog {
  explicit Writer(Charge charge) : charge(std::move(charge)) {}

  const Charge charge;
  Clock::time_point used;
};

// Some of a device's memory. A pool's is apart from the pool, so that a call in progress keeps it
// and an idle stream does not.
struct DeviceMemory {
  Charge charge;
  std::unique_ptr<Buffer> buffer;
};

struct Pool {
  Pool(PoolSpec spec, Layout layout, std::shared_ptr<Device> device, const Budget& records)
      : spec(std::move(spec)),
        layout(std::move(layout)),
        device(std::move(device)),
        records(records),
        charge(records) {}

  // These need the mutex.
  // Gives up table entries [first, last), counted from the first one that the table holds.
  void DropEntries(size_t group, Table& table, int64_t first, int64_t last);
  // Frees the pages of released sequences that no call is waiting for or working on.
  void FreeReleased();
  absl::StatusOr<std::shared_ptr<Writer>> FindWriter(uint64_t name);

  const PoolSpec spec;
  const Layout layout;
  const std::shared_ptr<Device> device;
  const Budget records;
  Handle handle = 0;
  std::shared_ptr<Lease> lease;

  std::mutex mutex;                      // Guards what follows.
  std::shared_ptr<DeviceMemory> memory;  // Null once the pool is deleted.
  Charge charge;                         // For the pool's records and its sequences' entries.
  std::vector<PageAllocator> pages;      // For each group, if the pages are the server's.
  int64_t sequences = 0;
  Sequences released;
  absl::flat_hash_map<uint64_t, std::shared_ptr<Writer>> writers;
};

struct PoolUse {
  std::vector<int64_t> free_pages;
  int64_t sequences = 0;
};

PoolUse UseOf(Pool& pool);

}  // namespace attnd::store
