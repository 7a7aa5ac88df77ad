// The SVE float kernels against the reference, at each vector length that the processor has. Under
// `qemu-aarch64 -cpu max` that is all sixteen. The problems are small, and reach each tail that
// depends on the length.
#include <array>

#include <gtest/gtest.h>
#include <sys/prctl.h>

#include "kernels/cpu/a64fx/detect.h"
#include "kernels/cpu/backend.h"
#include "kernels/reference/run.h"
#include "server/scheduler/attention/scheduler.h"
#include "server/scheduler/projection/projection_plan.h"

namespace attnd::a64fx {
namespace {

constexpr std::array kTypes = {DType::kF32, DType::kF16, DType::kBF16};

class AtBits : public testing::TestWithParam<int> {
 protected:
  // The device's threads start with this one's length.
  void SetUp() override {
    if (usual_bits_ > 0) prctl(PR_SVE_SET_VL, GetParam() / 8);
    if (SveBits() != GetParam()) GTEST_SKIP() << "the processor has no such length";
    backend_ = cpu::OpenBackend({}, SupportedMicroKernels()).value();
  }

  void TearDown() override {
    if (usual_bits_ > 0) prctl(PR_SVE_SET_VL, usual_bits_ / 8);
  }

  static int32_t lanes() { return GetParam() / 32; }
  const Backend& backend() const { return backend_; }

  void ExpectMatches(const Problem& problem, bool decode) const {
    const Kernel& kernel = *backend_.kernels.at(decode ? 0 : 1);
    ASSERT_EQ(kernel.for_decode(), decode);
    reference::Sample sample(problem, problem.key_dim);
    sample.appended = 2;
    const Plan plan = scheduler::MakePlan(problem, backend_.device.topology,
                                          kernel.TilingFor(problem), scheduler::Mapping::kAuto);
    const Pass pass{&kernel, &plan};
    ASSERT_EQ(reference::RunOn(*backend_.runtime, sample, {&pass, 1}), absl::OkStatus());
    EXPECT_EQ(reference::Compare(sample), absl::OkStatus())
        << NameOf(problem.dtype) << " on " << NameOf(problem.kv_dtype());
  }

 private:
  const int usual_bits_ = SveBits();
  Backend backend_;
};

INSTANTIATE_TEST_SUITE_P(Sve, AtBits, testing::Range(128, 2049, 128),
                         testing::PrintToStringParamName());

Problem OneHead(DType dtype, int32_t key_dim, int32_t value_dim) {
  return {.dtype = dtype,
          .q_heads = 1,
          .kv_heads = 1,
          .key_dim = key_dim,
          .value_dim = value_dim,
          .rules = {.causal = true},
          .scale = 0.2F};
}

// Panels of three vectors, two and one, and a second tile of keys.
TEST_P(AtBits, Prefill) {
  for (const DType dtype : kTypes) {
    Problem problem = OneHead(dtype, 9, 11);
    if (dtype == DType::kF32) {
      problem.softcap = 3;
      problem.alibi_slopes = {0.05F};
    }
    problem.rules.window_left = 90;
    problem.Append(3 * lanes() + 1, 100);
    problem.Append(lanes() + 1, 7);
    reference::AddMask(problem, 3);
    ExpectMatches(problem, false);
  }
}

// Panels of four rows, two and one, on each kind of page. A key is two chunks that overlap, or less
// than one, and a value takes passes of each width as far as the largest head allows.
TEST_P(AtBits, Decode) {
  const int32_t chunk = 2 * lanes();
  const int32_t widest = std::min(7 * chunk - 3, kMaxHeadDim);
  for (const DType stored : {DType::kF32, DType::kF16, DType::kBF16, DType::kFp8, DType::kInt8}) {
    for (const bool wide : {true, false}) {
      Problem problem = OneHead(IsQuantized(stored) ? DType::kF32 : stored, wide ? chunk + 3 : 5,
                                wide ? widest : 3);
      if (!wide) problem.alibi_slopes = {0.05F};
      reference::UsePages(problem, 4, IsQuantized(stored) ? std::optional(stored) : std::nullopt);
      problem.Append(1, wide ? 9 : 83);
      problem.Append(6, wide ? 6 : 70);
      ExpectMatches(problem, true);
    }
  }
}

// Panels of four rows, two and one scale their keys. Records are widened for both kernels.
TEST_P(AtBits, ScalesInThePages) {
  for (const bool decode : {true, false}) {
    Problem problem = OneHead(DType::kF32, 5, 3);
    reference::UsePages(problem, 4, decode ? DType::kFp8 : DType::kInt8, Scaling::kByToken);
    problem.Append(1, 83);
    problem.Append(6, 70);
    ExpectMatches(problem, decode);
    problem = OneHead(DType::kBF16, 576, 512);
    problem.v_in_k = true;
    reference::UsePages(problem, 4, DType::kFp8, Scaling::kMlaRecord);
    problem.lists = {.entries = 4};
    problem.Append(1, 9);
    ExpectMatches(problem, decode);
  }
}

// The keys take a second tile.
TEST_P(AtBits, Select) {
  Problem problem = OneHead(DType::kF16, 5, 5);
  problem.q_heads = 3;
  problem.v_in_k = true;
  reference::UsePages(problem, 4);
  problem.Append(2, 3 * lanes() + 5);
  reference::SelectSample sample(problem, {.count = 7}, 0);
  ASSERT_EQ(reference::RunOn(*backend().runtime, sample), absl::OkStatus());
  EXPECT_EQ(reference::Compare(sample), absl::OkStatus());
}

// Each way of streaming columns, a full strip and a short one, and tails in inputs and outputs.
TEST_P(AtBits, Projection) {
  for (const DType dtype : kTypes) {
    for (const int32_t tokens : {1, 3, 13}) {
      const Projection projection{dtype, tokens, 17, 5 * lanes() + 1};
      reference::ProjectionSample sample(projection, tokens);
      const ProjectionKernel& kernel = *backend().projection_kernels.at(tokens < 13 ? 0 : 1);
      ASSERT_TRUE(kernel.Supports(projection));
      const ProjectionPlan plan = scheduler::PlanProjection(projection, backend().device.topology,
                                                            kernel.ShapesFor(projection));
      ASSERT_EQ(reference::RunOn(*backend().runtime, sample, kernel, plan), absl::OkStatus());
      EXPECT_EQ(reference::Compare(sample), absl::OkStatus()) << NameOf(dtype) << ", " << tokens;
    }
  }
}

}  // namespace
}  // namespace attnd::a64fx
