// Fused layers, plain and MLA, against the reference, with each projection kernel.
#include "kernels/reference/layer.h"

#include <algorithm>
#include <cmath>
#include <list>

#include "kernels/api/elements.h"
#include "kernels/base/status_macros.h"
#include "server/scheduler/projection/projection_plan.h"
#include "tests/conformance/brief_turn.h"
#include "tests/conformance/callers.h"
#include "tests/conformance/fixture.h"

namespace attnd::test {
namespace {

using reference::LayerOptions;
using reference::LayerSample;
using scheduler::Phase;

// Few enough tokens for any kernel that is meant for few.
const Lengths kDecode = {{1, 300}, {1, 1}, {0, 5}, {2, 47}};
const Lengths kMixed = {{1, 130}, {70, 90}, {0, 9}, {8, 33}, {9, 9}};
constexpr LayerOptions kEveryStep{
    .hidden = 136, .bias = true, .q_norm = true, .k_norm = true, .rotary_dim = 64};

Problem CausalProblem(const Lengths& lengths, int32_t dim = 64, int32_t q_heads = 4,
                      int32_t kv_heads = 2, std::optional<DType> quantized = {}) {
  Problem problem = MakeProblem(DType::kF32, dim, lengths, q_heads, kv_heads);
  problem.rules.causal = true;
  reference::UsePages(problem, 16, quantized);
  return problem;
}

// Its sizes are whole chunks of every kernel, but not whole tiles.
constexpr LayerOptions kLatentSteps{
    .hidden = 72,
    .bias = true,
    .q_norm = true,
    .k_norm = true,
    .rotary_dim = 16,
    .latent = LatentSizes{.query_latent = 40, .plain_dim = 32, .output_dim = 24}};

Problem LatentProblem(const Lengths& lengths, int32_t heads = 2, int32_t latent = 96,
                      int32_t rotary = 16) {
  Problem problem = CausalProblem(lengths, latent + rotary, heads, 1);
  problem.value_dim = latent;
  problem.v_in_k = true;
  return problem;
}

class Layers : public Conformance {
 protected:
  static const Backend& backend() { return *GetParam().backend; }
  static bool served() { return GetParam().route == Target::Route::kGrpc; }

  void ForEachType(Problem problem, const LayerOptions& options,
                   const std::function<void(LayerSample&)>& check) {
    const ProjectionKernel& kernel = *GetParam().projection;
    for (const DType dtype : kTypes) {
      problem.dtype = dtype;
      LayerSample sample(problem, options, problem.key_dim + options.rotary_dim);
      const auto& q_up = sample.latent.q_projection;
      if (!kernel.Supports(sample.qkv_projection) || !kernel.Supports(sample.out_projection) ||
          (q_up && !kernel.Supports(*q_up))) {
        continue;
      }
      MarkRun();
      SCOPED_TRACE(testing::Message() << NameOf(dtype) << ", " << problem.query_rows()
                                      << " tokens, D = " << problem.key_dim);
      check(sample);
    }
  }

  // With every step on, in a plain layer and in MLA.
  void ForEachKind(const Lengths& lengths, const std::function<void(LayerSample&)>& check,
                   int32_t q_heads = 4, int32_t kv_heads = 2) {
    ForEachType(CausalProblem(lengths, 64, q_heads, kv_heads), kEveryStep, check);
    ForEachType(LatentProblem(lengths, 2, 32), kLatentSteps, check);
  }

  // Attention runs on the kernels that the server would choose.
  static absl::Status RunLayer(LayerSample& sample, std::span<const TokenRows> rows = {},
                               const RunControl& control = {}) {
    const Problem& problem = sample.problem;
    std::list<Plan> plans;
    std::vector<Pass> passes;
    for (const Phase phase : {Phase::Decode(), Phase::Prefill()}) {
      const Kernel* kernel = std::ranges::find_if(backend().kernels, [&](const auto& each) {
                               return each->precision() == Precision::kExact &&
                                      (phase == Phase::Decode() || !each->for_decode()) &&
                                      each->Supports(problem);
                             })->get();
      const Plan& plan = plans.emplace_back(PlanFor(problem, phase, kernel));
      if (plan.size() > 0) passes.push_back({kernel, &plan});
    }
    const ProjectionKernel* kernel = GetParam().projection;
    const auto plan_of = [&](const Projection& projection) {
      return scheduler::PlanProjection(projection, backend().device.topology,
                                       kernel->ShapesFor(projection));
    };
    const ProjectionPlan qkv = plan_of(sample.qkv_projection);
    const ProjectionPlan out = plan_of(sample.out_projection);
    const ProjectionPlan q_up = plan_of(sample.latent.q_projection.value_or(sample.qkv_projection));
    const reference::LayerRun layer{.qkv = {.kernel = kernel, .plan = &qkv},
                                    .q_up = {.kernel = kernel, .plan = &q_up},
                                    .out = {.kernel = kernel, .plan = &out},
                                    .rows = rows};
    return reference::RunOn(*backend().runtime, sample, passes, layer, control);
  }

