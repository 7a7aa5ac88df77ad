// A least-recently-used set of tiles, bounded by their bytes.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace attnd::scheduler {

class TileCache {
 public:
  explicit TileCache(int64_t capacity_bytes) : free_bytes_(capacity_bytes) {}

  // Makes the tile the most recently used, and returns whether it was there already.
  bool Read(uint64_t tile, int64_t bytes) {
    const auto [found, missed] = index_.try_emplace(tile, 0);
    if (missed) {
      found->second = NewNode(tile, bytes);
    } else {
      Unlink(found->second);
    }
    LinkAsNewest(found->second);
    while (free_bytes_ < 0 || index_.size() > kMostTiles) EvictOldest();
    return !missed;
  }

 private:
  // Bounds the model's own memory when tiles are tiny. 128 MiB holds this many of 2 KiB.
  static constexpr size_t kMostTiles = 1 << 16;

  // A ring through node 0, which holds no tile: its `older` is the newest, its `newer` the oldest.
  struct Node {
    uint64_t tile = 0;
    int64_t bytes = 0;
    uint32_t older = 0;
    uint32_t newer = 0;
  };

  uint32_t NewNode(uint64_t tile, int64_t bytes) {
    if (spare_.empty()) {
      spare_.push_back(nodes_.size());
      nodes_.emplace_back();
    }
    const uint32_t node = spare_.back();
    spare_.pop_back();
    nodes_[node] = {.tile = tile, .bytes = bytes};
    free_bytes_ -= bytes;
    return node;
  }

  void Unlink(uint32_t node) {
    nodes_[nodes_[node].older].newer = nodes_[node].newer;
    nodes_[nodes_[node].newer].older = nodes_[node].older;
  }

  void LinkAsNewest(uint32_t node) {
    nodes_[node].older = nodes_[0].older;
    nodes_[node].newer = 0;
    nodes_[nodes_[0].older].newer = node;
    nodes_[0].older = node;
  }

  void EvictOldest() {
    const uint32_t node = nodes_[0].newer;
    Unlink(node);
    index_.erase(nodes_[node].tile);
    free_bytes_ += nodes_[node].bytes;
    spare_.push_back(node);
  }

  int64_t free_bytes_;
  std::vector<Node> nodes_ = {Node{}};
  std::vector<uint32_t> spare_;
  absl::flat_hash_map<uint64_t, uint32_t> index_;
};

}  // namespace attnd::scheduler
