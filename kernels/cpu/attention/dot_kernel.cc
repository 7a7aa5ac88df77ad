// Computes items of many rows with dot-product instructions, in int8 or bf16. A step of K and V is
// packed once for its head, and stays in the core's caches while every band of the item passes.
#include <algorithm>
#include <cmath>
#include <span>

#include "kernels/cpu/attention/drive.h"
#include "kernels/cpu/attention/kernel.h"
#include "kernels/cpu/attention/shared_steps.h"

namespace attnd::cpu {
namespace {

constexpr int64_t kMostItemRows = 512;
// The rows that make it worth packing keys for one query.
constexpr int32_t kLeastBf16Rows = 16;
constexpr int32_t kLeastInt8Rows = 64;

// Piece `index` of `count`, in whole lines.
Ahead PieceOf(Ahead whole, int64_t index, int64_t count) {
  const int64_t lines = whole.bytes / kCacheLine;
  const int64_t begin = lines * index / count;
  return {whole.start + begin * kCacheLine, (lines * (index + 1) / count - begin) * kCacheLine};
}

class DotDriver {
 public:
  DotDriver(const MicroKernels& /*micro*/, const PassRun& run, Worker& worker,
            const DotKernels& dot)
      : dot_(dot),
        problem_(run.problem),
        shared_(static_cast<SharedSteps&>(*run.state)),
        layout_(dot, problem_),
        packer_(dot, problem_, layout_),
        query_pitch_(Scratch::BytePitchFor(int64_t{layout_.key_floats} * dot.element_bytes())),
        output_columns_(RoundUp(problem_.value_dim, dot.tile_columns)),
        bands_(CeilDiv(run.tiling.rows, dot.band_rows)),
        next_k_(layout_.keys),
        next_v_(layout_.keys) {
    Scratch::Divide(worker.scratch(), [&](Scratch& scratch) { TakeMemory(scratch); });
  }

  void Start(const ItemRows& source) {
    active_ = std::span(bands_).first(CeilDiv(source.item().rows(), dot_.band_rows));
    packer_.Begin(source);
    for (int32_t i = 0; i < std::ssize(active_); ++i) Begin(source, i * dot_.band_rows, active_[i]);
    head_ = shared_.Open(source);
    next_key_ = source.item().keys.begin;
  }

  bool Step(const ItemRows& source) {
    const KeyRange all = source.item().keys;
    if (next_key_ >= all.end) return false;
    const int32_t index = next_key_ / layout_.keys;
    const KeyRange keys = layout_.KeysOf(index, all);
    next_key_ = keys.end;
    if (head_ == nullptr) packer_.PackStep(source, keys, own_step_);
    char* const step = head_ == nullptr ? own_step_ : head_->Await(index, packer_, source);
    const Ahead next = head_ != nullptr && next_key_ < all.end ? head_->Peek(index + 1) : Ahead{};
    const KeyRange unpacked = head_ == nullptr ? layout_.KeysOf(index + 1, all) : KeyRange{};
    source.Locate(unpacked, next_k_.data(), next_v_.data());
    unpacked_keys_ = unpacked.size();
    dot_.enter();
    for (int64_t i = 0; i < std::ssize(active_); ++i) {
      Absorb(source, active_[i], keys, step, PieceOf(next, i, std::ssize(active_)));
    }
    dot_.leave();
    return true;
  }

  void End(const ItemRows& source, Partials& partials) {
    shared_.Close(source.item());
    for (const RowBand& each : active_) Finish(source, each, partials);
  }

 private:
  struct RowBand {
    RowPanel rows;
    Band band;
    char* queries;
    int32_t* starts;
  };

  void TakeMemory(Scratch& scratch) {
    const int64_t rows = dot_.band_rows;
    packer_.TakeMemory(scratch);
    own_step_ = scratch.TakeBytes(layout_.bytes);
    Band common{
        .panel = {.line_keys = 1},
        .score_pitch = Scratch::PitchFor(layout_.keys),
        .output_pitch = Scratch::PitchFor(output_columns_),
        .probability_pitch = Scratch::BytePitchFor(int64_t{layout_.keys} * dot_.element_bytes())};
    common.panel.scores = scratch.Take(rows * common.score_pitch);
    common.probabilities = scratch.TakeBytes(rows * common.probability_pitch);
    common.weight_scale = scratch.Take(rows);
    for (RowBand& each : bands_) {
      Band& band = each.band = common;
      each.queries = scratch.TakeBytes(rows * query_pitch_);
      each.starts = reinterpret_cast<int32_t*>(scratch.Take(rows));
      band.query_scale = scratch.Take(rows);
      band.centre_score = scratch.Take(rows);
      scratch.TakeLines(band.panel, rows);
      band.panel.output = scratch.Take(rows * band.output_pitch);
      each.rows.panel = band.panel;
    }
  }

  void Begin(const ItemRows& source, int32_t first, RowBand& each) const {
    RowPanel& rows = each.rows;
    Band& band = each.band;
    rows.first = first;
    rows.count = std::min(dot_.band_rows, source.item().rows() - first);
    band.rows = rows.width = RoundUp(rows.count, dot_.tile_rows);
    source.Begin(rows);
    for (int32_t row = 0; row < band.rows; ++row) {
      float with_centre = 0;
      const PackedRow packed = packer_.PackQuery(source, first + std::min(row, rows.count - 1),
                                                 each.queries + row * query_pitch_, with_centre);
      each.starts[row] = packed.start;
      band.query_scale[row] = packed.scale * source.score_scale();
      // If this overflows, so do the scores of keys near the centre. The other keys' scores must
      // not be computed from it.
      const float centre_score = with_centre * source.score_scale();
      band.centre_score[row] = std::isfinite(centre_score) ? centre_score : 0;
    }
    std::fill_n(band.panel.output, band.rows * band.output_pitch, 0.0F);
  }

