#include "server/store/kv/pages.h"

#include <algorithm>
#include <cstring>

#include "kernels/base/status_macros.h"

namespace attnd::store {
namespace {

constexpr int64_t kChunkBytes = 16 << 20;
constexpr int64_t kMostBlocks = 1 << 16;  // For one call of the device.

int64_t PagesPerChunk(int64_t page_bytes, int64_t pages) {
  return std::min(pages, std::max<int64_t>(1, kChunkBytes / page_bytes));
}

// One part of a layer's pages, as blocks: one for a page, or for each of its heads.
class PartBlocks {
 public:
  PartBlocks(const SequenceLock& held, const Layer& layer, Part part)
      : base_(static_cast<char*>(held.memory()) + layer.offsets[part].value_or(0)),
        head_stride_(layer.head_stride),
        page_blocks_(head_stride_ == 0 ? 1 : held.pool().spec.groups[layer.group].kv_heads),
        block_bytes_(held.pool().layout.page_bytes[layer.group][part] / page_blocks_) {}

  int64_t block_bytes() const { return block_bytes_; }
  int64_t page_bytes() const { return block_bytes_ * page_blocks_; }
  int64_t most_pages() const { return std::max<int64_t>(kMostBlocks / page_blocks_, 1); }

  // End to end, a page's blocks are [head, token, D].
  void AddBlocks(int32_t page, std::vector<void*>& blocks) const {
    for (int64_t i = 0; i < page_blocks_; ++i) {
      blocks.push_back(base_ + i * head_stride_ + page * block_bytes_);
    }
  }

 private:
  char* base_;
  int64_t head_stride_;
  int64_t page_blocks_;
  int64_t block_bytes_;
};

// One part of some pages, on its way between the device and the host's tensor.
struct Chunk {
  std::span<void* const> blocks;
  int64_t block_bytes;
  int64_t pages;
  int64_t page_bytes;
  char* staging;
  Part part;
  int64_t offset;  // In the tensor.
};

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

// Calls `move` for each chunk of each part.
template <typename Move>
absl::Status ForChunks(const SequenceLock& held, const Layer& layer, PageList pages,
                       const Move& move) {
  std::vector<char> staging(
      StagingBytes(held.pool().layout.page_bytes[layer.group], std::ssize(pages)));
  std::vector<void*> blocks;
  for (const Part part : kParts) {
    const PartBlocks stored(held, layer, part);
    const int64_t page_bytes = stored.page_bytes();
    if (page_bytes == 0) continue;
    const int64_t step = std::min(std::ssize(staging) / page_bytes, stored.most_pages());
    for (int64_t first = 0; first < std::ssize(pages); first += step) {
      const int64_t count = std::min(step, std::ssize(pages) - first);
      blocks.clear();
      for (const int32_t page : pages.subspan(first, count)) stored.AddBlocks(page, blocks);
      ATTND_TRY(move(Chunk{blocks, stored.block_bytes(), count, page_bytes, staging.data(), part,
                           first * page_bytes}));
    }
  }
  return absl::OkStatus();
}

}  // namespace

int64_t StagingBytes(const PageBytes& page, int64_t pages) {
  const int64_t largest = std::ranges::max(page);
  return PagesPerChunk(largest, pages) * largest;
}

absl::Status ReadPages(const SequenceLock& held, const Layer& layer, PageList pages,
                       const ByPart<void*>& targets) {
  const GroupSpec& group = held.pool().spec.groups[layer.group];
  const auto read = [&](const Chunk& chunk) {
    ATTND_TRY(held.pool().device->Gather(chunk.staging, chunk.blocks, chunk.block_bytes));
    Transpose(static_cast<char*>(targets[chunk.part]) + chunk.offset, chunk.staging, chunk.pages,
              chunk.page_bytes, group.kv_heads, group.page_size);
    return absl::OkStatus();
  };
  return ForChunks(held, layer, pages, read);
}

absl::Status WritePages(const SequenceLock& held, const Layer& layer, PageList pages,
                        const ByPart<const void*>& sources) {
  const GroupSpec& group = held.pool().spec.groups[layer.group];
  const auto write = [&](const Chunk& chunk) {
    Transpose(chunk.staging, static_cast<const char*>(sources[chunk.part]) + chunk.offset,
              chunk.pages, chunk.page_bytes, group.page_size, group.kv_heads);
    return held.pool().device->Scatter(chunk.blocks, chunk.staging, chunk.block_bytes);
  };
  return ForChunks(held, layer, pages, write);
}

absl::Status CopyPages(const SequenceLock& held, int32_t group, PageList sources,
                       PageList targets) {
  const Pool& pool = held.pool();
  if (sources.empty()) return absl::OkStatus();
  for (const Part part : kParts) {
    if (pool.layout.page_bytes[group][part] == 0) continue;
    std::vector<void*> from;
    std::vector<void*> to;
    size_t left = pool.spec.groups[group].layers.size() * sources.size();
    for (const Layer& layer : pool.layout.layers) {
      if (layer.group != group) continue;
      const PartBlocks stored(held, layer, part);
      for (size_t i = 0; i < sources.size(); ++i) {
        stored.AddBlocks(sources[i], from);
        stored.AddBlocks(targets[i], to);
        if (--left > 0 && std::ssize(from) < kMostBlocks) continue;
        ATTND_TRY(pool.device->Copy(to, from, stored.block_bytes()));
        from.clear();
        to.clear();
      }
    }
  }
  return absl::OkStatus();
}

absl::Status WriteOnce(const SequenceLock& held, uint64_t writer, const WriteId& id,
                       const std::function<absl::Status()>& write) {
  ATTND_ASSIGN(const bool retry, held.writer().IsRetry(id, "writer", writer));
  if (retry) return absl::OkStatus();
  ATTND_TRY(write());
  held.writer().last = id;
  return absl::OkStatus();
}

}  // namespace attnd::store
