#include "server/store/kv/layout.h"

#include <algorithm>

#include <gtest/gtest.h>

namespace attnd::store {
namespace {

// Sizes that leave nothing aligned by chance.
const PoolSpec kOdd{.dtype = DType::kInt8,
                    .groups = {{.layers = {0, 2},
                                .kv_heads = 67,
                                .key_dim = 5,
                                .value_dim = 3,
                                .page_size = 3,
                                .pages = 7,
                                .scaling = Scaling::kByToken},
                               {.layers = {1}, .kv_heads = 3, .pages = 5, .dtype = DType::kF16},
                               {.layers = {3},
                                .key_dim = 576,
                                .value_dim = 512,
                                .v_in_k = true,
                                .dtype = DType::kFp8,
                                .scaling = Scaling::kMlaRecord}}};

TEST(Layout, KeepsPartsApartAndScalesAlignedWithAnyHomes) {
  for (const int32_t homes : {1, 4}) {
    const Layout layout = Layout::Of(kOdd, homes).value();
    EXPECT_EQ(layout.bytes, Layout::Of(kOdd, 1)->bytes);
    std::vector<int> uses(layout.bytes);
    for (const Layer& layer : layout.layers) {
      const GroupSpec& group = kOdd.groups[layer.group];
      for (const Part part : kParts) {
        const int64_t bytes = layout.page_bytes[layer.group][part] / group.kv_heads * group.pages;
        ASSERT_EQ(layer.offsets[part].has_value(), bytes > 0);
        for (int32_t head = 0; head < group.kv_heads; ++head) {
          const int64_t start =
              layer.offsets[part].value_or(0) + head * (homes == 1 ? bytes : layer.head_stride);
          EXPECT_TRUE(part < kKeyScales || start % alignof(float) == 0);
          for (int64_t i = start; i < start + bytes; ++i) ++uses.at(i);
        }
      }
    }
    EXPECT_EQ(std::ranges::max(uses), 1);
    EXPECT_EQ(std::ranges::count(uses, 1), 2 * 67 * 21 * (5 + 3 + 8) + 3 * 5 * 4 + 656);
  }
}

}  // namespace
}  // namespace attnd::store
