// Computes items of few rows, whose time goes to reading K and V. Each byte is read once from
// memory, in place, and a tile stays in the core's cache for the item's other panels. Memory never
// idles: V is fetched while K is multiplied, and the next tile's K while V is.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "kernels/cpu/attention/kernel.h"
#include "kernels/cpu/simd/scratch.h"

namespace attnd::cpu {
namespace {

// A tile is long enough to cover memory's latency, and is a whole number of lines of scores.
int32_t TileKeysFor(int lanes) { return RoundUp(32, lanes); }
// The rows that a product may read of such a tile.
int32_t TileRowsFor(int lanes) { return RoundUp(TileKeysFor(lanes), kStoredRowsStep); }
constexpr int32_t kMostTileRows = kMostLanes;
// A group of 8 heads with kMaxDecodeQueries queries.
constexpr int32_t kItemRows = 64;
// Starting and merging a split costs about as much as 32 keys.
constexpr int32_t kSplitKeys = 256;

using RowPointers = std::array<const char*, kMostTileRows>;

// How the rows of K or of V are read.
class Side {
 public:
  Side(DType type, int32_t dim, int lanes)
      : type_(type),
        dim_(dim),
        bytes_(dim * SizeOf(type)),
        chunk_(2 * lanes),
        tile_keys_(TileKeysFor(lanes)),
        tile_rows_(TileRowsFor(lanes)),
        padded_(dim < chunk_ ? tile_rows_ * chunk_ * SizeOf(type) : 0) {
    const int32_t last = std::max(dim - chunk_, 0);
    for (int32_t d = 0; d < dim; ++d) {
      const int32_t chunk = d / chunk_;
      const int32_t within = d - std::min(chunk * chunk_, last);
      lane_of_[d] = type == DType::kBF16 ? within % 2 * lanes + within / 2 : within;
    }
  }

  // The floats that a row takes in a panel's queries or output.
  int32_t floats() const { return RoundUp(dim_, chunk_); }

  // Calls visit(d, index) for each element of a panel's row, with its index in queries or output.
  template <typename Visit>
  void ForEach(const RowPanel& rows, int32_t column, Visit visit) const {
    for (int32_t first = 0; first < dim_; first += chunk_) {
      const int32_t start = first * rows.width + column * chunk_;
      const int32_t end = std::min(first + chunk_, dim_);
      for (int32_t d = first; d < end; ++d) visit(d, start + lane_of_[d]);
    }
  }

  // The cache lines in a row, and those that a product is given to prefetch over a whole tile.
  int32_t row_lines() const { return CeilDiv(bytes_, kCacheLine); }
  int32_t tile_lines() const { return tile_keys_ * floats() * SizeOf(type_) / kCacheLine; }

  // Rows narrower than a chunk are read from a copy that is padded with zeros.
  StoredRows Read(RowPointers& rows, int count) {
    for (int i = 0; i < tile_rows_ && !padded_.empty(); ++i) {
      char* copy = &padded_[i * chunk_ * SizeOf(type_)];
      std::memcpy(copy, rows[i], bytes_);
      rows[i] = copy;
    }
    return {type_, rows.data(), count, std::max(dim_, chunk_)};
  }

 private:
  DType type_;
  int32_t dim_;
  int32_t bytes_;
  int32_t chunk_;
  int32_t tile_keys_;
  int32_t tile_rows_;
  std::vector<char> padded_;
  std::array<uint8_t, kMaxHeadDim> lane_of_;  // Each element's lane within its chunk.
};

struct Tile {
  KeyRange keys;
  RowPointers k;  // Rows past the last key repeat the first.
  RowPointers v;

  void Locate(const ItemRows& source, int32_t first, int32_t size) {
    keys = {first, std::min(first + size, source.item().keys.end)};
    if (keys.size() == 0) return;
    source.Locate(keys, k.data(), v.data());
    for (RowPointers* rows : {&k, &v}) {
      std::fill_n(rows->begin() + keys.size(), RoundUp(size, kStoredRowsStep) - keys.size(),
                  rows->front());
    }
  }
};

class DecodeDriver {
 public:
  DecodeDriver(const MicroKernels& micro, PassRun& run, Worker& worker)
      : micro_(micro),
        run_(run),
        tile_keys_(TileKeysFor(micro.lanes)),
        unit_(run.problem.kv_dtype() == DType::kFp8 ? kFp8Unit : 1),
        keys_(run.problem.kv_dtype(), run.problem.key_dim, micro.lanes),
        values_(run.problem.kv_dtype(), run.problem.value_dim, micro.lanes),
        upcoming_(2 * std::max(keys_.tile_lines() + values_.tile_lines(),
                               tile_keys_ * (keys_.row_lines() + values_.row_lines())),
                  reinterpret_cast<const char*>(this)) {
    Scratch::Divide(worker.scratch(), [&](Scratch& scratch) {
      float* scores = scratch.Take(kMostTileRows * kDecodePanelRows);
      for (RowPanel& rows : panels_) {
        rows.panel.vectors = 1;
        rows.panel.queries = scratch.Take(keys_.floats() * kDecodePanelRows);
        rows.panel.scores = scores;
        rows.panel.output = scratch.Take(values_.floats() * kDecodePanelRows);
        scratch.TakeLines(rows.panel, micro.lanes);
      }
    });
  }

