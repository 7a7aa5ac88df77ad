#include "kernels/cpu/attention/packed_steps.h"

#include <algorithm>
#include <array>

namespace attnd::cpu {
namespace {

// The centre is the mean of this many keys, evenly spaced.
constexpr int32_t kCentreKeys = 32;

}  // namespace

void StepPacker::TakeMemory(Scratch& scratch) {
  centre_ = scratch.Take(layout_.key_floats);
  floats_ = scratch.Take(int64_t{kGroupBytes} * std::max(layout_.key_floats, layout_.value_floats));
  packed_ = scratch.TakeBytes(
      (int64_t{kDotLanes} * layout_.key_floats + int64_t{2} * layout_.value_floats) *
      dot_.element_bytes());
}

void StepPacker::Begin(const ItemRows& source) {
  if (dot_.precision != Precision::kInt8) return;
  std::fill_n(centre_, layout_.key_floats, 0.0F);
  const KeyRange seen = source.SequenceKeys();
  const int32_t count = std::min(seen.size(), kCentreKeys);
  Rows rows{.dim = problem_.key_dim, .bytes = problem_.key_bytes(), .packed = {0, count}};
  TokenScales scales;
  for (int32_t i = 0; i < count; ++i) {
    const auto key = static_cast<int32_t>(seen.begin + int64_t{seen.size()} * i / count);
    const char* value = nullptr;
    float value_scale = 0;
    source.Locate({key, key + 1}, &rows.at[i], &value, &scales);
    source.PrefetchSoon(rows.at[i], rows.bytes);
    scales.Read(&rows.scales[i], &value_scale);
  }
  const float share = 1 / static_cast<float>(std::max(count, 1));
  for (int32_t i = 0; i < count; ++i) {
    Widen(source, rows, i, floats_);
    for (int32_t d = 0; d < problem_.key_dim; ++d) centre_[d] += floats_[d] * share;
  }
}

PackedRow StepPacker::PackQuery(const ItemRows& source, int32_t row, char* to,
                                float& with_centre) const {
  source.WidenQuery(row, floats_);
  std::fill(floats_ + problem_.key_dim, floats_ + layout_.key_floats, 0.0F);
  with_centre = 0;
  if (dot_.precision == Precision::kInt8) {
    std::array<float, kDotLanes> sums = {};
    for (int32_t d = 0; d < layout_.key_floats; d += kDotLanes) {
      for (int i = 0; i < kDotLanes; ++i) sums[i] += floats_[d + i] * centre_[d + i];
    }
    for (const float sum : sums) with_centre += sum;
  }
  return dot_.pack_row(floats_, layout_.key_floats, nullptr, to);
}

void StepPacker::PackStep(const ItemRows& source, KeyRange keys, char* step) const {
  const KeyRange whole = WholeGranules(keys);
  const KeyRange readable = {keys.begin, source.SequenceKeys().end};
  TokenScales scales;
  for (int32_t first = whole.begin; first < whole.end; first += kGranule) {
    const KeyRange known = readable.Within({first, first + kGranule + kLookahead});
    const int32_t skipped = known.begin - first;
    const KeyRange packed = {skipped, std::min(keys.end - first, kGranule)};
    Rows k{.dim = problem_.key_dim, .bytes = problem_.key_bytes(), .packed = packed};
    Rows v{.dim = problem_.value_dim, .bytes = problem_.value_bytes(), .packed = packed};
    source.Locate(known, &k.at[skipped], &v.at[skipped], &scales);
    scales.Read(&k.scales[skipped], &v.scales[skipped]);
    if (dot_.precision == Precision::kInt8) {
      PackInt8Keys(source, k, first % layout_.keys, step);
      PackInt8Values(source, v, first % layout_.keys, step);
    } else {
      PackBf16(source, k, v, first % layout_.keys, step);
    }
  }
}

void StepPacker::PackInt8Keys(const ItemRows& source, const Rows& k, int32_t first,
                              char* step) const {
  const KeyScales scales = layout_.ScalesOf(step, first);
  std::array<const char*, kDotLanes> rows;
  for (int32_t key = 0; key < kGranule; key += kDotLanes) {
    for (int32_t i = key; i < key + kDotLanes; ++i) {
      char* const codes = packed_ + int64_t{i - key} * layout_.key_floats;
      Widen(source, k, i, floats_);
      const PackedRow row = dot_.pack_row(floats_, layout_.key_floats, centre_, codes);
      scales.key[i] = row.scale;
      scales.centred[i] = row.centred;
      rows[i - key] = codes;
    }
    dot_.transpose(rows.data(), layout_.key_groups, ColumnsAt(step, first + key));
  }
}

void StepPacker::PackInt8Values(const ItemRows& source, const Rows& v, int32_t first,
                                char* step) const {
  const KeyScales scales = layout_.ScalesOf(step, first);
  for (int32_t key = 0; key < kGranule; key += kGroupBytes) {
    for (int32_t i = 0; i < kGroupBytes; ++i) {
      Widen(source, v, key + i, floats_ + int64_t{i} * layout_.value_floats);
    }
    dot_.pack_group(floats_, layout_.value_floats, GroupAt(step, first + key),
                    layout_.value_panel_bytes, scales.value + key);
  }
}

void StepPacker::PackBf16(const ItemRows& source, const Rows& k, const Rows& v, int32_t first,
                          char* step) const {
  if (layout_.scaled) {
    const KeyScales scales = layout_.ScalesOf(step, first);
    std::copy_n(k.scales.begin(), kGranule, scales.key);
    // A scale past the packed keys may be NaN, and a probability of 0 must stay 0.
    std::fill(std::copy_n(v.scales.begin(), v.packed.end, scales.value), scales.value + kGranule,
              0.0F);
  }
  const int64_t key_pitch = int64_t{layout_.key_floats} * SizeOf(DType::kBF16);
  const int64_t value_pitch = int64_t{layout_.value_floats} * SizeOf(DType::kBF16);
  std::array<const char*, kDotLanes> rows;
  for (int32_t key = 0; key < kGranule; key += kDotLanes) {
    for (int32_t i = 0; i < kDotLanes; ++i) {
      rows[i] = AsBf16(source, k, key + i, packed_ + i * key_pitch);
    }
    dot_.transpose(rows.data(), layout_.key_groups, ColumnsAt(step, first + key));
    for (int32_t pair = 0; pair < kDotLanes && layout_.value_floats > 0; pair += 2) {
      for (int32_t i = pair; i < pair + 2 && !problem_.v_in_k; ++i) {
        rows[i] = AsBf16(source, v, key + i, packed_ + kDotLanes * key_pitch + i % 2 * value_pitch);
      }
      dot_.pack_pair(&rows[pair], layout_.value_floats, GroupAt(step, first + key + pair),
                     layout_.value_panel_bytes);
    }
  }
}

char* StepPacker::ColumnsAt(char* step, int32_t key) const {
  const int64_t column = key % dot_.tile_columns;
  return step + layout_.keys_at() + (key - column) * layout_.key_bytes + column * kGroupBytes;
}

char* StepPacker::GroupAt(char* step, int32_t key) const {
  return step + layout_.values_at + int64_t{key} * dot_.tile_columns * dot_.element_bytes();
}

void StepPacker::Widen(const ItemRows& source, const Rows& rows, int32_t index, float* to) {
  const char* const row = rows.Take(source, index);
  if (row != nullptr) source.WidenRow(row, rows.dim, rows.scales[index], to);
  std::fill(to + (row != nullptr ? rows.dim : 0), to + RoundUp(rows.dim, kGranule), 0.0F);
}

ATTND_SHARED const char* StepPacker::AsBf16(const ItemRows& source, const Rows& rows, int32_t index,
                                            char* copy) const {
  const char* const row = rows.Take(source, index);
  const bool whole = row != nullptr && rows.dim % kGranule == 0;
  if (whole && !problem_.quantized) return row;
  if (!whole) std::fill_n(copy, RoundUp(rows.dim, kGranule) * SizeOf(DType::kBF16), 0);
  if (row != nullptr) source.RowAsBf16(row, rows.dim, copy);
  return copy;
}

}  // namespace attnd::cpu
