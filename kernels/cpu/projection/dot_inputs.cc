#include "kernels/cpu/projection/dot_inputs.h"

#include <array>

#include "kernels/cpu/simd/prefetch.h"

namespace attnd::cpu {
namespace {

// The tokens that a worker packs at a time. Their scales fill whole cache lines on x86.
constexpr int32_t kPieceTokens = 16;
constexpr int32_t kDotPieceInputs = 8 * kStepInputs;

}  // namespace

bool DotInputs::Fill(Worker& worker) const {
  const int64_t row_pieces = CeilDiv(projection_.inputs, kDotPieceInputs);
  const auto pack = [&](int64_t piece) {
    const auto first_token = static_cast<int32_t>(piece / row_pieces * kPieceTokens);
    const auto begin = static_cast<int32_t>(piece % row_pieces * kDotPieceInputs);
    const int32_t end_token = std::min(first_token + kPieceTokens, projection_.tokens);
    const int32_t end = std::min(begin + kDotPieceInputs, projection_.inputs);
    for (int32_t token = first_token; token < end_token; ++token) {
      for (int32_t first = begin; first < end; first += kStepInputs) Pack(first, token);
    }
  };
  return run_.packing.Share(CeilDiv(projection_.tokens, kPieceTokens) * row_pieces, pack, worker,
                            run_.stop);
}

PackedTokens DotInputs::At(int32_t first, int32_t token) const {
  const int64_t tokens = projection_.tokens;
  const int64_t size = dot_.element_bytes();
  char* const codes = reinterpret_cast<char*>(run_.memory);
  PackedTokens at{.pitch = RoundUp(DepthAt(first), kGranule) * size};
  at.codes = codes + first * tokens * size + token * at.pitch;
  if (dot_.precision != Precision::kInt8) return at;
  at.scales = reinterpret_cast<float*>(codes + tokens * RoundUp(projection_.inputs, kGranule)) +
              first / kStepInputs * tokens + token;
  at.starts =
      reinterpret_cast<int32_t*>(at.scales + CeilDiv(projection_.inputs, kStepInputs) * tokens);
  return at;
}

void DotInputs::Pack(int32_t first, int32_t token) const {
  const int64_t size = SizeOf(projection_.dtype);
  const int32_t depth = DepthAt(first);
  const int32_t padded = RoundUp(depth, kGranule);
  const char* const from = run_.x[token] + first * size;
  const PackedTokens to = At(first, token);
  Prefetch(from + depth * size, depth * size);
  if (dot_.precision != Precision::kInt8) {
    std::fill(std::copy_n(from, depth * size, to.codes), to.codes + to.pitch, 0);
    return;
  }
  alignas(kCacheLine) std::array<float, kStepInputs> floats;
  micro_.widen(projection_.dtype, from, depth, floats.data());
  std::fill(floats.begin() + depth, floats.begin() + padded, 0.0F);
  const PackedRow row = dot_.pack_row(floats.data(), padded, nullptr, to.codes);
  // Zeros get the least scale, whose denormal products would be slow.
  const bool zeros =
      std::all_of(floats.begin(), floats.begin() + depth, [](float x) { return x == 0; });
  *to.scales = zeros ? 0 : row.scale;
  *to.starts = row.start;
}

}  // namespace attnd::cpu
