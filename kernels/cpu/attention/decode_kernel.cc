// Computes items of few rows, whose time goes to reading K and V. Each byte is read once from
// memory, in place, and a tile stays in the core's cache for the item's other panels. Memory never
// idles: the products prefetch the lines that come most of a tile later.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "kernels/cpu/attention/drive.h"
#include "kernels/cpu/attention/kernel.h"
#include "kernels/cpu/simd/scratch.h"

namespace attnd::cpu {
namespace {

// A tile is a whole number of lines of scores. Its K and V take about 32 KiB, which covers memory's
// latency and fits L1.
int32_t TileKeysFor(const Problem& problem, int lanes) {
  const uint32_t bytes = (problem.key_dim + problem.value_dim) * SizeOf(problem.kv_dtype());
  return RoundUp(std::clamp<int32_t>(std::bit_floor((32 << 10) / bytes), 32, 128), lanes);
}
// The rows that a product may read of such a tile.
int32_t TileRowsFor(int32_t tile_keys) { return RoundUp(tile_keys, kStoredRowsStep); }
// A group of 8 heads with kMaxDecodeQueries queries.
constexpr int32_t kItemRows = 64;
// Starting and merging a split costs about as much as 32 keys.
constexpr int32_t kSplitKeys = 256;

using RowPointers = std::array<const char*, kMostStoredRows>;
using Scales = std::array<float, kMostStoredRows + kMostLanes>;

// How the rows of K or of V are read.
class Side {
 public:
  Side(DType type, int32_t dim, int lanes, int32_t tile_keys)
      : type_(type),
        dim_(dim),
        bytes_(dim * SizeOf(type)),
        chunk_(2 * lanes),
        tile_rows_(TileRowsFor(tile_keys)),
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

  // The bytes that a product reads of a row.
  int32_t read_bytes() const { return floats() * SizeOf(type_); }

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
  int32_t tile_rows_;
  std::vector<char> padded_;
  std::array<uint8_t, kMaxHeadDim> lane_of_;  // Each element's lane within its chunk.
};

struct Tile {
  KeyRange keys;
  RowPointers k;  // Rows past the last key repeat the first.
  RowPointers v;
  TokenScales scales;

  void Locate(const ItemRows& source, int32_t first, int32_t size) {
    keys = {first, std::min(first + size, source.item().keys.end)};
    if (keys.size() == 0) return;
    source.Locate(keys, k.data(), v.data(), &scales);
    for (RowPointers* rows : {&k, &v}) {
      std::fill_n(rows->begin() + keys.size(), TileRowsFor(size) - keys.size(), rows->front());
    }
  }
};

class DecodeDriver {
 public:
  // Records have several scales, so a tile of them is first copied as `widened`.
  DecodeDriver(const MicroKernels& micro, const PassRun& run, Worker& worker, DType widened)
      : micro_(micro),
        run_(run),
        by_token_(run.problem.scaling == Scaling::kByToken),
        records_(run.problem.scaling == Scaling::kMlaRecord),
        type_(records_ ? widened : run.problem.kv_dtype()),
        tile_keys_(TileKeysFor(run.problem, micro.lanes)),
        unit_(type_ == DType::kFp8 ? kFp8Unit : 1),
        repeats_(micro.drops_prefetches && (run.problem.paged() || run.problem.kv_heads == 1)),
        keys_(type_, run.problem.key_dim, micro.lanes, tile_keys_),
        values_(type_, run.problem.value_dim, micro.lanes, tile_keys_),
        key_pieces_(CeilDiv(run.problem.key_bytes(), Upcoming::kPieceBytes)),
        value_pieces_(
            run.problem.v_in_k ? 0 : CeilDiv(run.problem.value_bytes(), Upcoming::kPieceBytes)),
        tile_pieces_(int64_t{tile_keys_} * (key_pieces_ + value_pieces_)),
        upcoming_(Upcoming::kBehind + 2 * tile_pieces_) {
    Scratch::Divide(worker.scratch(), [&](Scratch& scratch) {
      if (records_) copies_ = scratch.TakeBytes(int64_t{tile_keys_} * keys_.read_bytes());
      for (RowPanel& rows : panels_) {
        rows.panel.vectors = 1;
        rows.panel.queries = scratch.Take(keys_.floats() * kDecodePanelRows);
        rows.panel.scores = scratch.Take(TileRowsFor(tile_keys_) * kDecodePanelRows);
        rows.panel.output = scratch.Take(values_.floats() * kDecodePanelRows);
        scratch.TakeLines(rows.panel, micro.lanes);
      }
    });
  }

