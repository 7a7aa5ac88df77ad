// Computes a projection's tiles with dot-product instructions, in int8 or bf16, a step of inputs at
// a time. The step's part of the weight is repacked, and in int8 quantised, once for all of the
// tile's tokens, which then pass over it in bands. A tile's sums stay in L2 until they are
// complete.
#include <algorithm>
#include <array>

#include "kernels/cpu/projection/dot_inputs.h"
#include "kernels/cpu/projection/projection_kernel.h"
#include "kernels/cpu/simd/scratch.h"

namespace attnd::cpu {
namespace {

constexpr int32_t kMostOutputs = 256;  // The most outputs in a tile.
// Packing an element of the weight takes about as long as multiplying it by this many tokens, and
// fetching one of x as long as multiplying it by this many outputs.
constexpr int32_t kPackTokens = 64;
constexpr int32_t kFetchOutputs = 32;

// Spreads the prefetches of the next step's stored weight evenly over this step's work. Work is
// counted in tokens times outputs.
class WeightsAhead {
 public:
  WeightsAhead(const PackedWeight& weight, const OutputTile& tile, int32_t first)
      : work_(int64_t{kPackTokens + tile.tokens} * tile.outputs) {
    const WeightLayout& layout = weight.layout();
    const int64_t panels = CeilDiv(tile.outputs, layout.panel_outputs);
    for (Ahead& block : blocks_) {
      if (first >= layout.inputs) return;
      block = {weight.At(first, tile.first_output),
               panels * DepthAt(first, layout.inputs) * layout.pitch()};
      first += kBlockInputs;
    }
  }

  Ahead Take(int64_t work) {
    static_assert(kStepBlocks == 2);
    const int64_t due = (blocks_[0].bytes + blocks_[1].bytes) * work / std::max(work_, work);
    work_ -= work;
    Ahead& block = blocks_[blocks_[0].bytes > 0 ? 0 : 1];
    const Ahead piece{block.start, std::min(RoundUp<int64_t>(due, kCacheLine), block.bytes)};
    block = {block.start + piece.bytes, block.bytes - piece.bytes};
    return piece;
  }

 private:
  std::array<Ahead, kStepBlocks> blocks_ = {};
  int64_t work_;
};

class DotProjectionDriver {
 public:
  DotProjectionDriver(const MicroKernels& micro, const DotKernels& dot, const ProductRun& run,
                      const DotInputs& inputs, Worker& worker)
      : micro_(micro),
        dot_(dot),
        run_(run),
        inputs_(inputs),
        worker_(worker),
        sum_pitch_(Scratch::PitchFor(run.shape.outputs)) {
    const int64_t step_bytes = int64_t{kStepInputs} * dot.element_bytes();
    Scratch::Divide(worker.scratch(), [&](Scratch& scratch) {
      sums_ = scratch.Take(run.shape.tokens * sum_pitch_);
      panels_ = scratch.TakeBytes(run.shape.outputs * step_bytes);
      output_scales_ = scratch.Take(run.shape.outputs);
      last_band_ = {.codes = scratch.TakeBytes(dot.band_rows * step_bytes),
                    .scales = scratch.Take(dot.band_rows),
                    .starts = reinterpret_cast<int32_t*>(scratch.Take(dot.band_rows))};
    });
  }

  // Returns false after a stop request.
  bool Run(const OutputTile& tile) {
    tile_ = tile;
    columns_ = RoundUp(tile.outputs, dot_.tile_columns);
    for (int32_t first = 0; first < run_.projection.inputs; first += kStepInputs) {
      if (!worker_.Proceed(run_.stop)) return false;
      groups_ = RoundUp(CeilDiv(inputs_.DepthAt(first), dot_.group_size()), dot_.tile_groups);
      WeightsAhead ahead(run_.weight, tile, first + kStepInputs);
      PackWeight(first, ahead);
      dot_.enter();
      for (int32_t token = 0; token < tile.tokens; token += dot_.band_rows) {
        AddBand(first, token, ahead);
      }
      dot_.leave();
    }
    return true;
  }

 private:
  int64_t panel_bytes() const { return int64_t{groups_} * dot_.tile_columns * kGroupBytes; }
  bool IsLast(int32_t first) const { return first + kStepInputs >= run_.projection.inputs; }

  // Columns past the weight's padding keep whatever codes they had, and their sums are not used.
  void PackWeight(int32_t first, WeightsAhead& ahead) const {
    StoredColumns stored{.type = run_.projection.dtype,
                         .pitch = run_.weight.layout().pitch(),
                         .depth = inputs_.DepthAt(first)};
    std::fill_n(output_scales_, columns_, 0.0F);
    for (int32_t output = 0; output < tile_.outputs; output += kPackedOutputs) {
      for (int32_t block = 0; block * kBlockInputs < stored.depth; ++block) {
        stored.blocks[block] =
            run_.weight.At(first + block * kBlockInputs, tile_.first_output + output);
      }
      stored.ahead = ahead.Take(int64_t{kPackTokens} * kPackedOutputs);
      char* const to = panels_ + output / dot_.tile_columns * panel_bytes() +
                       output % dot_.tile_columns * int64_t{kGroupBytes};
      dot_.projection.pack_columns(stored, groups_, to, output_scales_ + output);
    }
  }

