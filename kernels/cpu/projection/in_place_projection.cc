// Computes a bf16 projection's tiles with dot-product instructions that read the weight where it is
// stored. A column's step stays in the core's nearest caches while the tile's tokens pass over it.
// Meanwhile the next column, and the next step of x, are fetched into L2.
#include <algorithm>

#include "kernels/cpu/projection/dot_inputs.h"
#include "kernels/cpu/projection/projection_kernel.h"
#include "kernels/cpu/simd/scratch.h"

namespace attnd::cpu {
namespace {

class InPlaceDriver {
 public:
  InPlaceDriver(const DotKernels& dot, const ProductRun& run, const DotInputs& inputs,
                Worker& worker)
      : dot_(dot), run_(run), inputs_(inputs), worker_(worker) {
    Scratch::Divide(worker.scratch(), [&](Scratch& scratch) {
      sums_ = scratch.Take(int64_t{run.shape.tokens} * run.shape.outputs);
    });
  }

  // Returns false after a stop request.
  bool Run(const OutputTile& tile) {
    for (int32_t first = 0; first < run_.projection.inputs; first += kStepInputs) {
      if (!worker_.Proceed(run_.stop)) return false;
      AddStep(tile, first);
    }
    return true;
  }

 private:
  void AddStep(const OutputTile& tile, int32_t first) const {
    const int32_t next = first + kStepInputs < run_.projection.inputs ? first + kStepInputs : first;
    const PackedTokens own = inputs_.At(first, tile.first_token);
    const PackedTokens later = inputs_.At(next, tile.first_token);
    const int64_t columns = CeilDiv(tile.outputs, kPackedOutputs);
    StoredProduct product{
        .inputs = own.codes,
        .input_pitch = own.pitch,
        .tokens = tile.tokens,
        .depth = inputs_.DepthAt(first),
        .sums = sums_,
        .y = next == first ? &run_.y[tile.first_token] : nullptr,
        .next_inputs = {later.codes, CeilDiv(tile.tokens * later.pitch, columns)}};
    const int32_t end = tile.first_output + tile.outputs;
    for (int32_t output = tile.first_output; output < end; output += kPackedOutputs) {
      const bool last = output + kPackedOutputs >= end;
      Locate(first, output, product.blocks);
      Locate(last ? next : first, last ? tile.first_output : output + kPackedOutputs,
             product.next_blocks);
      product.bias = first == 0 ? run_.weight.bias() + output : nullptr;
      product.first_output = output;
      product.outputs = std::min(kPackedOutputs, end - output);
      dot_.projection.add_stored(product);
      product.sums += int64_t{tile.tokens} * kPackedOutputs;
      product.next_inputs.start += product.next_inputs.bytes;
    }
  }

  // A step of one block repeats it.
  void Locate(int32_t first, int32_t output, const char* (&blocks)[kStepBlocks]) const {
    for (const char*& block : blocks) {
      block = run_.weight.At(first, output);
      if (first + kBlockInputs < run_.projection.inputs) first += kBlockInputs;
    }
  }

  const DotKernels& dot_;
  const ProductRun& run_;
  const DotInputs& inputs_;
  Worker& worker_;
  float* sums_ = nullptr;  // [column][token][kPackedOutputs]
};

class InPlaceProjection final : public CpuProjectionKernel {
 public:
  InPlaceProjection(const MicroKernels& micro, const DotKernels& dot) : micro_(micro), dot_(dot) {}

  std::string name() const override { return std::string(dot_.name) + "-project"; }

  bool Supports(const Projection& projection) const override {
    return projection.dtype == DType::kBF16 && projection.inputs >= DotInputs::kLeastInputs &&
           micro_.product.column_outputs == kPackedOutputs;
  }

  // The largest tile takes 0.8 MB of L2, with its sums, two steps of x and the weights that pass
  // through. Heights are evened out over the tokens.
  std::vector<TileShape> ShapesFor(const Projection& projection) const override {
    // Fetching an element of one operand costs as much as multiplying it by this many of the other.
    constexpr int32_t kFetchCost = 8;
    std::vector<TileShape> shapes;
    for (const int32_t most : {192, 48}) {
      const int32_t tokens = CeilDiv(projection.tokens, CeilDiv(projection.tokens, most));
      for (const int32_t outputs : {256, 128, 64}) {
        const int32_t work = tokens * outputs + kFetchCost * (tokens + outputs);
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
    InPlaceDriver driver(dot_, run, inputs, worker);
    run.Drive(driver, worker);
  }

 private:
  MicroKernels micro_;
  DotKernels dot_;
};

}  // namespace

std::unique_ptr<ProjectionKernel> MakeInPlaceProjection(const MicroKernels& micro,
                                                        const DotKernels& dot) {
  return std::make_unique<InPlaceProjection>(micro, dot);
}

}  // namespace attnd::cpu
