// Brings an item's K and V to LDS through registers, a tile ahead of their use.
#pragma once

#include <algorithm>

#include "kernels/gpu/kernels/launch.h"
#include "kernels/mi300x/kernels/key_tiles.h"
#include "kernels/mi300x/kernels/units.h"

namespace attnd::mi300x {

enum class Stored : uint8_t { kPlain, kCodes, kCodesAndScales };

// A wave can wait only for its loads in the order of their issue, and the compiler can count only
// those that are always issued. So no load is conditional: keys past the item's last repeat the
// last key, and their probabilities are 0, and columns past a head's last chunk repeat the last
// chunk, where q is 0. No slot outside the item is read. Page numbers are loaded one tile before
// the keys that they locate.
template <typename Tiles, Stored Form>
class KeyStream {
 public:
  // The item must have keys.
  ATTND_DEVICE KeyStream(const gpu::Arguments& arguments, const Sequence& sequence,
                         const WorkItem& item, Units units)
      : arguments_(arguments),
        sequence_(sequence),
        item_(item),
        cache_(arguments.caches[sequence.cache]),
        units_(units),
        key_(item.keys.begin + Tiles::FirstKey() + threadIdx.x % 4) {
    LookUp();
    FetchKeys();
    FetchValues();
  }

  // These two alternate. Each stores one tile, and starts to load the next.
  ATTND_DEVICE void StageKeys(Tiles& tiles) {
    Chunk chunks[4];
    WidenAll(keys_, units_.key, chunks);
    tiles.PutKeys(chunks);
    FetchKeys();
  }

  ATTND_DEVICE void StageValues(Tiles& tiles) {
    Chunk chunks[4];
    WidenAll(values_, units_.value, chunks);
    tiles.PutValues(chunks);
    FetchValues();
  }

 private:
  using T = typename Tiles::Element;
  using Run = std::conditional_t<Form == Stored::kPlain, Chunk, Codes<T>>;
  static constexpr uint32_t kElementBytes = Form == Stored::kPlain ? sizeof(T) : 1;

  struct Fetched {
    Run runs[4];
    float scale;  // Of the key that this lane located.
  };

  ATTND_DEVICE bool paged() const { return arguments_.layout.page_size > 0; }

  // Four neighbouring lanes need the same four keys, and each locates one. Contiguous K/V counts as
  // one endless page, whose number is loaded from anywhere and not used.
  ATTND_DEVICE void LookUp() {
    const KeyLayout& layout = arguments_.layout;
    const int32_t* pages =
        paged() ? layout.pages + sequence_.first_page : &arguments_.sequences->first_page;
    const uint32_t page_size = paged() ? layout.page_size : UINT32_MAX;
    const uint32_t key = min(key_, item_.keys.end - 1);
    key_ += Tiles::kKeys;
    token_ = key % page_size;
    page_ = Load<uint32_t>(pages + key / page_size);
  }

  ATTND_DEVICE void FetchKeys() {
    // Contiguous K/V lies as pages of one token do.
    KeyLayout layout = arguments_.layout;
    layout.page_size = max(layout.page_size, 1);
    const uint32_t row = sequence_.key_row + token_;
    vector_ = layout.VectorAt(paged() ? page_ : row, paged() ? token_ : 0, item_.kv_head);
    Fetch(keys_, cache_.k, cache_.k_scales, arguments_.key_dim, arguments_.key_dim);
    LookUp();
    KeepOrder();
  }

  ATTND_DEVICE void FetchValues() {
    Fetch(values_, cache_.v, cache_.v_scales, arguments_.value_dim, arguments_.value_stride);
  }

  ATTND_DEVICE void Fetch(Fetched& to, const void* tensor, const float* scales, int dim,
                          uint32_t stride) const {
    const auto* column = static_cast<const char*>(tensor) +
                         min(Tiles::FirstColumn(), dim - kInChunk<T>) * kElementBytes;
    const int64_t offset = vector_ * (stride * kElementBytes);
    if constexpr (Form == Stored::kCodesAndScales) to.scale = Load<float>(scales + vector_);
    to.runs[0] = Load<Run>(column + FromQuadLane<0>(offset));
    to.runs[1] = Load<Run>(column + FromQuadLane<1>(offset));
    to.runs[2] = Load<Run>(column + FromQuadLane<2>(offset));
    to.runs[3] = Load<Run>(column + FromQuadLane<3>(offset));
  }

  ATTND_DEVICE void WidenAll(const Fetched& from, gpu::PowerOfTwo unit, Chunk (&chunks)[4]) const {
    chunks[0] = Widened<0>(from, unit);
    chunks[1] = Widened<1>(from, unit);
    chunks[2] = Widened<2>(from, unit);
    chunks[3] = Widened<3>(from, unit);
  }

  template <int Index>
  ATTND_DEVICE Chunk Widened(const Fetched& from, gpu::PowerOfTwo unit) const {
    if constexpr (Form == Stored::kPlain) {
      return from.runs[Index];
    } else if constexpr (Form == Stored::kCodes) {
      return Widen<T>(arguments_.kv_dtype, from.runs[Index]);
    } else {
      return Widen<T>(arguments_.kv_dtype, from.runs[Index],
                      FromQuadLane<Index>(from.scale * unit.inverse()));
    }
  }

  const gpu::Arguments& arguments_;
  const Sequence& sequence_;
  const WorkItem& item_;
  const CacheLayer cache_;
  const Units units_;
  int32_t key_;  // The next key to look up.
  uint32_t page_ = 0;
  uint32_t token_ = 0;
  int64_t vector_ = 0;
  Fetched keys_;
  Fetched values_;
};

inline bool CanStream(const Problem& problem) {
  const auto fits = [](int32_t dim) { return dim <= 256 && dim % kInChunk<Half> == 0; };
  return problem.dtype != DType::kF32 && fits(problem.key_dim) && fits(problem.value_dim);
}

// Returns body.operator()<Tiles, Stored>() with the narrowest tiles that hold the heads.
template <typename Body>
auto WithStream(const Problem& problem, Body body) {
  return WithHalfType(problem.dtype, [&]<typename T>(T) {
    const auto with = [&]<int Dim>() {
      using Tiles = KeyTiles<T, Dim>;
      if (!problem.quantized) return body.template operator()<Tiles, Stored::kPlain>();
      return problem.scaling == Scaling::kFixed
                 ? body.template operator()<Tiles, Stored::kCodes>()
                 : body.template operator()<Tiles, Stored::kCodesAndScales>();
    };
    const int32_t dim = std::max(problem.key_dim, problem.value_dim);
    if (dim <= 64) return with.template operator()<64>();
    return dim <= 128 ? with.template operator()<128>() : with.template operator()<256>();
  });
}

}  // namespace attnd::mi300x
