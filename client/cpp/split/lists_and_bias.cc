#include "client/cpp/split/lists_and_bias.h"

#include <algorithm>
#include <array>
#include <span>

#include "absl/strings/str_join.h"
#include "kernels/api/rules/lists.h"

namespace attnd::client {
namespace {

constexpr size_t kBiasRank = 4;

std::string FormOf(const TensorView& view) {
  return absl::StrCat(v1::DataType_Name(view.dtype), " [", absl::StrJoin(view.shape, ", "), "]");
}

}  // namespace

absl::Status CheckLists(const TensorView& indices, const v1::AttentionOptions& options,
                        int64_t tokens, int64_t kv_heads) {
  if (!indices) return absl::OkStatus();
  if (const int64_t block = IndexBlockOf(options); block < 1 || block > INT32_MAX) {
    return Refuse("options.index_block is ", block, ", but must be 1 to ", INT32_MAX);
  }
  const TensorView::Sizes& shape = indices.shape;
  const bool by_head =
      shape.size() == 3 && (kv_heads == 0 || shape[1] == kv_heads || shape[1] == 1);
  if (indices.dtype == v1::DATA_TYPE_I32 && (shape.size() == 2 || by_head) && shape[0] == tokens) {
    return absl::OkStatus();
  }
  return Refuse("indices is ", FormOf(indices), ", but must be i32 [", tokens, ", n] or [", tokens,
                ", KV heads, n]");
}

absl::Status KeepEntries(const TensorView& indices, Range rows, int64_t block, KeysInPart keys) {
  const auto names = [&](int32_t entry, Range positions) {
    return std::max(entry * block, positions.begin) < std::min((entry + 1L) * block, positions.end);
  };
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const TensorView lists = RowsOf(indices, {row, row + 1});
    for (int32_t& entry :
         std::span(reinterpret_cast<int32_t*>(lists.data), lists.bytes() / sizeof(int32_t))) {
      if (entry == kNoIndex) continue;
      if (entry < 0 || !names(entry, keys.whole)) return IndexOutOfRange(row, entry);
      entry = names(entry, keys.own) ? static_cast<int32_t>(entry - keys.origin / block) : kNoIndex;
    }
  }
  return absl::OkStatus();
}

absl::Status CheckBias(const TensorView& bias, v1::DataType q_dtype, const ScoreSizes& scores) {
  if (!bias) return absl::OkStatus();
  if ((bias.dtype == v1::DATA_TYPE_F32 || bias.dtype == q_dtype) &&
      bias.shape.size() <= kBiasRank) {
    const TensorView::Sizes shape = BiasOf(bias, {}).shape;
    if ((shape[0] == 1 || shape[0] == scores.sequences) &&
        (shape[1] == 1 || shape[1] == scores.heads || scores.heads == 0) &&
        (shape[2] == 1 || shape[2] >= scores.queries) &&
        (shape[3] == 1 || shape[3] >= scores.keys)) {
      return absl::OkStatus();
    }
  }
  return Refuse("bias is ", FormOf(bias), ", but must be in f32 or q's type, and broadcast to [",
                scores.sequences, ", ", scores.heads == 0 ? "Hq" : absl::StrCat(scores.heads),
                ", at least ", scores.queries, ", at least ", scores.keys, "]");
}

TensorView BiasOf(const TensorView& bias, const ScoreRanges& scores) {
  TensorView part = bias;
  if (!bias) return part;
  part.strides.insert(part.strides.begin(), kBiasRank - bias.shape.size(), 0);
  part.shape.insert(part.shape.begin(), kBiasRank - bias.shape.size(), 1);
  int axis = 0;
  for (const Range wanted : {scores.sequences, scores.heads, scores.queries, scores.keys}) {
    // An empty range keeps one element, which nothing reads.
    if (const int64_t size = part.shape[axis]; size > 1) {
      const int64_t begin = std::min(wanted.begin, size - 1);
      part = part.Slice(axis, begin, std::clamp(wanted.end, begin + 1, size));
    }
    ++axis;
  }
  return part;
}

}  // namespace attnd::client
