// Device copies of the tables that every layer of a step sends again: sequences, items, pages,
// slots, sinks and scales.
#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/api/problem.h"
#include "kernels/gpu/kernels/pieces.h"
#include "kernels/gpu/stream_context.h"

namespace attnd::gpu {

// For one stream context. A copy is complete in that stream context's stream order, and lasts until
// Trim. An empty table gives null. Not thread-safe.
class TableCache {
 public:
  explicit TableCache(StreamContext& context) : context_(context) {}
  TableCache(const TableCache&) = delete;
  TableCache& operator=(const TableCache&) = delete;
  ~TableCache();

  // Found by its bytes.
  template <typename T>
  absl::Status Get(std::span<const T> table, const T*& copy) {
    const std::string_view bytes(reinterpret_cast<const char*>(table.data()), table.size_bytes());
    const absl::StatusOr<const void*> found = Get(bytes, nullptr);
    copy = static_cast<const T*>(found.value_or(nullptr));
    return found.status();
  }
  // A plan's lists, in the order of its pieces.
  template <typename T>
  absl::Status Get(const std::vector<std::vector<T>>& lists, std::span<const Piece> pieces,
                   const T*& copy) {
    if (lists.size() == 1) return Get<T>(lists.front(), copy);
    std::vector<T> joined;
    joined.reserve(pieces.back().offset + pieces.back().domains.total());
    for (const Piece& piece : pieces) {
      for (uint32_t domain = 0; domain < lists.size(); ++domain) {
        const std::span<const T> own = piece.Of(lists, domain);
        joined.insert(joined.end(), own.begin(), own.end());
      }
    }
    return Get<T>(joined, copy);
  }
  // Found by its address, since it may be too large to compare for each layer.
  absl::Status Get(const PageTable& table, const int32_t*& copy);

  // Drops the least recently used, down to `most_bytes`. No kernel may be reading any.
  void Trim(int64_t most_bytes);

 private:
  struct Entry {
    std::string content;  // Empty for a page table.
    PageTable table;      // Held, so that no other takes its address.
    int64_t bytes = 0;
    void* copy = nullptr;
  };

  absl::StatusOr<const void*> Get(std::string_view bytes, const PageTable& table);
  void DropLast();

  StreamContext& context_;
  std::list<Entry> entries_;  // The most recently used first.
  int64_t bytes_ = 0;
};

}  // namespace attnd::gpu