  void Start(const ItemRows& source) {
    const WorkItem& item = source.item();
    active_ = std::span(panels_).first(CeilDiv(item.rows(), kDecodePanelRows));
    for (size_t i = 0; i < active_.size(); ++i) Begin(source, active_[i], i * kDecodePanelRows);
    tile_->Locate(source, item.keys.begin, tile_keys_);
  }

  bool Step(const ItemRows& source) {
    const Tile& tile = *tile_;
    if (tile.keys.size() <= 0) return false;
    next_->Locate(source, tile.keys.end, tile_keys_);
    ListUpcoming(tile, next_->keys.size() > 0 ? *next_ : tile);
    const StoredRows keys = keys_.Read(tile_->k, tile.keys.size());
    const StoredRows values = values_.Read(tile_->v, tile.keys.size());
    Upcoming lines = upcoming_.data();
    for (const RowPanel& rows : active_) {
      micro_.score_stored(rows.panel, keys, source.score_scale() * unit_, lines);
      source.ToProbabilities(rows, tile.keys);
      micro_.accumulate_stored(rows.panel, values, lines + keys_.tile_lines());
      lines = &upcoming_[upcoming_.size() / 2];
    }
    std::swap(tile_, next_);
    return true;
  }

  void End(const ItemRows& source) {
    for (const RowPanel& rows : active_) Finish(source, rows);
    if (source.item().splits > 1) run_.partials.End(source);
  }

 private:
  void Begin(const ItemRows& source, RowPanel& rows, int32_t first) const {
    Panel& panel = rows.panel;
    rows.first = first;
    rows.count = std::min(kDecodePanelRows, source.item().rows() - first);
    rows.width = std::bit_ceil<uint32_t>(rows.count);
    panel.line_keys = micro_.lanes / rows.width;
    source.Begin(rows);
    // Where chunks overlap, zeros keep the elements from counting twice.
    std::fill_n(panel.queries, keys_.floats() * rows.width, 0.0F);
    std::fill_n(panel.output, values_.floats() * rows.width, 0.0F);
    std::array<float, kMaxHeadDim> query;
    for (int32_t column = 0; column < rows.count; ++column) {
      source.WidenQuery(first + column, query.data());
      keys_.ForEach(rows, column, [&](int d, int index) { panel.queries[index] = query[d]; });
    }
  }

  void ListUpcoming(const Tile& tile, const Tile& next) {
    const char** lines = upcoming_.data();
    if (!run_.problem.v_in_k) {
      micro_.list_lines(tile.v.data(), tile_keys_, values_.row_lines(), lines);
      lines += tile_keys_ * values_.row_lines();
    }
    micro_.list_lines(next.k.data(), tile_keys_, keys_.row_lines(), lines);
  }

  void Finish(const ItemRows& source, const RowPanel& rows) const {
    const Panel& panel = rows.panel;
    std::array<float, kMaxHeadDim> output;
    for (int32_t column = 0; column < rows.count; ++column) {
      RowState state{.max = panel.max[column], .sum = 0, .output = output.data()};
      for (int lane = column; lane < micro_.lanes; lane += rows.width) state.sum += panel.sum[lane];
      values_.ForEach(rows, column,
                      [&](int d, int index) { output[d] = panel.output[index] * unit_; });
      if (source.item().splits > 1) {
        run_.partials.Keep(source.item(), rows.first + column, state);
      } else {
        source.Finish(rows.first + column, state);
      }
    }
  }

  const MicroKernels& micro_;
  PassRun& run_;
  const int32_t tile_keys_;
  const float unit_;
  Side keys_;
  Side values_;
  // The cache lines to prefetch. Only the first panel fetches new lines, from the first half of
  // this list. All other entries name a line that is cached already.
  std::vector<const char*> upcoming_;
  std::array<RowPanel, kItemRows / kDecodePanelRows> panels_;
  std::span<RowPanel> active_;  // The panels that the item fills.
  std::array<Tile, 2> tiles_;
  Tile* tile_ = &tiles_[0];
  Tile* next_ = &tiles_[1];
};

class DecodeKernel final : public CpuKernel {
 public:
  explicit DecodeKernel(const MicroKernels& micro) : micro_(micro) {}

  std::string name() const override { return std::string(micro_.name) + "-decode"; }
  bool for_decode() const override { return true; }

  Tiling TilingFor(const Problem& /*problem*/) const override {
    return {.rows = kItemRows,
            .keys = TileKeysFor(micro_.lanes),
            .row_step = kDecodePanelRows,
            .fold_heads = true,
            .split_keys = kSplitKeys};
  }

  void Work(PassRun& run, Worker& worker) const override {
    Drive<DecodeDriver>(micro_, run, worker);
  }

 private:
  MicroKernels micro_;
};

}  // namespace

std::unique_ptr<Kernel> MakeDecodeKernel(const MicroKernels& micro) {
  return std::make_unique<DecodeKernel>(micro);
}

}  // namespace attnd::cpu
