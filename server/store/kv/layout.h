// What a pool holds, and where each layer lies in its memory.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/api/backend.h"

namespace attnd::store {

struct GroupSpec {
  std::vector<int32_t> layers;
  int32_t kv_heads = 1;
  int32_t key_dim = 1;
  int32_t value_dim = 1;
  bool v_in_k = false;
  int32_t page_size = 1;
  int32_t pages = 1;
  std::optional<int64_t> window_left;
  int64_t rewind_tokens = 0;
  std::vector<float> key_scales;  // [layers, kv_heads], or empty.
  std::vector<float> value_scales;
  std::optional<DType> dtype;  // In place of the pool's.
  Scaling scaling = Scaling::kFixed;
};

// Validated where it enters the server.
struct PoolSpec {
  DType TypeOf(const GroupSpec& group) const { return group.dtype.value_or(dtype); }

  bool server_pages = false;  // Otherwise the caller owns the block tables.
  DType dtype = DType::kF32;
  std::vector<GroupSpec> groups;
  std::string device;
};

// The arrays that a layer's pages consist of, as in CacheLayer.
enum Part : uint8_t { kKeys, kValues, kKeyScales, kValueScales };
inline constexpr std::array kParts = {kKeys, kValues, kKeyScales, kValueScales};

template <typename T>
using ByPart = std::array<T, kParts.size()>;

// The bytes of one page of one layer. They are 0 for a part that its group does not keep.
using PageBytes = ByPart<int64_t>;

struct Layer {
  int32_t number = 0;  // The model's.
  int32_t group = 0;
  int32_t rank = 0;                        // In its group.
  int32_t index = 0;                       // In the pool, where a group's layers lie together.
  ByPart<std::optional<int64_t>> offsets;  // Of the parts that its group keeps.
  int64_t head_stride = 0;                 // As in Tensors::head_strides.

  CacheLayer In(void* memory) const;
};

// On a device with one home, a group is [layer][part][page][head][token][D]. With several it is
// [head][layer][part][page][token][D], since memory is placed in far larger pieces than a head's
// share of a page. Both have the same size.
struct Layout {
  // RESOURCE_EXHAUSTED when no device could hold the pool.
  static absl::StatusOr<Layout> Of(const PoolSpec& spec, int32_t homes);

  // INVALID_ARGUMENT when the pool has no such layer.
  absl::StatusOr<const Layer*> Find(int64_t number) const;

  std::vector<Layer> layers;          // By rising number.
  std::vector<PageBytes> page_bytes;  // For each group.
  int64_t bytes = 0;
  std::vector<Segment> segments;  // Empty with one home.
};

}  // namespace attnd::store
