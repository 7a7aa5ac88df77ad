// Computes a projection's tiles a block of inputs at a time. A tile's sums stay in the core's cache
// until they are complete.
#include "kernels/cpu/projection/projection_kernel.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/cpu/simd/scratch.h"

namespace attnd::cpu {
namespace {

// After this many inputs the sums move to totals in f64. An f32 sum then never has more than
// kBlockInputs terms, and a projection's error does not grow with its inputs.
constexpr int32_t kStretchInputs = 64 * kBlockInputs;

// One worker's sums for a tile, as [column][token][column_outputs].
class TileSums {
 public:
  TileSums(const MicroKernels& micro, const ProductRun& run) : product_(micro.product), run_(run) {}

  // There is room for whole groups of streams.
  void Take(Scratch& scratch) {
    sums_ = scratch.Take(int64_t{std::min(run_.shape.tokens, run_.projection.tokens)} *
                         RoundUp(run_.shape.outputs, kStreams * product_.column_outputs));
  }

  void Begin(const OutputTile& tile) {
    tile_ = tile;
    floats_ = int64_t{tile.tokens} * RoundUp(tile.outputs, product_.column_outputs);
    std::fill_n(sums_, floats_, 0.0F);
    totals_.assign(run_.projection.inputs > kStretchInputs ? floats_ : 0, 0);
  }

  // Call before the block that starts at input `first`. Before the last block, the f64 totals move
  // back into the sums.
  void BeginBlock(int32_t first) {
    if (totals_.empty()) return;
    if (IsLast(first)) {
      for (int64_t i = 0; i < floats_; ++i) sums_[i] = static_cast<float>(totals_[i] + sums_[i]);
    } else if (first % kStretchInputs == 0) {
      for (int64_t i = 0; i < floats_; ++i) totals_[i] += std::exchange(sums_[i], 0);
    }
  }

  bool IsLast(int32_t first) const { return first + kBlockInputs >= run_.projection.inputs; }

  // These two count from the tile's corner, and `output` starts a column.
  float* At(int32_t output, int32_t token) const {
    return sums_ + output * tile_.tokens + token * product_.column_outputs;
  }

  void Finish(int32_t output, int32_t token, int32_t tokens) const {
    const int32_t first = tile_.first_output + output;
    product_.finish(run_.projection.dtype, At(output, token), run_.weight.bias() + first, tokens,
                    &run_.y[tile_.first_token + token], first,
                    std::min(product_.column_outputs, tile_.outputs - output));
  }

 private:
  const ProductKernels& product_;
  const ProductRun& run_;
  OutputTile tile_;
  float* sums_ = nullptr;
  int64_t floats_ = 0;
  std::vector<double> totals_;
};

// Reads each byte of the weight once, in place, and widens it in registers.
class StreamingDriver {
 public:
  static constexpr const char* kSuffix = "-project-few";

  static bool Supports(const ProductKernels& product, const Projection& projection) {
    return !projection.batch_invariant && projection.tokens <= product.strip_tokens;
  }

  // Narrow tiles have fewer streams, but reach more workers.
  static std::vector<TileShape> ShapesFor(const ProductKernels& product,
                                          const Projection& projection) {
    std::vector<TileShape> shapes;
    for (int32_t columns = kStreams; columns > 0; columns /= 2) {
      shapes.push_back({.tokens = projection.tokens,
                        .outputs = columns * product.column_outputs,
                        .cost = static_cast<float>(columns) + 0.5F});
    }
    return shapes;
  }

  StreamingDriver(const MicroKernels& micro, const ProductRun& run, Worker& worker)
      : product_(micro.product), run_(run), worker_(worker), sums_(micro, run) {
    Scratch::Divide(worker.scratch(), [&](Scratch& scratch) { sums_.Take(scratch); });
  }

