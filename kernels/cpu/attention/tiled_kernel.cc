// Computes items of many rows with an online softmax. A tile of K and V is copied once into
// contiguous floats, where it stays in L2 while every panel of the item passes over it.
#include <algorithm>
#include <array>
#include <span>

#include "kernels/cpu/attention/drive.h"
#include "kernels/cpu/attention/kernel.h"
#include "kernels/cpu/simd/prefetch.h"
#include "kernels/cpu/simd/quads.h"
#include "kernels/cpu/simd/scratch.h"

namespace attnd::cpu {
namespace {

// A whole number of panels and strips for every instruction set.
constexpr int32_t kTileKeys = 96;
constexpr int64_t kMostPanels = 8;
// What an item's Q and output may take of a core's L2.
constexpr int64_t kItemBytes = 384 << 10;
// From this many rows on a KV head, copying a tile costs no more than decoding it in place, where
// codes are widened again for every panel.
constexpr int32_t kTallRows = 128;
constexpr int32_t kTallQuantizedRows = 32;

// Where a tile's rows of K and V lie.
struct TileRows {
  KeyRange keys;
  std::array<const char*, kTileKeys> k;
  std::array<const char*, kTileKeys> v;
  TokenScales scales;
};

class TiledDriver {
 public:
  TiledDriver(const MicroKernels& micro, const PassRun& run, Worker& worker)
      : micro_(micro),
        problem_(run.problem),
        panel_rows_(micro.panel_vectors * micro.lanes),
        key_pitch_(Scratch::PitchFor(problem_.key_dim)),
        value_pitch_(Scratch::PitchFor(problem_.value_stride())),
        output_lines_(RoundUp(RoundUp(problem_.value_dim, micro.strip), kQuad)),
        panels_(CeilDiv(run.tiling.rows, panel_rows_)) {
    Scratch::Divide(worker.scratch(), [&](Scratch& scratch) {
      const int64_t tile_lines = kTileKeys + micro.strip;
      keys_ = scratch.Take(tile_lines * key_pitch_);
      values_ = problem_.v_in_k ? keys_ : scratch.Take(kTileKeys * value_pitch_);
      float* scores = scratch.Take(tile_lines * panel_rows_);
      for (RowPanel& rows : panels_) {
        rows.panel.line_keys = 1;
        rows.panel.queries = scratch.Take(int64_t{RoundUp(problem_.key_dim, kQuad)} * panel_rows_);
        rows.panel.scores = scores;
        rows.panel.output = scratch.Take(output_lines_ * panel_rows_);
        scratch.TakeLines(rows.panel, panel_rows_);
      }
    });
  }

  void Start(const ItemRows& source) {
    const WorkItem& item = source.item();
    active_ = std::span(panels_).first(CeilDiv(item.rows(), panel_rows_));
    int32_t first = 0;
    for (RowPanel& rows : active_) {
      rows.first = first;
      rows.count = std::min(panel_rows_, item.rows() - first);
      first += rows.count;
      Begin(source, rows);
    }
    Locate(source, item.keys.begin);
  }

  bool Step(const ItemRows& source) {
    const KeyRange tile = next_.keys;
    if (tile.size() <= 0) return false;
    LoadTile(source);
    Locate(source, tile.end);
    for (const RowPanel& rows : active_) Absorb(source, rows, tile);
    return true;
  }

  void End(const ItemRows& source, Partials& partials) {
    for (const RowPanel& rows : active_) Finish(source, rows, partials);
  }

 private:
  void Begin(const ItemRows& source, RowPanel& rows) {
    Panel& panel = rows.panel;
    panel.vectors = CeilDiv(rows.count, micro_.lanes);
    const int width = rows.width = panel.vectors * micro_.lanes;
    source.Begin(rows);
    const int dim = problem_.key_dim;
    for (int lane = 0; lane < width; lane += kQuad) {
      for (int i = 0; i < kQuad; ++i) {
        source.WidenQuery(rows.first + std::min(lane + i, rows.count - 1), &quad_[i * kMaxHeadDim]);
      }
      for (int d = 0; d < dim; d += kQuad) {
        TransposeQuad(&quad_[d], kMaxHeadDim, panel.queries + d * width + lane, width);
      }
    }
    std::fill_n(panel.output, output_lines_ * width, 0.0F);
  }

