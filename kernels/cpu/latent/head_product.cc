// A head's matrix has a row for each output, as K has one for each key. So attention's products for
// scores read it as it lies, and the tokens take the place of queries.
#include "kernels/cpu/latent/head_product.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "kernels/api/elements.h"
#include "kernels/cpu/simd/quads.h"
#include "kernels/cpu/simd/scratch.h"

namespace attnd::cpu {
namespace {

constexpr int32_t kMostStreamedTokens = 4 * kDecodePanelRows;
// The panels that share one widening of the weight.
constexpr int32_t kBlockPanels = 4;

struct HeadItem {
  const HeadProduct& product;
  int32_t head;
  int32_t first_token;
  int32_t tokens;

  const void* X(int32_t token) const {
    return ElementAt(product.dtype, product.x.data, product.x.OffsetOf(first_token + token, head));
  }
  void* Y(int32_t token, int32_t output) const {
    return ElementAt(product.dtype, product.y.data,
                     product.y.OffsetOf(first_token + token, head) + output);
  }
  const char* Row(int32_t output) const {
    const int64_t row = int64_t{head} * product.outputs + output;
    return static_cast<const char*>(ElementAt(product.dtype, product.weight, row * product.inputs));
  }
};

// For few tokens, whose time goes to reading the weight. It is read once, in place. The inputs must
// be whole chunks.
class StreamedHeads {
 public:
  StreamedHeads(const MicroKernels& micro, const HeadProduct& product, Worker& worker)
      : micro_(micro),
        product_(product),
        tile_(RoundUp(2 * kStoredRowsStep, micro.lanes)),
        row_bytes_(int64_t{product.inputs} * SizeOf(product.dtype)),
        rows_(RoundUp(tile_, kStoredRowsStep)),
        pieces_(std::ssize(rows_) * row_bytes_ / Upcoming::kPieceBytes + Upcoming::kRunPieces) {
    Scratch::Divide(worker.scratch(), [&](Scratch& scratch) {
      for (Panel& panel : panels_) {
        panel.queries = scratch.Take(int64_t{product.inputs} * kDecodePanelRows);
        panel.scores = scratch.Take(std::ssize(rows_) * kDecodePanelRows);
      }
    });
  }

  void Run(const HeadItem& item) {
    for (int32_t token = 0; token < item.tokens; token += kDecodePanelRows) Load(item, token);
    for (int32_t first = 0; first < product_.outputs; first += tile_) {
      const int32_t count = std::min(tile_, product_.outputs - first);
      for (int32_t i = 0; i < std::ssize(rows_); ++i) {
        rows_[i] = item.Row(first + std::min(i, count - 1));
      }
      ListPieces(item.Row(first + count));
      Upcoming ahead{.pieces = pieces_.data(),
                     .pace = Upcoming::kRunCredit / Upcoming::kRunBytes,
                     .repeats = false};
      for (int32_t token = 0; token < item.tokens; token += kDecodePanelRows, ahead.pace = 0) {
        micro_.score_stored(panels_[token / kDecodePanelRows],
                            {product_.dtype, rows_.data(), count, product_.inputs}, 1, ahead);
      }
      for (int32_t token = 0; token < item.tokens; ++token) {
        const Panel& panel = panels_[token / kDecodePanelRows];
        const int32_t width = micro_.lanes / panel.line_keys;
        for (int32_t i = 0; i < count; ++i) {
          floats_[i] = panel.scores[i * width + token % kDecodePanelRows];
        }
        micro_.narrow(product_.dtype, floats_.data(), count, item.Y(token, first));
      }
    }
  }

 private:
  // In the form that Panel and StoredRows describe.
  void Load(const HeadItem& item, int32_t first) {
    Panel& panel = panels_[first / kDecodePanelRows];
    const int32_t count = std::min(kDecodePanelRows, item.tokens - first);
    const int32_t width = std::bit_ceil<uint32_t>(count);
    const int32_t lanes = micro_.lanes;
    const bool paired = product_.dtype == DType::kBF16;
    panel.vectors = 1;
    panel.line_keys = lanes / width;
    for (int32_t column = 0; column < width; ++column) {
      micro_.widen(product_.dtype, item.X(first + std::min(column, count - 1)), product_.inputs,
                   floats_.data());
      for (int32_t start = 0; start < product_.inputs; start += 2 * lanes) {
        float* const chunk = panel.queries + start * width + column * 2 * lanes;
        for (int32_t lane = 0; lane < lanes; ++lane) {
          chunk[lane] = floats_[start + (paired ? 2 * lane : lane)];
          chunk[lanes + lane] = floats_[start + (paired ? 2 * lane + 1 : lanes + lane)];
        }
      }
    }
  }

  // The weight from `next` on, which may be its end.
  void ListPieces(const char* next) {
    const char* const end =
        static_cast<const char*>(product_.weight) + row_bytes_ * product_.heads * product_.outputs;
    for (int64_t i = 0; i < std::ssize(pieces_); ++i) {
      pieces_[i] = next + std::min<int64_t>(i * Upcoming::kPieceBytes, end - next);
    }
  }