  bool Run(const OutputTile& tile) {
    const Projection& projection = run_.projection;
    const int32_t width = product_.column_outputs;
    const int32_t count = CeilDiv(tile.outputs, width);
    sums_.Begin(tile);
    for (int32_t first = 0; first < projection.inputs; first += kBlockInputs) {
      if (!worker_.Proceed(run_.stop)) return false;
      sums_.BeginBlock(first);
      std::array<const char*, kStreams> columns;
      for (int32_t i = 0; i < kStreams; ++i) {
        columns[i] = run_.weight.At(first, tile.first_output + std::min(i, count - 1) * width);
      }
      const Strip strip{run_.inputs.At(first, 0), tile.tokens, DepthAt(first, projection.inputs)};
      product_.multiply_stored(strip, projection.dtype, columns.data(), count,
                               run_.weight.layout().pitch(), sums_.At(0, 0));
    }
    for (int32_t i = 0; i < count; ++i) sums_.Finish(i * width, 0, tile.tokens);
    return true;
  }

 private:
  const ProductKernels& product_;
  const ProductRun& run_;
  Worker& worker_;
  TileSums sums_;
};

// A column's block of the weight stays in L1 while the tile's strips pass over it from L2.
// Meanwhile the next column, and the next block of x, are fetched into L2.
class ProductDriver {
 public:
  static constexpr const char* kSuffix = "-project";

  static bool Supports(const ProductKernels& /*product*/, const Projection& /*projection*/) {
    return true;
  }

  // The largest tile takes 0.6 MB of L2 on AVX-512 and 0.3 MB on AVX2, with its sums, two blocks of
  // x and the weights that pass through. Wider ones were up to 5% slower on a Xeon. Heights are
  // evened out over the tokens.
  static std::vector<TileShape> ShapesFor(const ProductKernels& product,
                                          const Projection& projection) {
    // The cost of fetching a strip or a column, relative to multiplying the two.
    constexpr float kFetchCost = 0.35F;
    const int32_t all_strips = CeilDiv(projection.tokens, product.strip_tokens);
    std::vector<TileShape> shapes;
    for (const int32_t most_strips : {16, 8, 2}) {
      const int32_t strips = CeilDiv(all_strips, CeilDiv(all_strips, most_strips));
      for (const int32_t columns : {4, 2, 1}) {
        const TileShape shape{.tokens = strips * product.strip_tokens,
                              .outputs = columns * product.column_outputs,
                              .cost = strips * columns + kFetchCost * (strips + columns)};
        if (std::ranges::count(shapes, shape) == 0) shapes.push_back(shape);
      }
    }
    return shapes;
  }

  ProductDriver(const MicroKernels& micro, const ProductRun& run, Worker& worker)
      : micro_(micro),
        product_(micro.product),
        run_(run),
        layout_(run.weight.layout()),
        worker_(worker),
        sums_(micro, run) {
    Scratch::Divide(worker.scratch(), [&](Scratch& scratch) {
      sums_.Take(scratch);
      widened_ = scratch.Take(kBlockInputs * product_.column_outputs);
    });
  }

  bool Run(const OutputTile& tile) {
    sums_.Begin(tile);
    for (int32_t first = 0; first < layout_.inputs; first += kBlockInputs) {
      sums_.BeginBlock(first);
      if (!AddBlock(tile, first)) return false;
    }
    return true;
  }

 private:
  bool AddBlock(const OutputTile& tile, int32_t first) {
    const int32_t width = product_.column_outputs;
    const int32_t depth = DepthAt(first, layout_.inputs);
    const bool last = sums_.IsLast(first);
    const int32_t next = last ? first : first + kBlockInputs;
    const int64_t strips = CeilDiv(tile.tokens, product_.strip_tokens);
    const int64_t input_bytes = last ? 0 : int64_t{tile.tokens} * kBlockInputs * sizeof(float);
    Ahead inputs{reinterpret_cast<const char*>(run_.inputs.At(next, tile.first_token)),
                 CeilDiv(input_bytes, strips * CeilDiv(tile.outputs, width))};
    for (int32_t output = 0; output < tile.outputs; output += width) {
      if (!worker_.Proceed(run_.stop)) return false;
      const float* column = Column(first, tile.first_output + output);
      Ahead weights{output + width < tile.outputs
                        ? run_.weight.At(first, tile.first_output + output + width)
                        : run_.weight.At(next, tile.first_output),
                    CeilDiv(kBlockInputs * layout_.pitch(), strips)};
      for (int32_t token = 0; token < tile.tokens; token += product_.strip_tokens) {
        const Strip strip{run_.inputs.At(first, tile.first_token + token),
                          std::min(product_.strip_tokens, tile.tokens - token), depth};
        product_.multiply(strip, column, sums_.At(output, token), weights, inputs);
        // These stores drain while the next product runs.
        if (last) sums_.Finish(output, token, strip.tokens);
        weights.start += weights.bytes;
        inputs.start += inputs.bytes;
      }
    }
    return true;
  }

