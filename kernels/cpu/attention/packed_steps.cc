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
  std::array<const char*, kCentreKeys + kRowsAhead> rows = {};
  std::array<float, kCentreKeys> scales = {};
  for (int32_t i = 0; i < count; ++i) {
    const auto key = static_cast<int32_t>(seen.begin + int64_t{seen.size()} * i / count);
    const char* value = nullptr;
    source.Locate({key, key + 1}, &rows[i], &value);
    float value_scale = 0;
    source.ReadScales({key, key + 1}, &scales[i], &value_scale);
  }
  const float share = 1 / static_cast<float>(std::max(count, 1));
  for (int32_t i = 0; i < count; ++i) {
    Widen(source, &rows[i], problem_.key_dim, scales[i], floats_);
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
  for (int32_t first = whole.begin; first < whole.end; first += kGranule) {
    Rows k;
    Rows v;
    const KeyRange known = keys.Within({first, first + kGranule + kRowsAhead});
    const int32_t skipped = known.begin - first;
    source.Locate(known, &k.at[skipped], &v.at[skipped]);
    source.ReadScales(keys.Within({first, first + kGranule}), &k.scales[skipped],
                      &v.scales[skipped]);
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
      Widen(source, &k.at[i], problem_.key_dim, k.scales[i], floats_);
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
    for (int64_t i = 0; i < kGroupBytes; ++i) {
      Widen(source, &v.at[key + i], problem_.value_dim, v.scales[key + i],
            floats_ + i * layout_.value_floats);
    }
    dot_.pack_group(floats_, layout_.value_floats, GroupAt(step, first + key),
                    layout_.value_panel_bytes, scales.value + key);
  }
}

void StepPacker::PackBf16(const ItemRows& source, const Rows& k, const Rows& v, int32_t first,
                          char* step) const {
  if (layout_.scaled) {
    const KeyScales scales = layout_.ScalesOf(step, first);
    std::ranges::copy(k.scales, scales.key);
    std::ranges::copy(v.scales, scales.value);
  }
  const int64_t key_pitch = int64_t{layout_.key_floats} * SizeOf(DType::kBF16);
  const int64_t value_pitch = int64_t{layout_.value_floats} * SizeOf(DType::kBF16);
  std::array<const char*, kDotLanes> rows;
  for (int32_t key = 0; key < kGranule; key += kDotLanes) {
    for (int32_t i = 0; i < kDotLanes; ++i) {
      rows[i] = AsBf16(source, &k.at[key + i], problem_.key_dim, packed_ + i * key_pitch);
    }
    dot_.transpose(rows.data(), layout_.key_groups, ColumnsAt(step, first + key));
    for (int32_t pair = 0; pair < kDotLanes && layout_.value_floats > 0; pair += 2) {
      for (int32_t i = pair; i < pair + 2 && !problem_.v_in_k; ++i) {
        rows[i] = AsBf16(source, &v.at[key + i], problem_.value_dim,
                         packed_ + kDotLanes * key_pitch + i % 2 * value_pitch);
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

ATTND_SHARED void StepPacker::PrefetchAfter(const char* const* row, int32_t dim) const {
  if (row[kRowsAhead] == nullptr) return;
  PrefetchRow(row[kRowsAhead],
              dim == problem_.key_dim ? problem_.key_bytes() : problem_.value_bytes());
}

void StepPacker::Widen(const ItemRows& source, const char* const* row, int32_t dim, float scale,
                       float* to) const {
  PrefetchAfter(row, dim);
  if (*row != nullptr) source.WidenRow(*row, dim, scale, to);
  std::fill(to + (*row != nullptr ? dim : 0), to + RoundUp(dim, kGranule), 0.0F);
}

const char* StepPacker::AsBf16(const ItemRows& source, const char* const* row, int32_t dim,
                               char* copy) const {
  if (*row != nullptr && !problem_.quantized && dim % kGranule == 0) {
    PrefetchAfter(row, dim);
    return *row;
  }
  Widen(source, row, dim, 1, floats_);
  dot_.pack_row(floats_, RoundUp(dim, kGranule), nullptr, copy);
  return copy;
}

}  // namespace attnd::cpu