  void Locate(const ItemRows& source, int32_t first) {
    next_.keys = {first, std::min(first + kTileKeys, source.item().keys.end)};
    source.Locate(next_.keys, next_.k.data(), next_.v.data(), &next_.scales);
  }

  void LoadTile(const ItemRows& source) const {
    std::array<float, kTileKeys> k_scales = {};
    std::array<float, kTileKeys> v_scales = {};
    next_.scales.Read(k_scales.data(), v_scales.data());
    const int32_t count = next_.keys.size();
    for (int32_t i = 0; i < count; ++i) {
      if (i + kRowsAhead < count)
        source.PrefetchSoon(next_.k[i + kRowsAhead], problem_.key_bytes());
      source.WidenRow(next_.k[i], problem_.key_dim, k_scales[i], keys_ + i * key_pitch_);
      if (problem_.v_in_k) continue;
      if (i + kRowsAhead < count)
        source.PrefetchSoon(next_.v[i + kRowsAhead], problem_.value_bytes());
      source.WidenRow(next_.v[i], problem_.value_dim, v_scales[i], values_ + i * value_pitch_);
    }
  }

  void Absorb(const ItemRows& source, const RowPanel& rows, KeyRange tile) const {
    const KeyRange keys = rows.any.Within(tile);
    const int count = keys.size();
    if (count == 0) return;
    const int32_t skipped = keys.begin - tile.begin;
    const auto ahead = [&](const auto& next, int32_t bytes) {
      return source.ShareOf(rows, {next.data(), next_.keys.size(), bytes});
    };
    micro_.score(rows.panel,
                 {keys_ + skipped * key_pitch_, key_pitch_, count, problem_.key_dim,
                  ahead(next_.k, problem_.key_bytes())},
                 source.score_scale());
    source.ToProbabilities(rows, keys);
    micro_.accumulate(rows.panel, {values_ + skipped * value_pitch_, value_pitch_, count,
                                   problem_.value_dim, ahead(next_.v, problem_.value_bytes())});
  }

  void Finish(const ItemRows& source, const RowPanel& rows, Partials& partials) {
    const Panel& panel = rows.panel;
    for (int lane = 0; lane < rows.count; ++lane) {
      for (int d = 0; lane % kQuad == 0 && d < problem_.value_dim; d += kQuad) {
        TransposeQuad(panel.output + d * rows.width + lane, rows.width, &quad_[d], kMaxHeadDim);
      }
      partials.EndRow(source, rows.first + lane,
                      {panel.max[lane], panel.sum[lane], &quad_[lane % kQuad * kMaxHeadDim]});
    }
  }

  const MicroKernels& micro_;
  const Problem& problem_;
  const int32_t panel_rows_;
  const int64_t key_pitch_;
  const int64_t value_pitch_;
  const int64_t output_lines_;

  float* keys_ = nullptr;
  float* values_ = nullptr;
  std::vector<RowPanel> panels_;
  std::span<RowPanel> active_;  // The panels that the item fills.
  TileRows next_;
  QuadRows quad_ = {};
};

class TiledKernel final : public CpuKernel {
 public:
  TiledKernel(int32_t workers, const MicroKernels& micro) : workers_(workers), micro_(micro) {}

  std::string name() const override { return micro_.name; }

  Crossover CrossoverFor(const Problem& problem) const override {
    return CrossoverAt(problem, kMaxDecodeQueries,
                       problem.quantized ? kTallQuantizedRows : kTallRows);
  }

  Tiling TilingFor(const Problem& problem) const override {
    const int32_t panel_rows = micro_.panel_vectors * micro_.lanes;
    const int64_t row_bytes = int64_t{sizeof(float)} * (problem.key_dim + problem.value_dim);
    const int64_t most = std::min(kItemBytes / row_bytes, kMostPanels * panel_rows);
    return {.rows = ItemHeight(problem, workers_, most, panel_rows),
            .keys = kTileKeys,
            .row_step = micro_.lanes,
            .fold_heads = true,
            .split_keys = kPrefillSplitKeys};
  }

  void Work(PassRun& run, Worker& worker) const override {
    Drive<TiledDriver>(micro_, run, worker);
  }

 private:
  int32_t workers_;
  MicroKernels micro_;
};

}  // namespace

std::unique_ptr<Kernel> MakeTiledKernel(const MicroKernels& micro, int32_t workers) {
  return std::make_unique<TiledKernel>(workers, micro);
}

}  // namespace attnd::cpu
