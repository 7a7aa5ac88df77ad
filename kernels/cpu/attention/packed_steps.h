// A head's K and V in the form that dot products read, a step of keys at a time.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/cpu/attention/item_rows.h"
#include "kernels/cpu/simd/dot_kernels.h"
#include "kernels/cpu/simd/scratch.h"

namespace attnd::cpu {

// Step i has a sequence's keys from i * step_keys on: their scales, K's panels, and then V's.
struct StepLayout {
  StepLayout(const DotKernels& dot, const Problem& problem, bool with_values = true)
      : scaled(dot.precision == Precision::kInt8 || problem.scaling == Scaling::kByToken),
        keys(dot.step_keys),
        key_floats(RoundUp(problem.key_dim, kGranule)),
        value_floats(with_values ? RoundUp(problem.value_dim, kGranule) : 0),
        key_groups(RoundUp(CeilDiv(problem.key_dim, dot.group_size()), dot.tile_groups)),
        key_bytes(int64_t{key_groups} * kGroupBytes),
        value_panel_bytes(int64_t{keys} * dot.element_bytes() * dot.tile_columns),
        values_at(keys_at() + keys * key_bytes),
        bytes(values_at + value_floats / dot.tile_columns * value_panel_bytes) {}

  int64_t keys_at() const { return int64_t{3} * keys * SizeOf(DType::kF32); }
  // The scales from the step's key `first` on.
  KeyScales ScalesOf(char* step, int32_t first) const {
    if (!scaled) return {};
    float* const scales = reinterpret_cast<float*>(step) + first;
    return {.key = scales, .centred = scales + keys, .value = scales + keys + keys};
  }
  // The keys of step `index` that lie in `range`.
  KeyRange KeysOf(int32_t index, KeyRange range) const {
    return KeyRange{index * keys, (index + 1) * keys}.Within(range);
  }

  bool scaled;
  int32_t keys;
  int32_t key_floats;  // A row's elements, padded.
  int32_t value_floats;
  int32_t key_groups;
  int64_t key_bytes;  // The bytes of one packed key.
  int64_t value_panel_bytes;
  int64_t values_at;
  int64_t bytes;
};

inline KeyRange WholeGranules(KeyRange keys) {
  return {keys.begin / kGranule * kGranule, RoundUp(keys.end, kGranule)};
}

// Packs queries, keys and values for one worker. Borrows all that it is given.
class StepPacker {
 public:
  StepPacker(const DotKernels& dot, const Problem& problem, const StepLayout& layout)
      : dot_(dot), problem_(problem), layout_(layout) {}

  void TakeMemory(Scratch& scratch);

  // Call first for each item. In int8 it finds a centre for the head's keys. The keys of real
  // models share a large component, which would otherwise take up most of their codes' range. The
  // centre depends on the sequence alone, so all items agree on it.
  void Begin(const ItemRows& source);
  // Packs a row of the item, and gives its product with the centre.
  PackedRow PackQuery(const ItemRows& source, int32_t row, char* to, float& with_centre) const;
  // Packs `keys`, which lie in one step, and zeros for the rest of their granules.
  void PackStep(const ItemRows& source, KeyRange keys, char* step) const;

 private:
  // A row is prefetched when the one this far before it is read. Rows are transposed 16 at a time.
  static constexpr int32_t kLookahead = 32;

  // Where a granule's rows of K or of V lie, and then some more to prefetch.
  struct Rows {
    int32_t dim;
    int32_t bytes;
    KeyRange packed;  // The other rows stand for zeros.
    std::array<const char*, kGranule + kLookahead> at = {};
    std::array<float, kGranule + kLookahead> scales = {};  // From pages that are scaled by token.

    // Null for zeros.
    ATTND_SHARED const char* Take(const ItemRows& source, int32_t index) const {
      if (at[index + kLookahead] != nullptr) source.PrefetchSoon(at[index + kLookahead], bytes);
      return index >= packed.begin && index < packed.end ? at[index] : nullptr;
    }
  };

  // These take the granule that starts at the step's key `first`.
  void PackInt8Keys(const ItemRows& source, const Rows& k, int32_t first, char* step) const;
  void PackInt8Values(const ItemRows& source, const Rows& v, int32_t first, char* step) const;
  void PackBf16(const ItemRows& source, const Rows& k, const Rows& v, int32_t first,
                char* step) const;
  // Where the columns of K from the step's key `key` on go, and where that key's group of V goes.
  char* ColumnsAt(char* step, int32_t key) const;
  char* GroupAt(char* step, int32_t key) const;
  // These two pad the row to whole granules. The second returns the row itself if that will do.
  static void Widen(const ItemRows& source, const Rows& rows, int32_t index, float* to);
  const char* AsBf16(const ItemRows& source, const Rows& rows, int32_t index, char* copy) const;

  const DotKernels& dot_;
  const Problem& problem_;
  const StepLayout& layout_;
  float* centre_ = nullptr;
  float* floats_ = nullptr;  // A group of rows.
  char* packed_ = nullptr;   // kDotLanes rows of K, and then two of V.
};

}  // namespace attnd::cpu