  const MicroKernels& micro_;
  const HeadProduct& product_;
  const int32_t tile_;
  const int64_t row_bytes_;
  std::vector<const char*> rows_;
  std::vector<const char*> pieces_;
  std::array<Panel, kMostStreamedTokens / kDecodePanelRows> panels_ = {};
  std::array<float, kMaxHeadDim> floats_ = {};
};

// Vectors run across tokens, so a token's bits do not depend on the others.
class TiledHeads {
 public:
  TiledHeads(const MicroKernels& micro, const HeadProduct& product, Worker& worker)
      : micro_(micro),
        product_(product),
        panel_tokens_(micro.panel_vectors * micro.lanes),
        band_(RoundUp(kBandOutputs, kQuad * micro.strip)),
        pitch_(Scratch::PitchFor(product.inputs)) {
    Scratch::Divide(worker.scratch(), [&](Scratch& scratch) {
      weights_ = scratch.Take(band_ * pitch_);
      float* const scores = scratch.Take(int64_t{band_} * panel_tokens_);
      for (Panel& panel : panels_) {
        panel = {.line_keys = 1,
                 .queries = scratch.Take(int64_t{RoundUp(product.inputs, kQuad)} * panel_tokens_),
                 .scores = scores};
      }
    });
  }

  void Run(const HeadItem& item) {
    for (int32_t token = 0; token < item.tokens; token += panel_tokens_) Load(item, token);
    for (int32_t first = 0; first < product_.outputs; first += band_) {
      const int32_t count = std::min(band_, product_.outputs - first);
      // The product also reads the rest of the last strip.
      for (int32_t i = 0; i < RoundUp(count, micro_.strip); ++i) {
        micro_.widen(product_.dtype, item.Row(first + std::min(i, count - 1)), product_.inputs,
                     weights_ + i * pitch_);
      }
      for (int32_t token = 0; token < item.tokens; token += panel_tokens_) {
        micro_.score(panels_[token / panel_tokens_], {weights_, pitch_, count, product_.inputs}, 1);
        Store(item, token, first, count);
      }
    }
  }

 private:
  static constexpr int32_t kBandOutputs = 128;

  // Columns past the last token repeat it.
  void Load(const HeadItem& item, int32_t first) {
    Panel& panel = panels_[first / panel_tokens_];
    const int32_t count = std::min(panel_tokens_, item.tokens - first);
    panel.vectors = CeilDiv(count, micro_.lanes);
    const int32_t width = panel.vectors * micro_.lanes;
    for (int32_t column = 0; column < width; column += kQuad) {
      for (int32_t i = 0; i < kQuad; ++i) {
        micro_.widen(product_.dtype, item.X(first + std::min(column + i, count - 1)),
                     product_.inputs, &quad_[i * kMaxHeadDim]);
      }
      for (int32_t d = 0; d < product_.inputs; d += kQuad) {
        TransposeQuad(&quad_[d], kMaxHeadDim, panel.queries + d * width + column, width);
      }
    }
  }

  void Store(const HeadItem& item, int32_t first_token, int32_t first_output, int32_t outputs) {
    const Panel& panel = panels_[first_token / panel_tokens_];
    const int32_t count = std::min(panel_tokens_, item.tokens - first_token);
    const int32_t width = panel.vectors * micro_.lanes;
    for (int32_t column = 0; column < count; column += kQuad) {
      for (int32_t d = 0; d < outputs; d += kQuad) {
        TransposeQuad(panel.scores + d * width + column, width, &quad_[d], kMaxHeadDim);
      }
      for (int32_t i = 0; i < std::min(kQuad, count - column); ++i) {
        micro_.narrow(product_.dtype, &quad_[i * kMaxHeadDim], outputs,
                      item.Y(first_token + column + i, first_output));
      }
    }
  }

  const MicroKernels& micro_;
  const HeadProduct& product_;
  const int32_t panel_tokens_;
  const int32_t band_;
  const int64_t pitch_;
  float* weights_ = nullptr;
  std::array<Panel, kBlockPanels> panels_ = {};
  QuadRows quad_ = {};
};

}  // namespace

HeadProductRun::HeadProductRun(const MicroKernels& micro, const HeadProduct& product,
                               bool batch_invariant, const std::stop_token& stop)
    : micro_(micro),
      product_(product),
      stop_(stop),
      streams_(!batch_invariant && product.tokens <= kMostStreamedTokens &&
               product.inputs % (2 * micro.lanes) == 0),
      block_tokens_(kBlockPanels * micro.panel_vectors * micro.lanes),
      blocks_(CeilDiv(product.tokens, block_tokens_)) {}

void HeadProductRun::Work(Worker& worker) {
  streams_ ? Drive<StreamedHeads>(worker) : Drive<TiledHeads>(worker);
}

template <typename Driver>
void HeadProductRun::Drive(Worker& worker) {
  Driver driver(micro_, product_, worker);
  for (int64_t index = 0; (index = next_++) < items() && worker.Proceed(stop_);) {
    const auto first = static_cast<int32_t>(index % blocks_ * block_tokens_);
    driver.Run({product_, static_cast<int32_t>(index / blocks_), first,
                std::min(block_tokens_, product_.tokens - first)});
    if (worker.ShouldPause()) return;
  }
}

}  // namespace attnd::cpu
