// That the harness sees what it is meant to see, and what it shows of the kernels beyond their
// results.
#include <cstdlib>
#include <stop_token>

#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>
#include <hip/hip_runtime_api.h>

#include "absl/strings/numbers.h"
#include "kernels/reference/run.h"
#include "server/engine/devices/self_check.h"
#include "server/scheduler/projection/projection_plan.h"
#include "tests/conformance/fixture.h"
#include "tests/conformance/pinned_sample.h"
#include "tests/harness/controls.h"
#include "tests/harness/faulty_kernels.h"

extern "C" const attnd::Module attnd_module;

namespace attnd::harness {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

// The AMD module is linked into this binary.
Backend OpenModule(const BackendOptions& options = {}) {
  std::ignore = attnd_module.count_devices({}).value();
  return attnd_module.open(0, options).value();
}

// The first failure of `check`, or nothing.
std::string FailureOf(const std::function<void()>& check) {
  testing::TestPartResultArray failures;
  {
    const testing::ScopedFakeTestPartResultReporter reporter(&failures);
    check();
  }
  return failures.size() == 0 ? "" : failures.GetTestPartResult(0).message();
}

// Each of these is given a conformance check, which passes as the harness stands.
void ExpectEveryBarrierNeeded(const std::function<void()>& check) {
  check();
  const std::set<Barrier> barriers = observations.barriers;
  ASSERT_GE(barriers.size(), 4);
  for (const Barrier& barrier : barriers) {
    SCOPED_TRACE(testing::PrintToString(barrier));
    controls = {.removed_barrier = barrier};
    EXPECT_THAT(FailureOf(check), HasSubstr("races"));
    // With the poison, one order of the waves or the other is enough to spoil the results.
    controls.check_races = false;
    const std::string forwards = FailureOf(check);
    controls.reverse_waves = true;
    EXPECT_THAT(forwards + FailureOf(check), Not(IsEmpty()));
  }
}

void ExpectLayoutMatters(const std::function<void()>& check) {
  check();
  for (const Operand operand : {Operand::kA, Operand::kB, Operand::kD}) {
    controls.swapped = operand;
    EXPECT_THAT(FailureOf(check), HasSubstr("reference"));
  }
}

void ExpectNoBankConflicts(const std::function<void()>& check) {
  controls.count_conflicts = true;
  check();
  EXPECT_GT(observations.lds_cycles, 0);
  EXPECT_EQ(observations.conflict_cycles, 0);
}

// The sweeps draw this many problems for each kernel.
uint32_t Seeds() {
  const char* given = std::getenv("ATTND_TEST_SEEDS");
  uint32_t seeds = 0;
  return given != nullptr && absl::SimpleAtoi(given, &seeds) ? seeds : 15;
}

// Any partition mode. Few compute units make the scheduler take other choices.
Topology DrawTopology(std::mt19937& random) {
  const CacheDomain xcd{random() % 2 == 0 ? 38 : 1, random() % 2 == 0 ? 4 << 20 : 64 << 10};
  return {"XCD", std::vector(size_t{1} << random() % 4, xcd)};
}

// Mostly multiples of 8, which the fast kernels take.
int32_t DrawSize(std::mt19937& random, int32_t most) {
  const auto size = static_cast<int32_t>(1 + random() % most);
  return random() % 4 == 0 ? size : RoundUp(size, 8);
}

template <typename Base>
class WithControls : public Base {
 protected:
  WithControls() { observations = {}; }
  ~WithControls() override { controls = {}; }
};

class HarnessAttention : public WithControls<test::Conformance> {
 protected:
  // Several tiles, with rows for one wave and for all, in each type that the kernel takes.
  std::function<void()> Check(int32_t dim) {
    return [this, dim] {
      ExpectMatches(test::MakeProblem(DType::kF32, dim, {{2, 150}, {50, 150}}, 2, 1), 3);
    };
  }
};
INSTANTIATE_TEST_SUITE_P(On, HarnessAttention, testing::ValuesIn(test::DirectTargets()),
                         testing::PrintToStringParamName());

TEST_P(HarnessAttention, FailsWithoutAnyOneBarrier) { ExpectEveryBarrierNeeded(Check(136)); }

TEST_P(HarnessAttention, FailsWithTwoLanesSwapped) { ExpectLayoutMatters(Check(64)); }

TEST_P(HarnessAttention, HasNoBankConflicts) {
  for (const int32_t dim : {64, 128, 256}) ExpectNoBankConflicts(Check(dim));
}

// Each 15 seeds give every cache under every mapping.
TEST_P(HarnessAttention, Sweep) {
  constexpr std::array<std::optional<DType>, 3> kCaches = {std::nullopt, DType::kFp8, DType::kInt8};
  for (uint32_t seed = 0; seed < Seeds(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    const bool decodes = random() % 2 == 0;
    const test::RandomShape shape{.most_queries = decodes ? kMaxDecodeQueries : 200,
                                  .most_keys = decodes ? 1500 : 300,
                                  .group = decodes ? static_cast<int32_t>(random() % 20) : 0};
    Problem problem;
    do {
      const int32_t most = std::array{64, 128, 256, kMaxHeadDim}[random() % 4];
      const DType dtype = test::kTypes[random() % 3];
      const int32_t key_dim = DrawSize(random, most);
      const int32_t value_dim = DrawSize(random, most);
      problem = test::RandomProblem(dtype, key_dim, value_dim, seed % 2 == 0, random, shape);
      if (const auto cache = kCaches[seed % 3]; cache || random() % 2 == 0) {
        reference::UsePages(problem, std::array{1, 3, 16, 48, 256}[random() % 5], cache);
      }
    } while (!Supports(problem));
    test::Sample sample(problem, seed);
    sample.appended = static_cast<int32_t>(random() % 12);
    const Kernel* kernel = GetParam().kernel;
    const Plan plan = scheduler::MakePlan(problem, DrawTopology(random), kernel->TilingFor(problem),
                                          scheduler::kMappings[seed % 5]);
    controls = {.reverse_waves = random() % 2 == 0};
    ASSERT_OK(RunPasses(sample, std::array{Pass{kernel, &plan}}));
    EXPECT_OK(reference::Compare(sample, decodes ? 1 : 3));
  }
}

TEST_P(HarnessAttention, PassesTheServersCheckAtStart) {
  MarkRun();
  const std::shared_ptr<const Backend> borrowed(GetParam().backend, [](const Backend*) {});
  EXPECT_OK(engine::CheckKernel(borrowed, *GetParam().kernel, std::chrono::minutes(10)));
}

TEST_P(HarnessAttention, SkipsHiddenTiles) {
  test::Sample sample(test::MakeProblem(DType::kBF16, 128, {{512, 512}}), 0);
  Run(sample);
  const int64_t all = std::exchange(observations.matrix_instructions, 0);
  sample.problem.rules.causal = true;
  Run(sample);
  // 36 of 64 tiles lie on or under the diagonal.
  EXPECT_LE(observations.matrix_instructions, all * 36 / 64);
}

TEST_P(HarnessAttention, WorkgroupsAfterACancellationDoNothing) {
  test::Sample sample(test::MakeProblem(DType::kF16, 64, test::Lengths(20, {16, 64})), 0);
  Run(sample);
  const int64_t all = std::exchange(observations.matrix_instructions, 0);
  const std::stop_source stop;
  controls.before_workgroup = [&, started = 0]() mutable {
    if (started++ == 5) stop.request_stop();
  };
  EXPECT_TRUE(absl::IsCancelled(RunDirectly(sample.problem, sample.PrepareRun(),
                                            scheduler::Mapping::kAuto, stop.get_token())));
  EXPECT_EQ(observations.matrix_instructions, all * 5 / 20);
  Run(sample);
  EXPECT_OK(reference::Compare(sample));
}

// Fails each allocation of a call in turn. The device is new, so it has kept no tables, and the
// keys of the last sequence do not fit the lane's window, so each tensor needs one.
TEST_P(HarnessAttention, OutOfMemoryAnywhereFailsThatCallAlone) {
  test::Sample sample(test::MakeProblem(DType::kF16, 64, {{1, 300}, {9, 20}, {0, 8192}}), 0);
  const Plan plan = PlanFor(sample.problem);
  const Pass pass{GetParam().kernel, &plan};
  MarkRun();
  for (int64_t allocations = 0;; ++allocations) {
    const auto device = OpenModule({.poison_buffers = true}).runtime;
    controls.allocations_left = allocations;
    const absl::Status status = reference::RunOn(*device, sample, {&pass, 1});
    controls = {};
    if (!status.ok()) {
      ASSERT_TRUE(absl::IsResourceExhausted(status)) << status;
      ASSERT_OK(reference::RunOn(*device, sample, {&pass, 1}));
    }
    EXPECT_OK(reference::Compare(sample));
    EXPECT_OK(device->Health());
    if (!status.ok()) continue;
    EXPECT_GE(allocations, 5);
    break;
  }
}

// The first allocation that fails is the pinning, after which the tensors are staged.
TEST_P(HarnessAttention, NoCopyOfPinnedMemoryOutlastsItsCall) {
  test::Sample sample(test::MakeProblem(DType::kF16, 64, {{9, 20}, {0, 8192}}), 0);
  const Plan plan = PlanFor(sample.problem);
  const Pass pass{GetParam().kernel, &plan};
  MarkRun();
  int failed_after_copying = 0;
  for (int64_t allocations = 0;; ++allocations) {
    const auto device = OpenModule({.poison_buffers = true}).runtime;
    observations = {};
    controls.allocations_left = allocations;
    test::PinnedSample pinned(*device, sample);
    if (!pinned.pinned()) controls = {};
    const AttentionOp operation{&sample.problem, pinned.tensors(), {&pass, 1}};
    const absl::Status status = RunAndWait(*device, operation).status();
    controls = {};
    EXPECT_EQ(observations.direct_bytes_copied, observations.direct_bytes);
    if (!status.ok()) {
      ASSERT_TRUE(absl::IsResourceExhausted(status)) << status;
      if (observations.direct_bytes > 0) ++failed_after_copying;
      continue;
    }
    EXPECT_OK(pinned.Compare());
    const size_t all = sample.q.size() + sample.k.size() + sample.v.size() + sample.out.size();
    EXPECT_EQ(observations.direct_bytes, pinned.pinned() ? all : 0);
    if (pinned.pinned()) break;
  }
  EXPECT_GE(failed_after_copying, 2);
}

// This runtime reports a fault once, and would then go on.
TEST_P(HarnessAttention, AKernelThatDiesEndsTheDevicesHealth) {
  test::Sample sample(test::MakeProblem(DType::kF16, 64, {{50, 150}}), 0);
  const Plan plan = PlanFor(sample.problem);
  const Pass pass{GetParam().kernel, &plan};
  MarkRun();
  const auto device = OpenModule().runtime;
  ASSERT_OK(reference::RunOn(*device, sample, {&pass, 1}));
  EXPECT_OK(device->Health());
  // This one problem does not need every barrier.
  absl::Status status;
  for (const Barrier& barrier : std::set(observations.barriers)) {
    controls.removed_barrier = barrier;
    if (status.ok()) status = reference::RunOn(*device, sample, {&pass, 1});
  }
  controls = {};
  EXPECT_TRUE(absl::IsInternal(status)) << status;
  EXPECT_THAT(device->Health().ToString(), HasSubstr("races"));
}

// Only two XCDs' lists have items.
TEST_P(HarnessAttention, WorkgroupTakesItsOwnXcdsList) {
  test::Sample sample(test::MakeProblem(DType::kF16, 64, test::Lengths(24, {16, 128})), 0);
  Plan plan = PlanFor(sample.problem);
  std::vector<WorkItem> items;
  for (std::vector<WorkItem>& list : plan.domains) {
    items.insert(items.end(), list.begin(), list.end());
    list.clear();
  }
  plan.domains[5].assign(items.begin(), items.end() - 1);
  plan.domains[2] = {items.back()};
  std::vector<int64_t> before;
  controls.before_workgroup = [&] { before.push_back(observations.matrix_instructions); };
  ASSERT_OK(RunPasses(sample, std::array{Pass{GetParam().kernel, &plan}}));
  EXPECT_OK(reference::Compare(sample, 5));
  before.push_back(observations.matrix_instructions);
  ASSERT_EQ(before.size(), 23 * 8 + 1);
  for (size_t w = 0; w + 1 < before.size(); ++w) {
    EXPECT_EQ(before[w + 1] > before[w], w % 8 == 5 || w == 2) << "workgroup " << w;
  }
}

// A sample in a new device's memory, and a pinned flag.
class HarnessStage : public HarnessAttention {
 protected:
  static constexpr uint32_t kValue = 77;

  void SetUp() override {
    MarkRun();
    ASSERT_NE(pin_, nullptr);
    tensors_.memory = Memory::kDevice;
    tensors_.q = copies_.Upload(std::vector<uint8_t>(sample_.q.size(), 0xff)).value();
    tensors_.k = copies_.Upload(sample_.k).value();
    tensors_.v = copies_.Upload(sample_.v).value();
    tensors_.out = copies_.Upload(sample_.out).value();
    tensors_.lse = nullptr;
    sample_.want_lse = false;
    observations = {};
  }

  std::unique_ptr<StagedOperation> Stage(uint32_t* flag) {
    return device_->Stage(AttentionOp{&sample_.problem, tensors_, {&pass_, 1}}, flag, kValue);
  }

  void ExpectNothingHasRun() {
    ASSERT_EQ(hipDeviceSynchronize(), hipSuccess);
    EXPECT_EQ(observations.matrix_instructions, 0);
    EXPECT_EQ(flags_[0], 0);
  }

  // Only now does q arrive.
  void LaunchAndExpectRight(StagedOperation& staged) {
    void* const q = const_cast<void*>(tensors_.q);
    ASSERT_OK(device_->Scatter({&q, 1}, sample_.q.data(), std::ssize(sample_.q)));
    controls.before_workgroup = [this] { EXPECT_EQ(flags_[0], 0); };
    staged.Launch();
    ASSERT_OK(staged.Wait().status());
    controls = {};
    EXPECT_EQ(flags_[0], kValue);
    ASSERT_OK(copies_.Download(tensors_.out, sample_.out));
    EXPECT_OK(reference::Compare(sample_));
  }

  const std::shared_ptr<Device> device_ = OpenModule({.poison_buffers = true}).runtime;
  test::Sample sample_{test::MakeProblem(DType::kF16, 64, {{1, 300}, {9, 20}}), 0};
  const Plan plan_ = PlanFor(sample_.problem);
  const Pass pass_{GetParam().kernel, &plan_};
  reference::DeviceCopies copies_{*device_};
  Tensors tensors_ = sample_.PrepareRun();
  std::vector<uint32_t> flags_ = std::vector<uint32_t>(1024);
  const std::unique_ptr<Buffer> pin_ =
      device_->Pin({reinterpret_cast<char*>(flags_.data()), flags_.size() * sizeof(uint32_t)});
};
INSTANTIATE_TEST_SUITE_P(On, HarnessStage, testing::ValuesIn(test::DirectTargets()),
                         testing::PrintToStringParamName());

TEST_P(HarnessStage, RunsAndWritesTheFlagOnlyAfterLaunch) {
  const std::unique_ptr<StagedOperation> staged = Stage(flags_.data());
  ASSERT_NE(staged, nullptr);
  ExpectNothingHasRun();
  LaunchAndExpectRight(*staged);
}

TEST_P(HarnessStage, HoldsUpNoOtherCallAndCanBeDroppedUnlaunched) {
  std::vector<std::unique_ptr<StagedOperation>> held;
  while (held.size() < 100 && held.emplace_back(Stage(flags_.data())) != nullptr) continue;
  EXPECT_GE(held.size(), 3);
  EXPECT_EQ(held.back(), nullptr);
  test::Sample other(sample_.problem, 1);
  ASSERT_OK(reference::RunOn(*device_, other, {&pass_, 1}, {.high_priority = true}));
  EXPECT_OK(reference::Compare(other));
  observations = {};
  held.clear();
  ExpectNothingHasRun();
  EXPECT_OK(device_->Health());
  const std::unique_ptr<StagedOperation> staged = Stage(flags_.data());
  ASSERT_NE(staged, nullptr);
  LaunchAndExpectRight(*staged);
}

TEST_P(HarnessStage, NeedsAPinnedFlag) {
  uint32_t flag = 0;
  EXPECT_EQ(Stage(&flag), nullptr);
  ExpectNothingHasRun();
}

class HarnessProjection : public WithControls<testing::Test> {
 protected:
  // Calls `expect` with a check of each shape of each kernel, in the first type that it takes.
  static void ForEachShape(void (*expect)(const std::function<void()>&)) {
    const Backend& backend = *test::DirectTargets().front().backend;
    ASSERT_THAT(backend.projection_kernels, Not(IsEmpty()));
    for (const auto& kernel : backend.projection_kernels) {
      Projection projection{.tokens = 70, .inputs = 520, .outputs = 72};
      if (!kernel->Supports(projection)) projection.dtype = DType::kBF16;
      reference::ProjectionSample sample(projection, 0);
      const std::vector<double> expected = sample.Expected();
      for (const TileShape& shape : kernel->ShapesFor(projection)) {
        SCOPED_TRACE(testing::Message() << kernel->name() << ", tiles of " << shape.tokens);
        const ProjectionPlan plan =
            scheduler::PlanProjection(projection, backend.device.topology, {&shape, 1});
        controls = {};
        expect([&] {
          ASSERT_OK(reference::RunOn(*backend.runtime, sample, *kernel, plan));
          EXPECT_OK(reference::Compare(sample, expected));
        });
        observations = {};
      }
    }
  }
};

TEST_F(HarnessProjection, FailsWithoutAnyOneBarrier) { ForEachShape(ExpectEveryBarrierNeeded); }

TEST_F(HarnessProjection, FailsWithTwoLanesSwapped) { ForEachShape(ExpectLayoutMatters); }

TEST_F(HarnessProjection, HasNoBankConflicts) { ForEachShape(ExpectNoBankConflicts); }

TEST_F(HarnessProjection, Sweep) {
  const Backend& backend = *test::DirectTargets().front().backend;
  for (uint32_t seed = 0; seed < Seeds(); ++seed) {
    std::mt19937 random(seed);
    const Projection projection{.dtype = test::kTypes[seed % 3],
                                .tokens = static_cast<int32_t>(1 + random() % (4 << seed % 7)),
                                .inputs = DrawSize(random, 1200),
                                .outputs = 32 + DrawSize(random, 300)};
    reference::ProjectionSample sample(projection, seed, seed % 2 == 0);
    const std::vector<double> expected = sample.Expected();
    for (const auto& kernel : backend.projection_kernels) {
      if (!kernel->Supports(projection)) continue;
      SCOPED_TRACE(testing::Message() << kernel->name() << ", seed " << seed);
      const std::vector<TileShape> shapes = kernel->ShapesFor(projection);
      const TileShape& shape = shapes[random() % shapes.size()];
      const Stationary order = random() % 2 == 0 ? Stationary::kInput : Stationary::kWeight;
      const ProjectionPlan plan =
          scheduler::PlanProjection(projection, DrawTopology(random), {&shape, 1}, order);
      ASSERT_OK(reference::RunOn(*backend.runtime, sample, *kernel, plan));
      EXPECT_OK(reference::Compare(sample, expected));
    }
  }
}

using Harness = WithControls<testing::Test>;

TEST_F(Harness, ReportsWhatHardwareWouldNotForgive) {
  EXPECT_THAT(Commit(Mistake::kNone), IsEmpty());
  EXPECT_THAT(Commit(Mistake::kLoadPastTheEnd), HasSubstr("thread 255 loads out of bounds"));
  EXPECT_THAT(Commit(Mistake::kMisalignedLoad), HasSubstr("misaligned"));
  EXPECT_THAT(Commit(Mistake::kDivergentMfma), HasSubstr("diverge"));
  EXPECT_THAT(Commit(Mistake::kNotUniform), HasSubstr("uniform"));
  EXPECT_THAT(Commit(Mistake::kWaveSkipsBarrier), HasSubstr("same barrier"));
  EXPECT_THAT(Commit(Mistake::kRaceWithinWave), HasSubstr("races"));
}

// In each of four waves, 8 cycles of stores, and 8 of loads that all want the same four banks.
TEST_F(Harness, CountsBankConflicts) {
  controls.count_conflicts = true;
  ASSERT_THAT(Commit(Mistake::kBankConflict), IsEmpty());
  EXPECT_EQ(observations.lds_cycles, 4 * 16);
  EXPECT_EQ(observations.conflict_cycles, 4 * 8 * 7);
}

TEST_F(Harness, HealthAsksTheRuntime) {
  const auto device = OpenModule().runtime;
  controls.lost = true;
  EXPECT_THAT(device->Health().ToString(), HasSubstr("no such device"));
}

TEST_F(Harness, ModuleFollowsThePartitionMode) {
  for (const int xcds : {8, 4, 2, 1}) {
    controls.xcds = xcds;
    const DeviceInfo device = OpenModule().device;
    EXPECT_EQ(device.topology.domains.size(), xcds);
    EXPECT_THAT(device.warnings, IsEmpty());
  }
}

TEST_F(Harness, ProbeWarnsOfAnotherPlacement) {
  controls.xcd_step = 2;
  EXPECT_THAT(OpenModule().device.warnings, ElementsAre(HasSubstr("not dealt in turn")));
}

}  // namespace
}  // namespace attnd::harness

// No server can load the harness, so the conformance tests that go through one are left out.
int main(int count, char** arguments) {
  std::vector<attnd::Backend> backends;
  backends.push_back(attnd::harness::OpenModule({.poison_buffers = true}));
  attnd::test::UseBackends(std::move(backends));
  testing::InitGoogleMock(&count, arguments);
  const std::string filter = GTEST_FLAG_GET(filter);
  GTEST_FLAG_SET(filter, filter + (filter.find('-') == std::string::npos ? "-" : ":") + "*_grpc*");
  return RUN_ALL_TESTS();
}
