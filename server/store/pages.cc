#include "server/store/pages.h"

#include <algorithm>
#include <cstring>

#include "kernels/api/status_macros.h"

namespace attnd::store {
namespace {

constexpr int64_t kChunkBytes = 16 << 20;
constexpr size_t kMostBlocks = 1 << 16;  // For one Device::Copy.

int64_t PagesPerChunk(int64_t page_bytes, int64_t pages) {
  return std::min(pages, std::max<int64_t>(1, kChunkBytes / page_bytes));
}

void AddBlocks(void* base, PageList pages, int64_t page_bytes, std::vector<void*>& blocks) {
  for (const int32_t page : pages) blocks.push_back(static_cast<char*>(base) + page * page_bytes);
}

// Turns each page's [rows, columns] vectors into [columns, rows].
void Transpose(char* to, const char* from, int64_t pages, int64_t page_bytes, int64_t rows,
               int64_t columns) {
  const int64_t vector = page_bytes / (rows * columns);
  for (int64_t page = 0; page < pages; ++page, to += page_bytes) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column, from += vector) {
        std::memcpy(to + (column * rows + row) * vector, from, vector);
      }
    }
  }
}

// Calls move(blocks, staging, page_bytes, is_v, offset) for each chunk of K and then of V. `offset`
// is the chunk's in the host's tensor.
template <typename Move>
absl::Status ForChunks(const Visit& visit, const Layer& layer, PageList pages, const Move& move) {
  const PageBytes bytes = visit.pool().layout.page_bytes[layer.group];
  const CacheLayer cache = layer.In(visit.memory());
  std::vector<char> staging(StagingBytes(bytes, std::ssize(pages)));
  std::vector<void*> blocks;
  for (const bool is_v : {false, true}) {
    const int64_t page_bytes = is_v ? bytes.v : bytes.k;
    if (page_bytes == 0) continue;
    const int64_t step = std::ssize(staging) / page_bytes;
    for (int64_t first = 0; first < std::ssize(pages); first += step) {
      blocks.clear();
      AddBlocks(is_v ? cache.v : cache.k,
                pages.subspan(first, std::min(step, std::ssize(pages) - first)), page_bytes,
                blocks);
      ATTND_TRY(move(blocks, staging.data(), page_bytes, is_v, first * page_bytes));
    }
  }
  return absl::OkStatus();
}

}  // namespace

int64_t StagingBytes(const PageBytes& page, int64_t pages) {
  const int64_t larger = std::max(page.k, page.v);
  return PagesPerChunk(larger, pages) * larger;
}

absl::Status ReadPages(const Visit& visit, const Layer& layer, PageList pages, void* k, void* v) {
  const GroupSpec& group = visit.pool().spec.groups[layer.group];
  const auto read = [&](std::span<void* const> blocks, char* staging, int64_t page_bytes, bool is_v,
                        int64_t offset) {
    ATTND_TRY(visit.pool().device->Gather(staging, blocks, page_bytes));
    Transpose(static_cast<char*>(is_v ? v : k) + offset, staging, std::ssize(blocks), page_bytes,
              group.kv_heads, group.page_size);
    return absl::OkStatus();
  };
  return ForChunks(visit, layer, pages, read);
}

absl::Status WritePages(const Visit& visit, const Layer& layer, PageList pages, const void* k,
                        const void* v) {
  const GroupSpec& group = visit.pool().spec.groups[layer.group];
  const auto write = [&](std::span<void* const> blocks, char* staging, int64_t page_bytes,
                         bool is_v, int64_t offset) {
    Transpose(staging, static_cast<const char*>(is_v ? v : k) + offset, std::ssize(blocks),
              page_bytes, group.page_size, group.kv_heads);
    return visit.pool().device->Scatter(blocks, staging, page_bytes);
  };
  return ForChunks(visit, layer, pages, write);
}

absl::Status CopyPages(const Visit& visit, int32_t group, PageList sources, PageList targets) {
  const Pool& pool = visit.pool();
  const PageBytes bytes = pool.layout.page_bytes[group];
  for (const auto& [half, page_bytes] :
       {std::pair{&CacheLayer::k, bytes.k}, std::pair{&CacheLayer::v, bytes.v}}) {
    if (page_bytes == 0 || sources.empty()) continue;
    std::vector<void*> from;
    std::vector<void*> to;
    size_t layers_left = pool.spec.groups[group].layers.size();
    for (const Layer& layer : pool.layout.layers) {
      if (layer.group != group) continue;
      AddBlocks(layer.In(visit.memory()).*half, sources, page_bytes, from);
      AddBlocks(layer.In(visit.memory()).*half, targets, page_bytes, to);
      if (--layers_left > 0 && from.size() < kMostBlocks) continue;
      ATTND_TRY(pool.device->Copy(to, from, page_bytes));
      from.clear();
      to.clear();
    }
  }
  return absl::OkStatus();
}

absl::Status WriteOnce(const Visit& visit, uint64_t writer, const WriteId& id,
                       const std::function<absl::Status()>& write) {
  ATTND_ASSIGN(const bool retry, visit.writer().IsRetry(id, "writer", writer));
  if (retry) return absl::OkStatus();
  ATTND_TRY(write());
  visit.writer().last = id;
  return absl::OkStatus();
}

}  // namespace attnd::store
