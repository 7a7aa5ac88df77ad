// What a GPU's attention kernel is given, and how it describes itself to the runtime.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "kernels/api/kernel.h"
#include "kernels/api/plan.h"
#include "kernels/api/problem.h"
#include "kernels/api/rules/paging.h"
#include "kernels/api/visibility.h"
#include "kernels/gpu/kernels/domains.h"
#include "kernels/gpu/kernels/vendor.h"

namespace attnd::gpu {

// The partial results of rows whose keys are split.
struct SplitPartials {
  float2* states;  // [partials, rows]: the maximum score, and the sum of probabilities.
  float* outputs;  // [partials, rows, PartialPitch]
  int32_t rows;
};

// Room for a kernel to copy K and V into a form of its own, in tiles that start at multiples of
// kKeys. It covers the keys that the pass reads.
struct Packed {
  static constexpr int kKeys = 128;
  struct Tile {
    int32_t sequence;
    int32_t first_key;
  };

  char* data;
  const Tile* tiles;
  const int32_t* tile_offsets;  // A sequence's key j is in tile tile_offsets[sequence] + j / kKeys.
  uint32_t count;
};

// The resolved lists of rules/lists.h. List number query_row * heads + head starts at that number
// times `pitch`, which is a multiple of kPadding.
struct ResolvedLists {
  static constexpr int kPadding = 64;

  // Null when the problem has no lists. Each is followed by kNoIndex up to the pitch.
  const int32_t* keys;
  const int32_t* counts;
  int32_t heads;
  int32_t pitch;

  ATTND_SHARED int64_t NumberOf(const Sequence& sequence, const WorkItem& item) const {
    return int64_t{sequence.query_row + item.first_query} * heads + (heads > 1 ? item.kv_head : 0);
  }
  ATTND_SHARED const int32_t* KeysOf(const Sequence& sequence, const WorkItem& item) const {
    return keys + NumberOf(sequence, item) * pitch;
  }
  // The item's places that hold a key.
  ATTND_SHARED KeyRange PlacesOf(const Sequence& sequence, const WorkItem& item) const {
    return KeyRange{0, counts[NumberOf(sequence, item)]}.Within(item.keys);
  }
};

// A problem, its tensors and its plan, passed by value. The device can read all that it points to.
struct Arguments {
  const void* q;
  void* out;
  float* lse;
  CacheLayer caches[kMaxCaches];  // Contiguous K/V is the first.
  KeyLayout layout;
  const uint8_t* masks;
  const float* sinks;         // May be null.
  const float* alibi_slopes;  // May be null.
  const float* key_scales;    // Null unless the pages are quantized with fixed scales.
  const float* value_scales;
  const void* bias;  // May be null.
  Bias bias_shape;
  ResolvedLists lists;
  const Sequence* sequences;
  int64_t sequence_bytes;
  int64_t page_table_bytes;
  const WorkItem* items;  // All lists: see `domains`.
  const Member* members;
  SplitPartials partials;
  Packed packed;
  // The first `resident` blocks of each domain start with the item of their rank in its list. Every
  // other item is number resident + tickets[domain]++. A block ends once it has done `slice_steps`,
  // which lets a short call have its place. The host cancels a launch by raising every count to
  // kCancelled. A kernel with no slice_steps only reads them.
  uint32_t* tickets;
  bool cancellable;
  uint32_t resident;
  uint32_t slice_steps;
  uint32_t item_count;  // Of all lists.
  DType dtype;
  DType kv_dtype;
  Scaling scaling;
  int32_t q_heads;
  int32_t key_dim;
  int32_t value_dim;
  int32_t value_stride;
  bool v_in_k;
  float scale;
  float softcap;  // 0 when off.
  Visibility visibility;
  Domains domains;
  void* scratch;  // What the kernel asked for, aligned to 256 bytes.
};

// The floats of a row in SplitPartials::outputs, which kernels move four at a time.
ATTND_SHARED int PartialPitch(const Arguments& arguments) {
  return RoundUp(arguments.value_dim, 4);
}

// What an item counts for in a block's slice.
ATTND_SHARED uint32_t StepsOf(const WorkItem& item, int32_t tile_keys) {
  return CeilDiv(item.keys.size(), tile_keys) + 1;
}

struct Scratch {
  int64_t bytes = 0;
  std::string failure;  // Unless it is empty, why the kernel cannot be launched.
};

struct KernelSpec {
  std::string name;
  Precision precision = Precision::kExact;
  bool for_decode = false;  // Such a kernel reads each input once.
  // The steps that a persistent block does in about 0.7 ms. With 0 there is a block for each
  // item, and the grid is Domains::BlocksForAll.
  uint32_t slice_steps = 0;
  bool (*runs_on)(const DeviceProperties& device);
  Extras takes;
  bool (*supports)(const Problem& problem);
  std::function<Tiling(const Problem& problem)> tiling;
  Crossover (*crossover)(const Problem& problem) = [](const Problem&) { return Crossover(); };
  // The bytes of Packed::data for one tile of all heads. Null or 0 when it packs nothing.
  int64_t (*packed_bytes)(const Problem& problem) = nullptr;
  // Fills Arguments::packed, once for all of a plan's pieces.
  Error (*pack)(const Arguments& arguments, StreamHandle stream) = nullptr;
  // Gets ready to launch a plan of that many items, which may block. May be empty.
  std::function<Scratch(const Problem& problem, int64_t items)> prepare;
  // Enqueues the kernel. The plan has at least one item.
  std::function<Error(const Problem& problem, const Arguments& arguments, uint32_t blocks,
                      StreamHandle stream)>
      launch;
  // Whether it computes the whole problem whatever its items are, and so cannot run in pieces.
  bool ignores_items = false;
};

}  // namespace attnd::gpu