  void Start(const ItemRows& source) {
    const WorkItem& item = source.item();
    active_ = std::span(panels_).first(CeilDiv(item.rows(), kDecodePanelRows));
    for (size_t i = 0; i < active_.size(); ++i) Begin(source, active_[i], i * kDecodePanelRows);
    const int64_t read_bytes =
        std::ssize(active_) * tile_keys_ * (keys_.read_bytes() + values_.read_bytes());
    pace_ = Upcoming::kRunCredit * tile_pieces_ / Upcoming::kRunPieces / read_bytes;
    tile_->Locate(source, item.keys.begin, tile_keys_);
    if (tile_->keys.size() > 0) ListUpcoming(*tile_);
  }

  bool Step(const ItemRows& source) {
    const Tile& tile = *tile_;
    if (tile.keys.size() <= 0) return false;
    next_->Locate(source, tile.keys.end, tile_keys_);
    ListUpcoming(next_->keys.size() > 0 ? *next_ : tile);
    if (records_) CopyRecords(source, *tile_);
    const StoredRows keys = keys_.Read(tile_->k, tile.keys.size());
    const StoredRows values = values_.Read(tile_->v, tile.keys.size());
    // A piece is first requested five eighths of a tile before it is read. A copy needs all of
    // them.
    Upcoming ahead{.pieces = &upcoming_[Upcoming::kBehind + tile_pieces_ * (records_ ? 8 : 5) / 8],
                   .pace = pace_,
                   .repeats = repeats_};
    tile.scales.Prefetch();  // Again, as the core may have dropped the requests.
    for (const RowPanel& rows : active_) {
      micro_.score_stored(rows.panel, keys, source.score_scale() * unit_, ahead);
    }
    ReadScales(tile);
    for (const RowPanel& rows : active_) {
      ScaleKeys(rows, k_scales_, keys.count);
      source.ToProbabilities(rows, tile.keys);
      ScaleKeys(rows, v_scales_, keys.count);
      micro_.accumulate_stored(rows.panel, values, ahead);
    }
    std::swap(tile_, next_);
    return true;
  }

