#include "kernels/cpu/select/index_products.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/attention/packed_steps.h"
#include "kernels/cpu/simd/quads.h"

namespace attnd::cpu {
namespace {

// Where the rows of a later tile lie.
class NextTile {
 public:
  NextTile(const Problem& problem, int32_t tile_keys)
      : bytes_(problem.key_bytes()), rows_(tile_keys) {}

  void Locate(const ItemRows& source, KeyRange keys, TokenScales* scales = nullptr) {
    count_ = keys.size();
    source.Locate(keys, rows_.data(), rows_.data(), scales);  // V lies in K.
  }
  const char* row(int32_t index) const { return rows_[index]; }
  RowsAhead ShareOf(const ItemRows& source, int32_t first, int32_t rows) const {
    return source.ShareOf({.first = first, .count = rows}, {rows_.data(), count_, bytes_});
  }

 private:
  int32_t bytes_;
  int32_t count_ = 0;
  std::vector<const char*> rows_;
};

// Prefill's product with its operands exchanged: the keys are the panel, and q is broadcast.
class FloatProducts final : public IndexProducts {
 public:
  FloatProducts(const MicroKernels& micro, const Problem& problem)
      : micro_(micro),
        dim_(problem.key_dim),
        query_pitch_(Scratch::PitchFor(dim_)),
        next_(problem, tile_keys()),
        scales_(tile_keys()) {}

  int32_t tile_keys() const override { return micro_.panel_vectors * micro_.lanes; }
  int32_t band_rows() const override { return 8 * micro_.strip; }

  void TakeMemory(Scratch& scratch, int32_t most_rows) override {
    queries_ = scratch.Take(RoundUp(most_rows, micro_.strip) * query_pitch_);
    panel_ = {.vectors = micro_.panel_vectors,
              .line_keys = 1,
              .queries = scratch.Take(int64_t{RoundUp(dim_, kQuad)} * tile_keys()),
              .scores = scratch.Take(int64_t{band_rows()} * tile_keys())};
  }

  // What earlier calls left in the unused rows and columns could be denormal, and so slow.
  void LoadQueries(const ItemRows& source) override {
    const int32_t rows = source.item().rows();
    for (int32_t row = 0; row < RoundUp(rows, micro_.strip); ++row) {
      source.WidenQuery(std::min(row, rows - 1), queries_ + row * query_pitch_);
    }
    std::fill_n(panel_.queries, dim_ * tile_keys(), 0.0F);
  }

  void LoadKeys(const ItemRows& source, KeyRange keys, KeyRange next) override {
    const int32_t width = tile_keys();
    const int32_t first = keys.begin % width;
    TokenScales scales;
    next_.Locate(source, keys, &scales);
    scales.Read(scales_.data(), scales_.data());
    for (int32_t column = first / kQuad * kQuad; column < first + keys.size(); column += kQuad) {
      for (int i = 0; i < kQuad; ++i) {
        const int32_t key = std::clamp(column + i - first, 0, keys.size() - 1);
        source.WidenRow(next_.row(key), dim_, scales_[key], &quad_[i * kMaxHeadDim]);
      }
      for (int32_t d = 0; d < dim_; d += kQuad) {
        TransposeQuad(&quad_[d], kMaxHeadDim, panel_.queries + d * width + column, width);
      }
    }
    next_.Locate(source, next);
  }

  FloatRows Multiply(const ItemRows& source, int32_t first, int32_t rows) override {
    micro_.score(panel_,
                 {queries_ + first * query_pitch_, query_pitch_, rows, dim_,
                  next_.ShareOf(source, first, rows)},
                 source.score_scale());
    return {panel_.scores, tile_keys(), rows, tile_keys()};
  }

 private:
  const MicroKernels& micro_;
  const int32_t dim_;
  const int64_t query_pitch_;
  NextTile next_;
  std::vector<float> scales_;
  float* queries_ = nullptr;
  Panel panel_ = {};
  QuadRows quad_ = {};
};

class PairedProducts final : public IndexProducts {
 public:
  PairedProducts(const DotKernels& dot, const Problem& problem)
      : dot_(dot),
        layout_(dot, problem, /*with_values=*/false),
        packer_(dot, problem, layout_),
        query_pitch_(Scratch::BytePitchFor(int64_t{layout_.key_floats} * dot.element_bytes())),
        next_(problem, layout_.keys) {}

  int32_t tile_keys() const override { return layout_.keys; }
  int32_t band_rows() const override { return dot_.band_rows; }

  void TakeMemory(Scratch& scratch, int32_t most_rows) override {
    packer_.TakeMemory(scratch);
    step_ = scratch.TakeBytes(layout_.bytes);
    queries_ = scratch.TakeBytes(RoundUp(most_rows, dot_.tile_rows) * query_pitch_);
    band_.score_pitch = Scratch::PitchFor(layout_.keys);
    band_.panel.scores = scratch.Take(dot_.band_rows * band_.score_pitch);
    band_.query_scale = scratch.Take(dot_.band_rows);
  }

  void LoadQueries(const ItemRows& source) override {
    const int32_t rows = source.item().rows();
    for (int32_t row = 0; row < RoundUp(rows, dot_.tile_rows); ++row) {
      float with_centre = 0;
      packer_.PackQuery(source, std::min(row, rows - 1), queries_ + row * query_pitch_,
                        with_centre);
    }
    std::fill_n(band_.query_scale, dot_.band_rows, source.score_scale());
  }

  void LoadKeys(const ItemRows& source, KeyRange keys, KeyRange next) override {
    packer_.PackStep(source, keys, step_);
    packed_ = WholeGranules(keys);
    next_.Locate(source, next);
  }

  FloatRows Multiply(const ItemRows& source, int32_t first, int32_t rows) override {
    const int32_t column = packed_.begin % layout_.keys;
    Band band = band_;
    band.panel.scores += column;
    dot_.enter();
    dot_.score({.left = queries_ + first * query_pitch_,
                .left_pitch = query_pitch_,
                .right = step_ + layout_.keys_at() + column * layout_.key_bytes,
                .panel_pitch = dot_.tile_columns * layout_.key_bytes,
                .rows = RoundUp(rows, dot_.tile_rows),
                .columns = packed_.size(),
                .groups = layout_.key_groups,
                .unpacked = next_.ShareOf(source, first, rows)},
               band, layout_.ScalesOf(step_, column));
    dot_.leave();
    return {band_.panel.scores, band_.score_pitch, rows, column + packed_.size()};
  }

 private:
  const DotKernels& dot_;
  const StepLayout layout_;
  StepPacker packer_;
  const int64_t query_pitch_;
  NextTile next_;
  char* step_ = nullptr;
  char* queries_ = nullptr;
  Band band_ = {};
  KeyRange packed_;
};

}  // namespace

IndexKernels::IndexKernels(const MicroKernels& micro, std::span<const DotKernels> dots)
    : micro_(micro) {
  const auto exact = std::ranges::find(dots, Precision::kExact, &DotKernels::precision);
  if (exact != dots.end()) bf16_ = *exact;
}

std::unique_ptr<IndexProducts> IndexKernels::ProductsFor(const Problem& problem) const {
  if (bf16_ && problem.dtype == DType::kBF16 && problem.scaling != Scaling::kMlaRecord) {
    return std::make_unique<PairedProducts>(*bf16_, problem);
  }
  return std::make_unique<FloatProducts>(micro_, problem);
}

}  // namespace attnd::cpu
