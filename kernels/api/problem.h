// The one description of attention work. It is validated where it enters the server, so everything
// that takes a Problem may trust it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/api/dtype.h"

namespace attnd {

inline constexpr int kMaxHeadDim = 576;
// Bounds a batch's queries and its keys, so that a token's index fits an int32 with room to spare.
inline constexpr int64_t kMaxTokens = int64_t{1} << 30;
// Bounds the magnitude of a position, so that sums of positions cannot overflow.
inline constexpr int64_t kMaxPosition = int64_t{1} << 48;

// One sequence of a ragged batch. Query i stands at query_position + i, key j at key_position + j.
struct Sequence {
  int32_t query_row = 0;  // Its first row in q, out and lse.
  int32_t queries = 0;
  int32_t key_row = 0;  // Its first row in k and v.
  int32_t keys = 0;
  int64_t query_position = 0;
  int64_t key_position = 0;
  // Its mask is the [queries, mask_keys] bytes at this offset in Tensors::masks, and covers its
  // last mask_keys keys.
  int64_t mask_offset = 0;
  int32_t mask_keys = 0;

  bool operator==(const Sequence&) const = default;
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

struct Problem {
  DType dtype = DType::kF32;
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
  Precision precision = Precision::kExact;
  bool batch_invariant = false;

  int32_t group_size() const { return q_heads / kv_heads; }
  // Elements from one head of V to the next.
  int32_t value_stride() const { return v_in_k ? key_dim : value_dim; }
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

// The buffers of one call, all row-major and borrowed.
struct Tensors {
  const void* q = nullptr;         // [query_rows, q_heads, key_dim]
  const void* k = nullptr;         // [key_rows, kv_heads, key_dim]
  const void* v = nullptr;         // [key_rows, kv_heads, value_stride]
  const uint8_t* masks = nullptr;  // Always on the host. A byte that is not 0 lets a key be seen.
  void* out = nullptr;             // [query_rows, q_heads, value_dim]
  float* lse = nullptr;            // [query_rows, q_heads]
  Memory memory = Memory::kHost;
};

// The size of each buffer in Tensors. `v` is 0 when V lies in K.
struct TensorBytes {
  int64_t q = 0;
  int64_t k = 0;
  int64_t v = 0;
  int64_t masks = 0;
  int64_t out = 0;
  int64_t lse = 0;

  int64_t inputs() const { return q + k + v + masks; }
  int64_t outputs() const { return out + lse; }
};

TensorBytes BytesOf(const Problem& problem);

// 2 (Dk + Dv) for each head and each (query, key) pair that the position rules leave visible.
double FlopsOf(const Problem& problem);

}  // namespace attnd
