#include "kernels/cpu/attention/packed_steps.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/simd/prefetch.h"

namespace attnd::cpu {
namespace {

// The centre is the mean of this many keys, evenly spaced.
constexpr int32_t kCentreKeys = 32;

}  // namespace

void StepPacker::TakeMemory(Scratch& scratch) {
  centre_ = scratch.Take(layout_.key_floats);
  floats_ = scratch.Take(int64_t{kGroupBytes} * std::max(layout_.key_floats, layout_.value_floats));
  packed_ = scratch.TakeBytes(int64_t{kDotLanes} * layout_.key_floats * dot_.element_bytes());
}

void StepPacker::Begin(const ItemRows& source) {
  if (dot_.precision != Precision::kInt8) return;
  std::fill_n(centre_, layout_.key_floats, 0.0F);
  const KeyRange seen = source.SequenceKeys();
  const int32_t count = std::min(seen.size(), kCentreKeys);
  std::array<const char*, kCentreKeys + kRowsAhead> rows = {};
  for (int32_t i = 0; i < count; ++i) {
    const auto key = static_cast<int32_t>(seen.begin + int64_t{seen.size()} * i / count);
    const char* value = nullptr;
    source.Locate({key, key + 1}, &rows[i], &value);
  }
  const float share = 1 / static_cast<float>(std::max(count, 1));
  for (int32_t i = 0; i < count; ++i) {
    Widen(&rows[i], problem_.key_dim, floats_);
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
    std::array<const char*, kGranule + kRowsAhead> k = {};
    std::array<const char*, kGranule + kRowsAhead> v = {};
    const KeyRange known = keys.Within({first, first + kGranule + kRowsAhead});
    source.Locate(known, &k[known.begin - first], &v[known.begin - first]);
    PackKeys(k.data(), first % layout_.keys, step);
    PackValues(v.data(), first % layout_.keys, step);
  }
}

void StepPacker::PackKeys(const char* const* rows, int32_t first, char* step) const {
  const KeyScales scales = layout_.ScalesOf(step, first);
  const int64_t pitch = int64_t{layout_.key_floats} * dot_.element_bytes();
  for (int32_t key = 0; key < kGranule; key += kDotLanes) {
    for (int32_t i = key; i < key + kDotLanes; ++i) {
      Widen(rows + i, problem_.key_dim, floats_);
      const PackedRow row =
          dot_.pack_row(floats_, layout_.key_floats, centre_, packed_ + (i - key) * pitch);
      scales.key[i] = row.scale;
      scales.centred[i] = row.centred;
    }
    const int64_t column = key % dot_.tile_columns;
    dot_.transpose(packed_, pitch, layout_.key_groups,
                   step + layout_.keys_at() + (first + key - column) * layout_.key_bytes +
                       column * kGroupBytes);
  }
}

void StepPacker::PackValues(const char* const* rows, int32_t first, char* step) const {
  const KeyScales scales = layout_.ScalesOf(step, first);
  const int64_t key_bytes = int64_t{dot_.tile_columns} * dot_.element_bytes();
  for (int32_t key = 0; key < kGranule; key += dot_.group_size()) {
    for (int64_t i = 0; i < dot_.group_size(); ++i) {
      Widen(rows + key + i, problem_.value_dim, floats_ + i * layout_.value_floats);
    }
    dot_.pack_group(floats_, layout_.value_floats,
                    step + layout_.values_at + (first + key) * key_bytes, layout_.value_panel_bytes,
                    scales.value + key);
  }
}

void StepPacker::Widen(const char* const* row, int32_t dim, float* to) const {
  const DType type = problem_.kv_dtype();
  if (row[kRowsAhead] != nullptr) PrefetchRow(row[kRowsAhead], int64_t{dim} * SizeOf(type));
  if (*row != nullptr) micro_.widen(type, *row, dim, to);
  std::fill(to + (*row != nullptr ? dim : 0), to + RoundUp(dim, kGranule), 0.0F);
}

}  // namespace attnd::cpu
