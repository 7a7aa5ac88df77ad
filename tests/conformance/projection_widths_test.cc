// Every width that Hopper's projection kernels are compiled for. They offer a size only a few.
#include <optional>
#include <string_view>
#include <vector>

#include "kernels/nvidia/hopper/project/tiles.h"
#include "kernels/reference/projection.h"
#include "kernels/reference/run.h"
#include "server/scheduler/projection/projection_plan.h"
#include "tests/conformance/fixture.h"

namespace attnd::test {
namespace {

// Each width at several heights.
std::vector<TileShape> HopperTiles(std::string_view kernel) {
  std::vector<TileShape> tiles;
  const auto each = [](const hopper::Sides& widths, const auto& add) {
    for (int width = widths.least; width <= widths.most; width += widths.step) add(width);
  };
  if (kernel == "hopper-project") {
    each(hopper::kWholeTokens, [&](int width) {
      tiles.insert(tiles.end(), {{width, 32}, {width, hopper::MostWholeHeight(width)}});
    });
    each(hopper::kWholeOutputs, [&](int width) {
      tiles.insert(tiles.end(), {{48, width}, {hopper::MostWholeHeight(width), width}});
    });
  } else if (kernel == "hopper-project-split") {
    each(hopper::kSplitTokens, [&](int width) {
      tiles.insert(tiles.end(), {{width, 256, 1}, {width, 80, 2}, {width, 64, 4}});
    });
  }
  return tiles;
}

class ProjectionWidths : public Conformance {
 protected:
  // With batch_invariant, every tile must also give the first one's bits.
  void ExpectRightInEachTile(const Projection& projection, bool bias) {
    const Backend& backend = *GetParam().backend;
    const ProjectionKernel& kernel = *GetParam().projection;
    const std::vector<TileShape> tiles = HopperTiles(kernel.name());
    if (tiles.empty() || !kernel.Supports(projection)) return;
    MarkRun();
    reference::ProjectionSample sample(projection, projection.tokens, bias);
    const std::vector<double> expected = sample.Expected();
    std::optional<std::vector<uint8_t>> first;
    for (const TileShape& shape : tiles) {
      SCOPED_TRACE(testing::Message()
                   << NameOf(projection.dtype) << ", " << projection.tokens << " tokens in "
                   << shape.tokens << "x" << shape.outputs << "/" << shape.workers);
      const ProjectionPlan plan =
          scheduler::PlanProjection(projection, backend.device.topology, {&shape, 1});
      ASSERT_OK(reference::RunOn(*backend.runtime, sample, kernel, plan));
      if (first && projection.batch_invariant) {
        EXPECT_TRUE(sample.y == *first);
      } else {
        EXPECT_OK(reference::Compare(sample, expected));
        first = sample.y;
      }
    }
  }
};

INSTANTIATE_TEST_SUITE_P(On, ProjectionWidths,
                         testing::ValuesIn(ProjectionTargets({Target::Route::kDirect})),
                         testing::PrintToStringParamName());

// Fewer tokens than most tiles have, several rows of tiles, and several tiles for a block.
TEST_P(ProjectionWidths, EveryHopperWidth) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    ExpectRightInEachTile({dtype, 45, 1096, 264}, /*bias=*/true);
    ExpectRightInEachTile({dtype, 133, 4104, 72}, /*bias=*/false);
    ExpectRightInEachTile({dtype, 521, 72, 2104, /*batch_invariant=*/true}, /*bias=*/true);
  }
}

}  // namespace
}  // namespace attnd::test