  void Absorb(const ItemRows& source, const RowBand& each, KeyRange of_step, char* step,
              Ahead next) const {
    const RowPanel& rows = each.rows;
    const Band& band = each.band;
    const KeyRange seen = rows.any.Within(of_step);
    if (seen.size() == 0) return;
    const KeyRange keys = WholeGranules(seen);
    const int32_t first = keys.begin % layout_.keys;
    const KeyScales scales = layout_.ScalesOf(step, first);
    dot_.score({.left = each.queries,
                .left_pitch = query_pitch_,
                .starts = each.starts,
                .right = step + layout_.keys_at() + first * layout_.key_bytes,
                .panel_pitch = dot_.tile_columns * layout_.key_bytes,
                .rows = band.rows,
                .columns = keys.size(),
                .groups = layout_.key_groups,
                .ahead = PieceOf(next, 0, 2),
                .unpacked = ShareOf(source, rows, next_k_, problem_.key_bytes())},
               band, scales);
    if (problem_.softcap || !problem_.alibi_slopes.empty()) {
      dot_.modify(band, keys.begin, keys.size(), problem_.softcap.value_or(0));
    }
    if (keys.begin < rows.interior.begin || keys.end > rows.interior.end) {
      dot_.hide(band, keys.begin, keys.size());
    }
    source.AdjustScores(rows, seen, band.panel.scores + (seen.begin - keys.begin), 1,
                        band.score_pitch);
    dot_.softmax(band, keys.size(), scales);
    const int64_t skipped = int64_t{first} * dot_.tile_columns * dot_.element_bytes();
    dot_.accumulate({.left = band.probabilities,
                     .left_pitch = band.probability_pitch,
                     .right = step + layout_.values_at + skipped,
                     .panel_pitch = layout_.value_panel_bytes,
                     .rows = band.rows,
                     .columns = output_columns_,
                     .groups = keys.size() / dot_.group_size(),
                     .ahead = PieceOf(next, 1, 2),
                     .unpacked = ShareOf(source, rows, next_v_, problem_.value_bytes())},
                    band);
  }

  // A band's share of the rows that the item packs next.
  RowsAhead ShareOf(const ItemRows& source, const RowPanel& rows,
                    const std::vector<const char*>& next, int32_t bytes) const {
    return source.ShareOf(rows, {next.data(), unpacked_keys_, bytes});
  }

  static void Finish(const ItemRows& source, const RowBand& each, Partials& partials) {
    const Panel& panel = each.band.panel;
    for (int32_t row = 0; row < each.rows.count; ++row) {
      partials.EndRow(
          source, each.rows.first + row,
          {panel.max[row], panel.sum[row], panel.output + row * each.band.output_pitch});
    }
  }

  const DotKernels& dot_;
  const Problem& problem_;
  SharedSteps& shared_;
  const StepLayout layout_;
  StepPacker packer_;
  const int64_t query_pitch_;
  const int32_t output_columns_;

  char* own_step_ = nullptr;
  std::vector<RowBand> bands_;
  std::span<RowBand> active_;  // The bands that the item fills.
  // Where the next step's keys lie, in an item that packs for itself.
  std::vector<const char*> next_k_;
  std::vector<const char*> next_v_;
  int32_t unpacked_keys_ = 0;
  HeadSteps* head_ = nullptr;
  int32_t next_key_ = 0;
};

class DotKernel final : public CpuKernel {
 public:
  DotKernel(const MicroKernels& micro, const DotKernels& dot, int32_t workers)
      : micro_(micro), dot_(dot), workers_(workers) {}

  std::string name() const override { return dot_.name; }
  Precision precision() const override { return dot_.precision; }
  bool Supports(const Problem& problem) const override {
    return dot_.precision == Precision::kInt8 || problem.dtype == DType::kBF16;
  }

  Crossover CrossoverFor(const Problem& problem) const override {
    const int32_t queries = std::max(kMaxDecodeQueries, dot_.decode_rows / problem.group_size());
    if (dot_.precision == Precision::kExact) {
      return CrossoverAt(problem, queries, std::max(dot_.decode_rows, kLeastBf16Rows));
    }
    // Decode stays exact.
    return {std::max(CrossoverAt(problem, queries, kLeastInt8Rows).queries, queries)};
  }

  Tiling TilingFor(const Problem& problem) const override {
    const int64_t row_bytes = int64_t{problem.key_dim} * dot_.element_bytes() +
                              int64_t{problem.value_dim} * SizeOf(DType::kF32);
    return {
        .rows = ItemHeight(problem, workers_, std::min(dot_.item_bytes / row_bytes, kMostItemRows),
                           dot_.band_rows),
        .keys = kGranule,
        .row_step = dot_.tile_rows,
        .fold_heads = true,
        .split_keys = kPrefillSplitKeys};
  }

  std::unique_ptr<PassState> Prepare(const Problem& problem, const Plan& plan,
                                     Workspace& workspace) const override {
    return std::make_unique<SharedSteps>(StepLayout(dot_, problem), problem, plan, workspace);
  }

  void Work(PassRun& run, Worker& worker) const override {
    Drive<DotDriver>(micro_, run, worker, dot_);
  }

 private:
  MicroKernels micro_;
  DotKernels dot_;
  int32_t workers_;
};

}  // namespace

std::unique_ptr<Kernel> MakeDotKernel(const MicroKernels& micro, const DotKernels& dot,
                                      int32_t workers) {
  return std::make_unique<DotKernel>(micro, dot, workers);
}

}  // namespace attnd::cpu
