// The one description of attention work. It is validated where it enters the server, so everything
// that takes a Problem may trust it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "kernels/api/dtype.h"

namespace attnd {

inline constexpr int kMaxHeadDim = 576;
// Bounds a batch's queries and its keys, so that a token's index fits an int32 with room to spare.
inline constexpr int64_t kMaxTokens = int64_t{1} << 30;
// Bounds the magnitude of a position, so that sums of positions cannot overflow.
inline constexpr int64_t kMaxPosition = int64_t{1} << 48;
// A sequence with at most this many queries is decoding, perhaps speculatively, unless a kernel's
// Crossover says otherwise.
inline constexpr int32_t kMaxDecodeQueries = 8;
// The most caches that one launch reads.
inline constexpr int kMaxCaches = 16;

// One sequence of a ragged batch. Query i stands at query_position + i, key j at key_position + j.
struct Sequence {
  int32_t query_row = 0;  // Its first row in q, out and lse.
  int32_t queries = 0;
  int32_t key_row = 0;  // Its first row in k and v. With pages, it only tells sequences apart.
  int32_t keys = 0;
  int64_t query_position = 0;
  int64_t key_position = 0;
  // Its mask is the [queries, mask_keys] bytes at this offset in Tensors::masks, and covers its
  // last mask_keys keys.
  int64_t mask_offset = 0;
  int32_t mask_keys = 0;
  // With pages, key j is token j % page_size of page Tensors::pages[first_page + j / page_size], in
  // Tensors::caches[cache].
  int32_t first_page = 0;
  int64_t cache = 0;

  bool operator==(const Sequence&) const = default;
};

// Keys that several decoding sequences hold in the same pages, and that all their queries see. A
// sequence's shared keys run on from its key 0 without a gap.
struct SharedKeys {
  int32_t begin = 0;
  int32_t end = 0;
  std::vector<int32_t> sequences;

  bool operator==(const SharedKeys&) const = default;
};

// The rules that hide keys by position. An absent rule is off.
struct PositionRules {
  bool causal = false;
  std::optional<int64_t> window_left;
  std::optional<int64_t> window_right;
  std::optional<int64_t> chunk;

  bool operator==(const PositionRules&) const = default;
};

// The coarsest arithmetic that the caller permits, or the one that a kernel uses.
enum class Precision : uint8_t { kExact, kFp8, kInt8 };

// The shape of Tensors::indices, which lists the keys that each query may see. Entry e names the
// keys at positions [e * block, (e + 1) * block), and -1 names none. A key that is named twice
// counts once, and the order of the entries changes no bit. See rules/lists.h.
struct KeyLists {
  int32_t entries = 1;
  int32_t block = 1;
  int32_t heads = 1;  // 1, or kv_heads for a list for each.

  bool operator==(const KeyLists&) const = default;
};

// The shape of Tensors::bias, in elements. A stride of 0 broadcasts. See rules/bias.h.
struct Bias {
  DType dtype = DType::kF32;  // f32, or Problem::dtype.
  int64_t elements = 0;
  int64_t sequence_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;  // 0 or 1.

  bool operator==(const Bias&) const = default;
};

// Where the scales of quantized pages are. An element is what is stored times its scale.
enum class Scaling : uint8_t {
  kFixed,      // In Problem::key_scales and value_scales.
  kByToken,    // In CacheLayer::k_scales and v_scales. See rules/scales.h.
  kMlaRecord,  // In each vector, which is an MlaRecord.
};

// A latent vector of 576 whose first 512 elements are V. The problem is fp8 and has v_in_k.
struct MlaRecord {
  static constexpr int kLatent = 512;
  static constexpr int kRotary = 64;
  static constexpr int kGroup = 128;  // The elements that share a scale.

  uint8_t latent[kLatent];  // e4m3
  float scales[kLatent / kGroup];
  uint16_t rotary[kRotary];  // bf16, with no scale.
};
static_assert(sizeof(MlaRecord) == 656);

struct Problem {
  DType dtype = DType::kF32;  // Of q, out, and K/V that is not quantized.
  int32_t q_heads = 1;
  int32_t kv_heads = 1;
  int32_t key_dim = 1;
  int32_t value_dim = 1;
  bool v_in_k = false;  // V is the first value_dim elements of K, and Tensors::v equals Tensors::k.
  std::vector<Sequence> sequences;  // In row order.

  PositionRules rules;
  float scale = 1;
  std::optional<float> softcap;
  std::vector<float> sinks;         // Empty, or one for each query head.
  std::vector<float> alibi_slopes;  // Likewise.
  std::optional<KeyLists> lists;    // With them, no key_position is negative.
  std::optional<Bias> bias;
  Precision precision = Precision::kExact;
  bool batch_invariant = false;

  int32_t page_size = 0;           // 0 when K/V is contiguous.
  std::optional<DType> quantized;  // With pages only: they hold fp8 or int8.
  Scaling scaling = Scaling::kFixed;
  // With `quantized` and kFixed, one for each KV head, and otherwise empty. With v_in_k, the two
  // are equal.
  std::vector<float> key_scales;
  std::vector<float> value_scales;
  // A hint, which lets a plan read those keys once. Empty with batch_invariant, ALiBi, lists or a
  // bias.
  std::vector<SharedKeys> shared;

