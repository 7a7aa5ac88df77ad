#include "kernels/cpu/a64fx/sve_kernels.h"

#include "kernels/cpu/a64fx/sve_vectors.h"

namespace attnd::a64fx::sve {

int VectorBits() { return static_cast<int>(Lanes()) * 32; }

cpu::MicroKernels Table() {
  return {.name = "a64fx-sve",
          .lanes = static_cast<int>(Lanes()),
          .panel_vectors = kPanelVectors,
          .strip = kStrip,
          .widen = Widen,
          .dequantize = Dequantize,
          .narrow = Narrow,
          .quantize = Quantize,
          .score = Score,
          .modify = Modify,
          .hide = Hide,
          .softmax = Softmax,
          .accumulate = Accumulate,
          .score_stored = ScoreStored,
          .accumulate_stored = AccumulateStored,
          .scale_keys = ScaleKeys,
          .list_pieces = ListPieces,
          .add_rectified = AddRectified,
          .product = ProductTable()};
}

}  // namespace attnd::a64fx::sve