  void ExpectRight(const Problem& problem, const LayerOptions& options) {
    ForEachType(problem, options, [this](LayerSample& sample) {
      ASSERT_OK(served() ? LayerThrough(SharedClient(), sample, backend().device.name,
                                        GetParam().projection->name(), NextChannels())
                         : RunLayer(sample));
      EXPECT_OK(reference::Compare(sample));
    });
  }
};

// A fused step cannot ask a server for int8 projections.
std::vector<Target> LayerTargets() {
  std::vector<Target> targets = ProjectionTargets({Target::Route::kDirect, Target::Route::kGrpc});
  std::erase_if(targets, [](const Target& target) {
    return target.route == Target::Route::kGrpc && target.precision() != Precision::kExact;
  });
  return targets;
}

INSTANTIATE_TEST_SUITE_P(On, Layers, testing::ValuesIn(LayerTargets()),
                         testing::PrintToStringParamName());

// What only a device's own interface can ask for.
class DirectLayers : public Layers {};

INSTANTIATE_TEST_SUITE_P(On, DirectLayers,
                         testing::ValuesIn(ProjectionTargets({Target::Route::kDirect})),
                         testing::PrintToStringParamName());

// (3, 4) has a mean square of 12.5, and the angles are a quarter turn and a half.
TEST(ReferenceHeads, KnownAnswers) {
  using Head = std::vector<double>;
  Head normed = {3, 4};
  reference::Normalize(normed, std::array{2.0F, -1.0F}, 3.5);
  EXPECT_EQ(normed, (Head{1.5, -1}));
  const std::array angles = {0.0F, -1.0F, 1.0F, 0.0F};
  Head halves = {1, 2, 3, 4, 5};
  Head interleaved = halves;
  reference::Rotate(halves, angles, false);
  reference::Rotate(interleaved, angles, true);
  EXPECT_EQ(halves, (Head{-3, -2, 1, -4, 5}));
  EXPECT_EQ(interleaved, (Head{-2, 1, -3, -4, 5}));
}

TEST_P(Layers, NormsAndRotaryForms) {
  const std::vector<LayerOptions> forms = {
      {.hidden = 72},
      {.hidden = 72, .bias = true, .q_norm = true},
      {.hidden = 72, .k_norm = true, .rotary_dim = 64},
      {.hidden = 72, .rotary_dim = 64, .interleaved = true},
      {.hidden = 72, .q_norm = true, .k_norm = true, .rotary_dim = 22},
      {.hidden = 72, .q_norm = true, .k_norm = true, .rotary_dim = 22, .interleaved = true}};
  for (const LayerOptions& form : forms) {
    SCOPED_TRACE(testing::Message() << "form " << &form - forms.data());
    ExpectRight(CausalProblem(kDecode), form);
  }
}

TEST_P(Layers, MixedPrefillAndDecode) {
  Problem problem = CausalProblem(kMixed, 128, 6, 2);
  if (!served()) problem.sequences[3].cache = 1;  // A step has one pool.
  ExpectRight(problem, kEveryStep);
}

TEST_P(Layers, HeadSizesAndGroups) {
  struct Heads {
    int32_t q_heads, kv_heads, key_dim, value_dim, rotary_dim, hidden;
  };
  for (const Heads& heads : std::vector<Heads>{{1, 1, 2, 1, 2, 19},
                                               {3, 3, 7, 5, 6, 33},
                                               {14, 2, 64, 64, 64, 72},
                                               {2, 1, 192, 128, 64, 72},
                                               {2, 1, 576, 512, 576, 40}}) {
    LayerOptions options = kEveryStep;
    options.hidden = heads.hidden;
    options.rotary_dim = heads.rotary_dim;
    for (const Lengths& lengths : {Lengths{{1, 40}, {3, 3}}, Lengths{{20, 25}}}) {
      Problem problem = CausalProblem(lengths, heads.key_dim, heads.q_heads, heads.kv_heads);
      problem.value_dim = heads.value_dim;
      ExpectRight(problem, options);
    }
  }
}

TEST_P(Layers, QuantizedPages) {
  for (const DType stored : {DType::kFp8, DType::kInt8}) {
    SCOPED_TRACE(NameOf(stored));
    for (const Lengths& lengths : {kDecode, kMixed}) {
      ExpectRight(CausalProblem(lengths, 64, 4, 2, stored), kEveryStep);
    }
  }
}

TEST_P(Layers, PagesScaledByToken) {
  for (const auto& [stored, lengths] :
       {std::pair{DType::kFp8, kDecode}, {DType::kInt8, Lengths{{11, 20}}}}) {
    Problem problem = CausalProblem(lengths, 64, 2, 2);
    reference::UsePages(problem, 16, stored, Scaling::kByToken);
    ExpectRight(problem, kEveryStep);
  }
}

TEST_P(Layers, AttentionOptions) {
  Problem problem = CausalProblem({{1, 90}, {4, 47}});
  problem.rules.window_left = 20;
  problem.softcap = 3;
  problem.sinks = {1, 0, -1, 2};
  reference::AddMask(problem, 4);
  reference::UsePages(problem, 3);
  ExpectRight(problem, kEveryStep);
}

TEST_P(Layers, LatentForms) {
  for (int form = 0; form < 5; ++form) {
    SCOPED_TRACE(testing::Message() << "form " << form);
    LayerOptions options = kLatentSteps;
    options.interleaved = form == 1 || form == 2;
    options.bias = options.q_norm = form < 2;
    options.k_norm = form < 4;
    if (form == 2 || form == 3) options.latent = {.plain_dim = 32, .output_dim = 24};
    if (form == 4) options.rotary_dim = 0;
    ExpectRight(LatentProblem({{1, 70}, {0, 5}, {form + 1, 9}}), options);
  }
}

TEST_P(Layers, LatentSizesAndTokens) {
  struct Case {
    int32_t heads, latent, rotary;
    LatentSizes sizes;
    Lengths lengths;
  };
  for (const auto& [heads, latent, rotary, sizes, lengths] :
       std::vector<Case>{{1, 1, 0, {0, 1, 1}, {{2, 9}}},
                         {3, 7, 6, {5, 3, 9}, {{1, 40}, {34, 34}}},
                         {2, 24, 4, {0, 8, 40}, {{3, 9}}},  // Only v_up's rows are whole chunks.
                         {9, 16, 64, {8, 8, 8}, {{2, 5}}},
                         {2, 512, 64, {600, 128, 128}, {{1, 30}, {1, 2}}},
                         {2, 136, 8, {16, 72, 136}, {{1, 20}, {40, 40}}},
                         {2, 136, 8, {0, 8, 136}, Lengths(10, {20, 20})}}) {
    SCOPED_TRACE(testing::Message() << "a latent of " << latent);
    const LayerOptions options{.hidden = 24,
                               .q_norm = sizes.query_latent > 0,
                               .k_norm = true,
                               .rotary_dim = rotary,
                               .latent = sizes};
    ExpectRight(LatentProblem(lengths, heads, latent, rotary), options);
  }
}

TEST_P(Layers, LatentInQuantizedPages) {
  for (const auto& [stored, scaling] : {std::pair{DType::kFp8, Scaling::kFixed},
                                        {DType::kInt8, Scaling::kByToken},
                                        {DType::kFp8, Scaling::kByToken},
                                        {DType::kFp8, Scaling::kMlaRecord}}) {
    const bool records = scaling == Scaling::kMlaRecord;
    LayerOptions options = kLatentSteps;
    options.rotary_dim = records ? MlaRecord::kRotary : 16;
    Problem problem =
        LatentProblem({{1, 40}, {3, 7}}, 2, records ? MlaRecord::kLatent : 96, options.rotary_dim);
    reference::UsePages(problem, 16, stored, scaling);
    ExpectRight(problem, options);
  }
}

TEST_P(Layers, LatentWithListsAndABias) {
  Problem problem = LatentProblem({{1, 70}, {10, 33}});
  problem.lists = KeyLists{24};
  ExpectRight(problem, kLatentSteps);
  reference::AddBias(problem, DType::kF32);
  ExpectRight(problem, kLatentSteps);
}

TEST_P(DirectLayers, LatentRefusesAnIndexOutOfRange) {
  Problem problem = LatentProblem({{2, 20}});
  problem.lists = KeyLists{4};
  ForEachType(problem, kLatentSteps, [](LayerSample& sample) {
    sample.indices.back() = 20;
    EXPECT_TRUE(absl::IsInvalidArgument(RunLayer(sample)));
  });
}

// The first sequence runs with the other, and then as the sample's only one.
TEST_P(DirectLayers, LatentBatchInvariantTokens) {
  Problem problem = LatentProblem({{1, 30}, {70, 70}});
  problem.batch_invariant = true;
  ForEachType(problem, kLatentSteps, [](LayerSample& sample) {
    ASSERT_OK(RunLayer(sample));
    std::vector<uint8_t> batched = sample.y;
    batched.resize(batched.size() / sample.qkv_projection.tokens);
    sample.problem.sequences.resize(1);
    sample.pages.slots.resize(1);
    sample.positions.resize(1);
    sample.x.resize(batched.size());
    sample.qkv_projection.tokens = sample.out_projection.tokens = 1;
    sample.latent.q_projection.value().tokens = 1;
    ASSERT_OK(RunLayer(sample));
    EXPECT_TRUE(sample.y == batched);
  });
}

TEST_P(DirectLayers, SeveralCallersInEitherMemory) {
  for (const Lengths& lengths : {kDecode, Lengths{{1, 30}, {70, 70}}}) {
    const auto check = [](LayerSample& sample) {
      const int32_t tokens = sample.qkv_projection.tokens;
      for (const std::vector<Memory>& memories : CallerMemories()) {
        SCOPED_TRACE(testing::Message() << "callers " << &memories - CallerMemories().data());
        Callers callers = Callers::Make(*backend().runtime, memories, sample.x, tokens,
                                        std::ssize(sample.x) / tokens)
                              .value();
        ASSERT_OK(RunLayer(sample, callers.rows()));
        sample.y = callers.Collect().value();
        EXPECT_OK(reference::Compare(sample));
      }
    };
    ForEachKind(lengths, check, 2, 1);
  }
}

TEST_P(DirectLayers, PiecesChangeNoBits) {
  const auto check = [](LayerSample& sample) {
    ASSERT_OK(RunLayer(sample));
    const std::vector<uint8_t> whole = sample.y;
    BriefTurn turn;
    ASSERT_OK(RunLayer(sample, {}, turn.control()));
    EXPECT_GT(turn.turns(), backend().device.is_gpu() ? 0 : 1);
    EXPECT_FALSE(turn.held());
    EXPECT_TRUE(sample.y == whole);
  };
  ForEachType(CausalProblem(kMixed), kEveryStep, check);
  // A CPU pauses only work that is worth waking its workers for.
  const int32_t heads = backend().device.is_gpu() ? 2 : 16;
  ForEachType(LatentProblem(kMixed, heads), kLatentSteps, check);
}

TEST_P(DirectLayers, StoppedRunLeavesTheDeviceUsable) {
  ForEachKind(kDecode, [](LayerSample& sample) {
    const std::stop_source stop;
    stop.request_stop();
    EXPECT_TRUE(absl::IsCancelled(RunLayer(sample, {}, {stop.get_token()})));
    ASSERT_OK(RunLayer(sample, {}, {.high_priority = true}));
    EXPECT_OK(reference::Compare(sample));
  });
}

// The slots already hold their tokens, as those of a recomputed prefix do. The device's own buffers
// are poisoned with NaN.
TEST_P(DirectLayers, StoppedRunStoresNoStaleMemory) {
  ForEachKind(kMixed, [](LayerSample& sample) {
    const DType dtype = sample.problem.dtype;
    const auto count_nans = [&](const std::vector<uint8_t>& bytes) {
      int64_t count = 0;
      for (int64_t i = 0; i < std::ssize(bytes) / SizeOf(dtype); ++i) {
        count += std::isnan(LoadElement(dtype, bytes.data(), i)) ? 1 : 0;
      }
      return count;
    };
    sample.pages.before = sample.pages.after;
    const std::stop_source stop;
    stop.request_stop();
    EXPECT_TRUE(absl::IsCancelled(RunLayer(sample, {}, {stop.get_token()})));
    EXPECT_EQ(count_nans(sample.held[0].k), count_nans(sample.pages.after[0].k));
    EXPECT_EQ(count_nans(sample.held[0].v), count_nans(sample.pages.after[0].v));
  });
}

}  // namespace
}  // namespace attnd::test
