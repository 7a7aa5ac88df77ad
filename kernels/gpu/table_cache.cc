#include "kernels/gpu/table_cache.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace attnd::gpu {
namespace {

// Room for the sinks and both scales of each of 128 layers.
constexpr size_t kMostEntries = 512;

}  // namespace

TableCache::~TableCache() {
  while (!entries_.empty()) DropLast();
}

absl::Status TableCache::Get(const PageTable& table, const int32_t*& copy) {
  copy = nullptr;
  if (table == nullptr) return absl::OkStatus();
  const std::string_view bytes(reinterpret_cast<const char*>(table->data()),
                               table->size() * sizeof(int32_t));
  ATTND_ASSIGN(const void* found, Get(bytes, table));
  copy = static_cast<const int32_t*>(found);
  return absl::OkStatus();
}

absl::StatusOr<const void*> TableCache::Get(std::string_view bytes, const PageTable& table) {
  if (bytes.empty()) return nullptr;
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return table != nullptr ? entry.table == table : entry.content == bytes;
  });
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
    return found->copy;
  }
  // It joins the others only once it is whole.
  std::list<Entry> added(1, {std::string(table != nullptr ? "" : bytes), table, std::ssize(bytes)});
  void*& copy = added.front().copy;
  ATTND_GPU_TRY(MallocAsync(&copy, bytes.size(), context_.stream()));
  absl::Status copied = context_.CopyIn(copy, bytes.data(), std::ssize(bytes), {});
  if (!copied.ok()) {
    Forget(ATTND_GPU(FreeAsync)(copy, context_.stream()));
    return copied;
  }
  entries_.splice(entries_.begin(), added);
  bytes_ += std::ssize(bytes);
  return copy;
}

void TableCache::Trim(int64_t most_bytes) {
  while (entries_.size() > kMostEntries || bytes_ > most_bytes) DropLast();
}

void TableCache::DropLast() {
  Forget(ATTND_GPU(FreeAsync)(entries_.back().copy, context_.stream()));
  bytes_ -= entries_.back().bytes;
  entries_.pop_back();
}

}  // namespace attnd::gpu
