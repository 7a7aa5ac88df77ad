// A CPU device's working memory keeps to its limit, and the limit changes no result.
#include "kernels/cpu/host/workspace.h"

#include <array>

#include <gtest/gtest.h>

#include "kernels/reference/run.h"
#include "server/engine/devices/devices.h"
#include "server/scheduler/attention/scheduler.h"
#include "server/scheduler/projection/projection_plan.h"
#include "tests/support/samples.h"

namespace attnd::cpu {
namespace {

constexpr int64_t kMiB = 1 << 20;

TEST(Workspace, WhatIsKeptLentAndCountedStaysWithinTheLimit) {
  Workspace workspace(8 * kMiB);
  {
    const auto first = workspace.TryBorrow(5 * kMiB);
    EXPECT_NE(first, nullptr);
    EXPECT_EQ(workspace.TryBorrow(4 * kMiB), nullptr);
    EXPECT_FALSE(workspace.TryCount(4 * kMiB));
    EXPECT_NE(workspace.TryBorrow(3 * kMiB), nullptr);
  }
  EXPECT_EQ(workspace.held_bytes(), 8 * kMiB);
  EXPECT_EQ(workspace.room(), 8 * kMiB);
  EXPECT_TRUE(workspace.TryCount(kMiB));
  EXPECT_EQ(workspace.held_bytes(), 6 * kMiB);
  const auto large = workspace.TryBorrow(7 * kMiB);
  EXPECT_NE(large, nullptr);
  EXPECT_EQ(workspace.held_bytes(), 8 * kMiB);
}

TEST(Workspace, WhatPassesTheLimitIsNotKept) {
  Workspace workspace(kMiB);
  EXPECT_OK(workspace.Borrow(2 * kMiB).status());
  EXPECT_EQ(workspace.held_bytes(), 0);
}

Backend CpuWith(int64_t scratch_bytes) {
  return std::move(
      engine::OpenDevices({"cpu"}, {.cpu_threads = 2, .scratch_bytes = scratch_bytes})->front());
}

TEST(ScratchLimit, ChangesNoBitsOfAProjection) {
  const Backend roomy = CpuWith(BackendOptions().scratch_bytes);
  const Backend tight = CpuWith(0);
  for (size_t i = 0; i < roomy.projection_kernels.size(); ++i) {
    const Precision precision = roomy.projection_kernels[i]->precision();
    const Projection projection{DType::kBF16, 1301, 300, 70, false, precision};
    if (!roomy.projection_kernels[i]->Supports(projection)) continue;
    reference::ProjectionSample sample(projection, 0);
    const auto run = [&](const Backend& backend) {
      const ProjectionKernel& kernel = *backend.projection_kernels[i];
      const ProjectionPlan plan = scheduler::PlanProjection(projection, backend.device.topology,
                                                            kernel.ShapesFor(projection));
      const auto weight = sample.linear.PackOn(*backend.runtime).value();
      // Two callers share the product, and meet inside a tile.
      const TokenRows all = sample.PrepareRun();
      constexpr int64_t kFirst = 517;
      const std::array rows = {TokenRows{all.x, all.y, kFirst},
                               TokenRows{&sample.x[kFirst * 2 * projection.inputs],
                                         &sample.y[kFirst * 2 * projection.outputs],
                                         static_cast<int32_t>(all.tokens - kFirst)}};
      EXPECT_OK(RunAndWait(*backend.runtime,
                           ProjectionOp{{projection, &kernel, &plan, weight.get()}, rows})
                    .status());
      return sample.y;
    };
    EXPECT_TRUE(run(roomy) == run(tight)) << roomy.projection_kernels[i]->name();
    EXPECT_OK(reference::Compare(sample));
  }
}

TEST(ScratchLimit, ChangesNoBitsOfAttention) {
  const Backend roomy = CpuWith(BackendOptions().scratch_bytes);
  const Backend tight = CpuWith(0);
  for (size_t i = 0; i < roomy.kernels.size(); ++i) {
    Problem problem = test::MakeProblem(DType::kBF16, 64, {{300, 600}}, 4, 2);
    problem.precision = roomy.kernels[i]->precision();
    reference::Sample sample(problem, 0);
    const auto run = [&](const Backend& backend) {
      const Kernel& kernel = *backend.kernels[i];
      const Plan plan = scheduler::MakePlan(problem, backend.device.topology,
                                            kernel.TilingFor(problem), scheduler::Mapping::kAuto);
      const Pass pass{&kernel, &plan};
      EXPECT_OK(reference::RunOn(*backend.runtime, sample, {&pass, 1}));
      return sample.out;
    };
    EXPECT_TRUE(run(roomy) == run(tight)) << roomy.kernels[i]->name();
  }
}

}  // namespace
}  // namespace attnd::cpu
