#include "kernels/cpu/projection/packed_operands.h"

#include <array>
#include <cstring>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/host/memory.h"
#include "kernels/cpu/simd/prefetch.h"

namespace attnd::cpu {
namespace {

// The inputs of a strip that a worker packs at a time.
constexpr int32_t kPieceInputs = 4 * kBlockInputs;

// A panel's block stays in L1 while its outputs are written into it in turn.
template <int Size>
void Transpose(const WeightLayout& layout, const char* weight, char* packed) {
  const int64_t pitch = layout.pitch();
  for (int32_t panel = 0; panel < layout.outputs; panel += layout.panel_outputs) {
    const int32_t end = std::min(panel + layout.panel_outputs, layout.outputs);
    for (int32_t first = 0; first < layout.inputs; first += kBlockInputs) {
      const int32_t depth = DepthAt(first, layout.inputs);
      for (int32_t output = panel; output < end; ++output) {
        const char* from = weight + (int64_t{output} * layout.inputs + first) * Size;
        char* to = packed + layout.OffsetOf(first, output);
        for (int32_t i = 0; i < depth; ++i) std::memcpy(to + i * pitch, from + i * Size, Size);
      }
    }
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Weight>> PackedWeight::Make(const MicroKernels& micro,
                                                           const WeightLayout& layout,
                                                           const void* weight, const void* bias) {
  ATTND_ASSIGN(std::unique_ptr<Buffer> buffer, AllocateResident(layout.bytes()));
  if (bias != nullptr) {
    micro.widen(layout.dtype, bias, layout.outputs, static_cast<float*>(buffer->data()));
  }
  const auto transpose = layout.dtype == DType::kF32 ? Transpose<4> : Transpose<2>;
  transpose(layout, static_cast<const char*>(weight), static_cast<char*>(buffer->data()));
  return std::make_unique<PackedWeight>(layout, std::move(buffer));
}

bool PackedInputs::Fill(const MicroKernels& micro, std::span<const char* const> rows,
                        SharedPacking& packing, Worker& worker, const std::stop_token& stop) const {
  const int32_t strip_tokens = micro.product.strip_tokens;
  const int64_t strip_pieces = CeilDiv(projection_.inputs, kPieceInputs);
  const auto pack = [&](int64_t piece) {
    const int32_t begin = piece % strip_pieces * kPieceInputs;
    const int32_t end = std::min(begin + kPieceInputs, projection_.inputs);
    for (int32_t first = begin; first < end; first += kBlockInputs) {
      FillStrip(micro, rows, piece / strip_pieces * strip_tokens, first);
    }
  };
  return packing.Share(CeilDiv(projection_.tokens, strip_tokens) * strip_pieces, pack, worker,
                       stop);
}

void PackedInputs::FillStrip(const MicroKernels& micro, std::span<const char* const> rows,
                             int32_t token, int32_t first) const {
  const DType dtype = projection_.dtype;
  const int32_t count = std::min(micro.product.strip_tokens, projection_.tokens - token);
  const int32_t depth = DepthAt(first, projection_.inputs);
  const int32_t bytes = depth * SizeOf(dtype);
  float* const strip = At(first, token);
  std::array<float, kBlockInputs> floats;
  for (int32_t i = 0; i < count; ++i) {
    const char* from = rows[token + i] + int64_t{first} * SizeOf(dtype);
    Prefetch(from + bytes, bytes);
    micro.widen(dtype, from, depth, floats.data());
    for (int32_t input = 0; input < depth; ++input) strip[input * count + i] = floats[input];
  }
}

}  // namespace attnd::cpu