  // A column's block as contiguous floats. An f32 weight is stored that way already for the
  // device's own instruction set.
  const float* Column(int32_t first, int32_t output) const {
    const char* stored = run_.weight.At(first, output);
    const int32_t width = product_.column_outputs;
    const int32_t depth = DepthAt(first, layout_.inputs);
    const bool whole_panel = layout_.panel_outputs == width;
    if (whole_panel && layout_.dtype == DType::kF32) return reinterpret_cast<const float*>(stored);
    const int32_t lines = whole_panel ? depth : 1;  // The lines that lie end to end.
    for (int32_t line = 0; line < depth; line += lines) {
      micro_.widen(layout_.dtype, stored + line * layout_.pitch(), lines * width,
                   widened_ + line * width);
    }
    return widened_;
  }

  const MicroKernels& micro_;
  const ProductKernels& product_;
  const ProductRun& run_;
  const WeightLayout& layout_;
  Worker& worker_;
  TileSums sums_;
  float* widened_ = nullptr;
};

// A Driver is one worker's state. Its Run returns false after a stop request.
template <typename Driver>
class DrivenKernel final : public CpuProjectionKernel {
 public:
  explicit DrivenKernel(const MicroKernels& micro) : micro_(micro) {}

  std::string name() const override { return std::string(micro_.name) + Driver::kSuffix; }

  bool Supports(const Projection& projection) const override {
    return Driver::Supports(micro_.product, projection);
  }

  std::vector<TileShape> ShapesFor(const Projection& projection) const override {
    return Driver::ShapesFor(micro_.product, projection);
  }

  void Work(ProductRun& run, Worker& worker) const override {
    if (!run.inputs.Fill(micro_, run.x, run.packing, worker, run.stop)) return;
    Driver driver(micro_, run, worker);
    run.Drive(driver, worker);
  }

 private:
  MicroKernels micro_;
};

}  // namespace

ProductRun::ProductRun(const BoundProjection& product, std::span<const TokenRows> rows,
                       float* memory, std::stop_token stop)
    : projection(product.projection),
      shape(product.plan->shape),
      weight(static_cast<const PackedWeight&>(*product.weight)),
      stop(std::move(stop)),
      memory(memory),
      inputs(projection, memory),
      tiles(product.plan->domains) {
  const int64_t element = SizeOf(projection.dtype);
  // Letting the vector grow would take more memory than ScratchBytes allows.
  x.reserve(projection.tokens);
  y.reserve(projection.tokens);
  for (const TokenRows& own : rows) {
    for (int64_t token = 0; token < own.tokens; ++token) {
      x.push_back(static_cast<const char*>(own.x) + token * projection.inputs * element);
      y.push_back(static_cast<char*>(own.y) + token * projection.outputs * element);
    }
  }
}

std::unique_ptr<ProjectionKernel> MakeStreamingProjection(const MicroKernels& micro) {
  return std::make_unique<DrivenKernel<StreamingDriver>>(micro);
}

std::unique_ptr<ProjectionKernel> MakeTiledProjection(const MicroKernels& micro) {
  return std::make_unique<DrivenKernel<ProductDriver>>(micro);
}

}  // namespace attnd::cpu