  // `token` counts from the tile's corner.
  void AddBand(int32_t first, int32_t token, WeightsAhead& ahead) const {
    const int32_t tokens = std::min(dot_.band_rows, tile_.tokens - token);
    const int32_t rows = RoundUp(tokens, dot_.tile_rows);
    float* const sums = sums_ + token * sum_pitch_;
    for (int32_t row = 0; first == 0 && row < rows; ++row) {
      float* const to = sums + row * sum_pitch_;
      std::fill(std::copy_n(run_.weight.bias() + tile_.first_output, tile_.outputs, to),
                to + columns_, 0.0F);
    }
    const PackedTokens own = inputs_.At(first, tile_.first_token + token);
    const PackedTokens left = tokens == rows ? own : Padded(own, tokens, rows);
    const char* next = own.codes + tokens * own.pitch;
    if (token + tokens == tile_.tokens) {
      next = IsLast(first) ? own.codes : inputs_.At(first + kStepInputs, tile_.first_token).codes;
    }
    dot_.projection.add_product({.left = left.codes,
                                 .left_pitch = left.pitch,
                                 .starts = left.starts,
                                 .right = panels_,
                                 .panel_pitch = panel_bytes(),
                                 .rows = rows,
                                 .columns = columns_,
                                 .groups = groups_,
                                 .ahead = ahead.Take(int64_t{tokens} * tile_.outputs)},
                                {sums, sum_pitch_, left.scales, output_scales_, next});
    const DType dtype = run_.projection.dtype;
    for (int32_t row = 0; IsLast(first) && row < tokens; ++row) {
      micro_.narrow(
          dtype, sums + row * sum_pitch_, tile_.outputs,
          run_.y[tile_.first_token + token + row] + int64_t{tile_.first_output} * SizeOf(dtype));
    }
  }

  // x has no room for whole register tiles, so its last tokens are copied, with zeros after them.
  PackedTokens Padded(const PackedTokens& from, int32_t tokens, int32_t rows) const {
    PackedTokens to = last_band_;
    to.pitch = from.pitch;
    std::fill(std::copy_n(from.codes, tokens * from.pitch, to.codes), to.codes + rows * to.pitch,
              0);
    if (from.scales == nullptr) return to;
    std::fill(std::copy_n(from.scales, tokens, to.scales), to.scales + rows, 0.0F);
    std::fill(std::copy_n(from.starts, tokens, to.starts), to.starts + rows, 0);
    return to;
  }

  const MicroKernels& micro_;
  const DotKernels& dot_;
  const ProductRun& run_;
  const DotInputs& inputs_;
  Worker& worker_;
  const int64_t sum_pitch_;

  float* sums_ = nullptr;
  char* panels_ = nullptr;
  float* output_scales_ = nullptr;
  PackedTokens last_band_ = {};
  OutputTile tile_;
  int32_t columns_ = 0;
  int32_t groups_ = 0;
};

class DotProjection final : public CpuProjectionKernel {
 public:
  DotProjection(const MicroKernels& micro, const DotKernels& dot) : micro_(micro), dot_(dot) {}

  std::string name() const override { return std::string(dot_.name) + "-project"; }
  Precision precision() const override { return dot_.precision; }

  bool Supports(const Projection& projection) const override {
    const bool permitted = dot_.precision == Precision::kExact
                               ? projection.dtype == DType::kBF16
                               : projection.precision == dot_.precision;
    return permitted && projection.inputs >= DotInputs::kLeastInputs &&
           micro_.product.column_outputs % kPackedOutputs == 0;
  }

  // The tallest tile's sums take two thirds of an attention item's memory, and the packed step most
  // of the rest. Heights are evened out over the tokens.
  std::vector<TileShape> ShapesFor(const Projection& projection) const override {
    const auto tallest =
        static_cast<int32_t>(dot_.item_bytes * 2 / 3 / kMostOutputs / SizeOf(DType::kF32));
    std::vector<TileShape> shapes;
    for (const int32_t most : {tallest, tallest / 4}) {
      const int32_t tokens =
          RoundUp(CeilDiv(projection.tokens, CeilDiv(projection.tokens, most)), dot_.tile_rows);
      for (int32_t outputs = kMostOutputs; outputs >= kGranule; outputs /= 2) {
        const int32_t work = (tokens + kPackTokens) * outputs + tokens * kFetchOutputs;
        const TileShape shape{
            .tokens = tokens, .outputs = outputs, .cost = static_cast<float>(work)};
        if (std::ranges::count(shapes, shape) == 0) shapes.push_back(shape);
      }
    }
    return shapes;
  }

  void Work(ProductRun& run, Worker& worker) const override {
    const DotInputs inputs(micro_, dot_, run);
    if (!inputs.Fill(worker)) return;
    DotProjectionDriver driver(micro_, dot_, run, inputs, worker);
    run.Drive(driver, worker);
  }

 private:
  MicroKernels micro_;
  DotKernels dot_;
};

}  // namespace

std::unique_ptr<ProjectionKernel> MakeDotProjection(const MicroKernels& micro,
                                                    const DotKernels& dot) {
  return std::make_unique<DotProjection>(micro, dot);
}

}  // namespace attnd::cpu