  bool paged() const { return page_size > 0; }
  DType kv_dtype() const { return quantized.value_or(dtype); }
  int32_t group_size() const { return q_heads / kv_heads; }
  // Elements from one head of V to the next.
  int32_t value_stride() const { return v_in_k ? key_dim : value_dim; }
  // The bytes of one head's K for one token, in a page or contiguous, and the same for V.
  int32_t key_bytes() const {
    return scaling == Scaling::kMlaRecord ? sizeof(MlaRecord) : key_dim * SizeOf(kv_dtype());
  }
  int32_t value_bytes() const { return v_in_k ? key_bytes() : value_dim * SizeOf(kv_dtype()); }
  int64_t query_rows() const {
    return sequences.empty() ? 0 : sequences.back().query_row + sequences.back().queries;
  }
  int64_t key_rows() const {
    return sequences.empty() ? 0 : sequences.back().key_row + sequences.back().keys;
  }

  // Adds a sequence after the last one, aligned bottom-right, and returns it.
  Sequence& Append(int32_t queries, int32_t keys);
};

enum class Memory : uint8_t { kHost, kDevice };

// One layer's pages, in the device's own memory. A head's tokens lie together in a page, so that
// decode reads long runs. With v_in_k, v equals k and v_scales equals k_scales.
struct CacheLayer {
  void* k = nullptr;  // [pages, kv_heads, page_size, key_dim]
  void* v = nullptr;  // [pages, kv_heads, page_size, value_stride]
  // [pages, kv_heads, page_size] with Scaling::kByToken, and otherwise null.
  float* k_scales = nullptr;
  float* v_scales = nullptr;
};

// Where a new token goes: page * page_size + token in Tensors::caches[cache], or nowhere if -1.
struct Slot {
  int64_t index = -1;
  int64_t cache = 0;
};

// A GPU finds its copies of these by their bytes.
static_assert(std::has_unique_object_representations_v<Sequence> &&
              std::has_unique_object_representations_v<Slot>);

// Never changed once shared, so a device keeps its copy for as long as it is given the same one. An
// entry that holds no key visible by position may be any number.
using PageTable = std::shared_ptr<const std::vector<int32_t>>;

// The buffers of one call, all row-major and borrowed. Those on a device are aligned to 16 bytes.
//
// With pages, k and v are the new tokens, one for each slot, in Problem::dtype. They are stored, as
// x / scale rounded to nearest and saturated if the pages are quantized, before any query attends.
struct Tensors {
  const void* q = nullptr;         // [query_rows, q_heads, key_dim]
  const void* k = nullptr;         // [key_rows, kv_heads, key_dim]
  const void* v = nullptr;         // [key_rows, kv_heads, value_stride]
  const uint8_t* masks = nullptr;  // Always on the host. A byte that is not 0 lets a key be seen.
  void* out = nullptr;             // [query_rows, q_heads, value_dim]
  float* lse = nullptr;            // [query_rows, q_heads], or null if it is not wanted.
  Memory memory = Memory::kHost;   // Of q, k, v, out, lse and bias.
  const void* bias = nullptr;      // Each element is finite or -inf.
  // [query_rows, lists->heads, lists->entries]. Nobody has checked them, and their owner may change
  // them at any time. So a device bounds each as it uses it, and one out of range is
  // INVALID_ARGUMENT.
  const int32_t* indices = nullptr;
  Memory indices_memory = Memory::kHost;

  std::span<const CacheLayer> caches;  // At most kMaxCaches.
  PageTable pages;                     // May be null when no query sees a key.
  std::span<const Slot> slots;         // No two name the same place.
  // Only for a device with several homes, and then empty or one for each cache. Unless it is 0, the
  // cache keeps its heads apart: each is [pages, page_size, dim], this many bytes after the last.
  // So are its scales, each [pages, page_size].
  std::span<const int64_t> head_strides;
};

// The size of each buffer in Tensors. `v` is 0 when V lies in K.
struct TensorBytes {
  int64_t q = 0;
  int64_t k = 0;
  int64_t v = 0;
  int64_t masks = 0;
  int64_t out = 0;
  int64_t lse = 0;
  int64_t indices = 0;
  int64_t bias = 0;

  int64_t outputs() const { return out + lse; }
};

// `new_tokens` counts the slots of a paged problem.
TensorBytes BytesOf(const Problem& problem, int64_t new_tokens = 0);

// Whether the largest q.k is the largest score, and the scale stays finite and normal in base 2.
// The choice of a kernel may depend on the values of scales and sinks through this alone, since
// those differ among the layers that share a choice.
bool HasPlainScale(const Problem& problem);

// 2 (Dk + Dv) for each head and each (query, key) pair that the position rules leave visible, up
// to what a list can name.
double FlopsOf(const Problem& problem);

}  // namespace attnd