  void End(const ItemRows& source, Partials& partials) {
    for (const RowPanel& rows : active_) Finish(source, rows, partials);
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

  // A key's scale multiplies its scores, and a value's its probabilities. Those past the last key
  // must stay 0, whatever an earlier tile's scales were.
  void ReadScales(const Tile& tile) {
    if (!by_token_) return;
    tile.scales.Read(k_scales_.data(), v_scales_.data());
    std::fill(v_scales_.begin() + tile.keys.size(), v_scales_.begin() + tile_keys_, 0.0F);
  }

  void ScaleKeys(const RowPanel& rows, const Scales& scales, int32_t keys) const {
    if (by_token_)
      micro_.scale_keys(rows.panel, scales.data(), CeilDiv(keys, rows.panel.line_keys));
  }

  // Points the tile's rows to their copies.
  void CopyRecords(const ItemRows& source, Tile& tile) const {
    const int32_t dim = run_.problem.key_dim;
    tile.k.fill(copies_);
    for (int64_t i = 0; i < tile.keys.size(); ++i) {
      char* const copy = copies_ + i * keys_.read_bytes();
      type_ == DType::kBF16 ? source.RowAsBf16(tile.v[i], dim, copy)
                            : source.WidenRow(tile.v[i], dim, 1, reinterpret_cast<float*>(copy));
      tile.k[i] = copy;
    }
    tile.v = tile.k;
  }

  // The list's second tile becomes its first, and `next` its second.
  void ListUpcoming(const Tile& next) {
    const char** pieces = std::copy(upcoming_.data() + tile_pieces_,
                                    upcoming_.data() + upcoming_.size(), upcoming_.data());
    micro_.list_pieces(next.k.data(), tile_keys_, key_pieces_, pieces);
    if (run_.problem.v_in_k) return;
    micro_.list_pieces(next.v.data(), tile_keys_, value_pieces_, pieces + tile_keys_ * key_pieces_);
  }

  void Finish(const ItemRows& source, const RowPanel& rows, Partials& partials) const {
    const Panel& panel = rows.panel;
    std::array<float, kMaxHeadDim> output;
    for (int32_t column = 0; column < rows.count; ++column) {
      RowState state{.max = panel.max[column], .sum = 0, .output = output.data()};
      for (int lane = column; lane < micro_.lanes; lane += rows.width) state.sum += panel.sum[lane];
      values_.ForEach(rows, column,
                      [&](int d, int index) { output[d] = panel.output[index] * unit_; });
      partials.EndRow(source, rows.first + column, state);
    }
  }

  const MicroKernels& micro_;
  const PassRun& run_;
  const bool by_token_;
  const bool records_;
  const DType type_;  // What the products read.
  const int32_t tile_keys_;
  const float unit_;
  // As in Upcoming. Rows that lie between other heads' fall into too few of L1's sets for that.
  const bool repeats_;
  Side keys_;
  Side values_;
  const int32_t key_pieces_;  // Of a row.
  const int32_t value_pieces_;
  const int64_t tile_pieces_;          // Of K and V.
  std::vector<const char*> upcoming_;  // Those of this tile and the next, after some earlier ones.
  int64_t pace_ = 0;                   // It spreads a tile's pieces over all panels' products.
  std::array<RowPanel, kItemRows / kDecodePanelRows> panels_;
  std::span<RowPanel> active_;  // The panels that the item fills.
  char* copies_ = nullptr;
  Scales k_scales_ = {};
  Scales v_scales_ = {};
  std::array<Tile, 2> tiles_;
  Tile* tile_ = &tiles_[0];
  Tile* next_ = &tiles_[1];
};

class DecodeKernel final : public CpuKernel {
 public:
  DecodeKernel(const MicroKernels& micro, bool only_bf16) : micro_(micro), only_bf16_(only_bf16) {}

  std::string name() const override { return std::string(micro_.name) + "-decode"; }
  bool for_decode() const override { return true; }
  bool Supports(const Problem& problem) const override {
    return !only_bf16_ || problem.dtype == DType::kBF16;
  }

  Tiling TilingFor(const Problem& problem) const override {
    return {.rows = kItemRows,
            .keys = TileKeysFor(problem, micro_.lanes),
            .row_step = kDecodePanelRows,
            .fold_heads = true,
            .split_keys = kSplitKeys};
  }

  void Work(PassRun& run, Worker& worker) const override {
    Drive<DecodeDriver>(micro_, run, worker, only_bf16_ ? DType::kBF16 : DType::kF32);
  }

 private:
  MicroKernels micro_;
  bool only_bf16_;
};

}  // namespace

std::unique_ptr<Kernel> MakeDecodeKernel(const MicroKernels& micro) {
  return std::make_unique<DecodeKernel>(micro, /*only_bf16=*/false);
}

std::unique_ptr<Kernel> MakeDecodeKernel(MicroKernels micro, const DecodeProducts& products) {
  micro.name = products.name;
  micro.score_stored = products.score;
  micro.accumulate_stored = products.accumulate;
  return std::make_unique<DecodeKernel>(micro, /*only_bf16=*/true);
}

}  // namespace attnd::cpu
