// Weights and Project: uploads, shared products, the plan's explanation, tuning and metrics.
#include <google/protobuf/util/json_util.h>

#include "attnd/tensor.h"
#include "server/rpc/convert/tuning_file.h"
#include "tests/rig/rig.h"

namespace attnd::test {
namespace {

using reference::ProjectionSample;
using testing::ElementsAre;
using Result = absl::StatusOr<v1::ProjectResponse>;

constexpr const char* kWeightBytes = R"(attnd_weight_bytes{device="$0"})";
constexpr const char* kSpec = "dtype: DATA_TYPE_F32 shape: [2, 3] bias: true";

v1::ProjectRequest RequestFor(const ProjectionSample& sample, uint64_t weight,
                              const std::string& options = "") {
  auto request =
      FromText<v1::ProjectRequest>(Substitute("weight: $0 options { $1 }", weight, options));
  const Projection& sizes = sample.projection;
  *request.mutable_x() =
      client::MakeTensor(WireType(sizes.dtype), {sizes.tokens, sizes.inputs}, BytesIn(sample.x));
  return request;
}

v1::ProjectRequest InlineRequestFor(const ProjectionSample& sample) {
  v1::ProjectRequest request = RequestFor(sample, 0);
  const reference::Linear& linear = sample.linear;
  const v1::DataType dtype = WireType(linear.dtype);
  *request.mutable_inline_weight() =
      client::MakeTensor(dtype, {linear.outputs, linear.inputs}, BytesIn(linear.weight));
  if (!linear.bias.empty()) {
    *request.mutable_bias() = client::MakeTensor(dtype, {linear.outputs}, BytesIn(linear.bias));
  }
  return request;
}

absl::Status Check(const Result& result, ProjectionSample sample) {
  if (!result.ok()) return result.status();
  EXPECT_THAT(result->y().shape(), ElementsAre(sample.projection.tokens, sample.linear.outputs));
  sample.y.assign(result->y().data().begin(), result->y().data().end());
  return reference::Compare(sample);
}

double Total(const v1::ProjectionTraffic& traffic) {
  return traffic.input_bytes() + traffic.weight_bytes() + traffic.output_bytes();
}

class Projections : public testing::Test {
 protected:
  explicit Projections(const RigOptions& options = {.engine = {.memory = {.weight_bytes = 1 << 20}},
                                                    .projects = true})
      : rig_(options) {}

  Result Project(const v1::ProjectRequest& request, const CallLimits& limits = {}) const {
    return rig_.Call<v1::ProjectResponse>("Project", request, limits);
  }
  std::future<Result> Later(const v1::ProjectRequest& request, const CallLimits& limits = {}) {
    return std::async(std::launch::async, [=, this] { return Project(request, limits); });
  }
  // Returns once the call is the last of `depth` that wait.
  std::future<Result> Queued(const v1::ProjectRequest& request, int depth,
                             const CallLimits& limits = {}) {
    std::future<Result> result = Later(request, limits);
    EXPECT_TRUE(rig_.Reaches(kDepth, depth));
    return result;
  }
  v1::ExplainProjectionResponse Explain(const std::string& text) const {
    return rig_.Get<v1::ExplainProjectionResponse>("ExplainProjection", text);
  }
  bool IsGone(uint64_t weight) const {
    return rig_.Reaches(kWeightBytes, 0) && absl::IsNotFound(rig_.UploadChunk(weight, 0, ""));
  }

  Rig rig_;
  const ProjectionSample small_{{DType::kF32, 4, 3, 2}, 0};  // Of kSpec.
  const std::string bytes_ = BytesIn(small_.linear.weight) + BytesIn(small_.linear.bias);
};

TEST_F(Projections, ResidentAndInlineWeightsGiveTheSameBitsInEitherOrder) {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (const int32_t tokens : {1, 69, 70}) {
      const ProjectionSample sample({dtype, tokens, 45, 70}, tokens, tokens != 69);
      const uint64_t weight = rig_.Upload(rig_.lease, sample.linear);
      const Result packed_now = Project(InlineRequestFor(sample));
      ASSERT_OK(Check(packed_now, sample));
      EXPECT_EQ(packed_now->execution().projections(0).stationary(),
                tokens < 70 ? v1::STATIONARY_INPUT : v1::STATIONARY_WEIGHT);
      for (const v1::Stationary order : {v1::STATIONARY_INPUT, v1::STATIONARY_WEIGHT}) {
        const auto forced =
            Project(RequestFor(sample, weight, "stationary: " + Stationary_Name(order))).value();
        EXPECT_EQ(forced.execution().projections(0).stationary(), order);
        EXPECT_TRUE(forced.y().data() == packed_now->y().data());
      }
    }
  }
  EXPECT_EQ(rig_.Metric(R"(attnd_weights{device="$0"})"), 9);
  v1::ProjectRequest empty = InlineRequestFor(small_);
  *empty.mutable_x() = client::MakeTensor(v1::DATA_TYPE_F32, {0, 3}, "");
  EXPECT_THAT(Project(empty).value().y().shape(), ElementsAre(0, 2));
}

TEST_F(Projections, EveryCallOfAnUploadCanBeRetried) {
  const uint64_t weight = rig_.BeginUpload(rig_.lease, kSpec, "request_id: 7");
  EXPECT_EQ(rig_.BeginUpload(rig_.lease, kSpec, "request_id: 7"), weight);
  ASSERT_OK(rig_.UploadChunk(weight, 0, bytes_.substr(0, 9)));
  ASSERT_OK(rig_.UploadChunk(weight, 0, "ignored"));
  EXPECT_THAT(rig_.UploadChunk(weight, 10, "x"), Fails(Code::kFailedPrecondition, "only 9 bytes"));
  EXPECT_THAT(rig_.FinishUpload(weight, bytes_), Fails(Code::kFailedPrecondition, "needs 32"));
  EXPECT_THAT(Project(RequestFor(small_, weight)).status(),
              Fails(Code::kFailedPrecondition, "not finished"));
  ASSERT_OK(rig_.UploadChunk(weight, 5, bytes_.substr(5)));
  rig_.device.failing_packs = 1;
  EXPECT_FALSE(rig_.FinishUpload(weight, bytes_).ok());
  for (int i = 0; i < 2; ++i) ASSERT_OK(rig_.FinishUpload(weight, bytes_));
  EXPECT_OK(rig_.UploadChunk(weight, 0, "too late"));
  EXPECT_THAT(rig_.FinishUpload(weight, "other"), Fails(Code::kInvalidArgument, "finished with"));
  EXPECT_OK(Check(Project(RequestFor(small_, weight)), small_));
}

TEST_F(Projections, AnInterruptedUploadLeavesNothing) {
  const uint64_t damaged = rig_.BeginUpload(rig_.lease, kSpec);
  EXPECT_GE(rig_.GetStatus().devices(0).weight_bytes(), std::ssize(bytes_));
  ASSERT_OK(rig_.UploadChunk(damaged, 0, std::string(bytes_.size(), 'x')));
  EXPECT_THAT(rig_.FinishUpload(damaged, bytes_), Fails(Code::kDataLoss, "is dropped"));
  EXPECT_TRUE(IsGone(damaged));

  const uint64_t released = rig_.BeginUpload(rig_.lease, kSpec);
  ASSERT_OK(rig_.Try("ReleaseWeights", Substitute("weights: $0", released)));
  EXPECT_TRUE(IsGone(released));

  EXPECT_TRUE(IsGone(rig_.BeginUpload(rig_.lease, kSpec, "idle_seconds: 0.1")));
  const uint64_t orphan = rig_.BeginUpload(rig_.lease, kSpec);
  ASSERT_OK(rig_.Try("CloseLease", Substitute("lease: $0", rig_.lease)));
  EXPECT_TRUE(IsGone(orphan));
}

TEST_F(Projections, AFinishedWeightMayLieIdle) {
  const auto begin = [&] { return rig_.BeginUpload(rig_.lease, kSpec, "idle_seconds: 0.1"); };
  uint64_t weight = 0;
  ASSERT_TRUE(Eventually([&] {  // A busy machine may be too slow for one attempt.
    weight = begin();
    return rig_.UploadChunk(weight, 0, bytes_).ok() && rig_.FinishUpload(weight, bytes_).ok();
  }));
  begin();
  ASSERT_TRUE(rig_.Reaches(R"(attnd_weights{device="$0"})", 1));
  EXPECT_OK(Check(Project(RequestFor(small_, weight)), small_));
}

TEST_F(Projections, AWeightEndsWithItsLeaseButOutlastsARunningCall) {
  const uint64_t weight = rig_.Upload(rig_.lease, small_.linear);
  auto running = rig_.Hold([&] { return Later(RequestFor(small_, weight)); });
  ASSERT_OK(rig_.Try("CloseLease", Substitute("lease: $0", rig_.lease)));
  EXPECT_THAT(Project(RequestFor(small_, weight)).status(), Fails(Code::kNotFound, "cache lost"));
  EXPECT_GT(rig_.Metric(kWeightBytes), 0);
  rig_.Resume();
  EXPECT_OK(Check(running.get(), small_));
  EXPECT_TRUE(IsGone(weight));
}

TEST_F(Projections, TheQuotaRefusesAndRecovers) {
  const std::string spec = "dtype: DATA_TYPE_F32 shape: [512, 384]";
  const uint64_t first = rig_.BeginUpload(rig_.lease, spec);
  for (const std::string& more : {spec, std::string("dtype: 1 shape: [16777216, 16777216]")}) {
    EXPECT_THAT(rig_.Try("BeginUpload", Substitute("lease: $0 spec { $1 }", rig_.lease, more)),
                Fails(Code::kResourceExhausted, "--max-weight-bytes"));
  }
  ASSERT_OK(rig_.Try("ReleaseWeights", Substitute("weights: $0", first)));
  EXPECT_NE(rig_.BeginUpload(rig_.lease, spec), first);
  EXPECT_EQ(rig_.GetStatus().devices(0).max_weight_bytes(), 1 << 20);
}

TEST(ProjectionMemory, WhatTheCpuAllocatesCountsAgainstTheQueue) {
  const Rig rig({.engine = {.memory = {.queue_bytes = 8 << 20}}, .projects = true});
  if (rig.engine->workers()[0]->is_gpu()) GTEST_SKIP() << "a GPU pads less, and widens nothing";
  const auto refused = Fails(Code::kResourceExhausted, "--max-queue-bytes");
  const auto tune = [&](const std::string& shape) {
    return rig.Try("Tune", "projection { outputs: 1 " + shape + "}");
  };
  EXPECT_OK(tune("dtype: DATA_TYPE_F16 tokens: 2 inputs: 1"));
  // Their tensors take 1 MiB. One needs 5 MiB of scratch, and the other's weight is padded.
  EXPECT_THAT(tune("dtype: DATA_TYPE_F16 tokens: 262144 inputs: 1"), refused);
  EXPECT_THAT(tune("dtype: DATA_TYPE_F32 tokens: 1 inputs: 131072"), refused);

  v1::ProjectRequest request = InlineRequestFor(ProjectionSample({DType::kF16, 1, 1, 1}, 0));
  EXPECT_OK(rig.Call<v1::ProjectResponse>("Project", request).status());
  *request.mutable_x() =
      client::MakeTensor(v1::DATA_TYPE_F16, {1 << 19, 1}, std::string(1 << 20, 0));
  EXPECT_THAT(rig.Call<v1::ProjectResponse>("Project", request).status(), refused);
}

// The device passes for a GPU of 10 MiB.
RigOptions SmallGpu(const engine::EngineOptions& limits) {
  return {.engine = limits, .before_start = [](DeviceInfo& info, DeviceControls& /*controls*/) {
            info.uuid = "GPU-small";
            info.memory_bytes = 10 << 20;
          }};
}

absl::Status BeginTable(const Rig& rig, int64_t mebibytes) {
  return rig.Try("BeginUpload",
                 Substitute("lease: $0 spec { dtype: 1 table: true shape: [$1, 262144] }",
                            rig.lease, mebibytes));
}

TEST(ProjectionMemory, AGpusPoolsAndWeightsShareNineTenthsOrWhatTheFlagsAskFor) {
  for (const auto& [pools, weights, left] :
       {std::array<int64_t, 3>{0, 0, 3}, {6, 0, 3}, {10, 0, 4}, {6, 5, 5}}) {
    const Rig rig(SmallGpu({.memory = {.pool_bytes = pools << 20, .weight_bytes = weights << 20}}));
    rig.CreatePool(rig.lease, RampPool("CALLER", "layers: 0 page_size: 1024 pages: 192"));
    ASSERT_EQ(rig.GetStatus().devices(0).pool_bytes(), 6 << 20);
    EXPECT_OK(BeginTable(rig, left));
    EXPECT_THAT(BeginTable(rig, 1),
                Fails(Code::kResourceExhausted, weights == 0 ? "together" : "--max-weight-bytes"));
  }
}

TEST(ProjectionMemory, AGpusFlagsDoNotRaiseTheLimitOnTheHost) {
  const Rig rig(SmallGpu({.memory = {.weight_bytes = int64_t{1} << 50}}));
  EXPECT_THAT(BeginTable(rig, 1 << 24), Fails(Code::kResourceExhausted, "in the host's memory"));
}

// With true, the calls are long ones.
class SharedProducts : public Projections, public testing::WithParamInterface<bool> {
 protected:
  SharedProducts() : Projections({.projects = true, .before_start = SetRates}) {}

  // Reading the weight then takes some 0.4 s, which is what calls in one product share.
  static void SetRates(DeviceInfo& info, DeviceControls& /*controls*/) {
    if (GetParam()) info.bytes_per_second = 1e5;
    info.concurrent_calls = 1;
  }
};

TEST_P(SharedProducts, WaitingCallsOnOneWeightRunAsOne) {
  std::vector<ProjectionSample> samples;
  for (const int32_t tokens : {1, 7, 30}) {
    samples.emplace_back(Projection{DType::kBF16, tokens, 150, 130}, tokens).linear =
        reference::Linear({DType::kBF16, 1, 150, 130}, 0, true);
  }
  const uint64_t weight = rig_.Upload(rig_.lease, samples[0].linear);
  const uint64_t twin = rig_.Upload(rig_.lease, samples[0].linear);
  const auto request = [&](int i) { return RequestFor(samples[i], weight, "batch_invariant: 1"); };
  const std::string alone = Project(request(0)).value().y().data();

  auto blocker = rig_.Hold([&] { return Later(request(0)); });
  std::vector<std::future<Result>> results;
  results.push_back(Queued(request(0), 1));
  auto other_weight = Queued(RequestFor(samples[0], twin, "batch_invariant: 1"), 2);
  auto other_options = Queued(RequestFor(samples[0], weight), 3);
  auto coarser =
      Queued(RequestFor(samples[0], weight, "batch_invariant: 1 precision: PRECISION_INT8"), 4);
  results.push_back(Queued(request(1), 5));
  const std::stop_source stop;
  auto cancelled = Queued(request(1), 6, {.stop = stop.get_token()});
  results.push_back(Queued(request(2), 7));
  stop.request_stop();
  ASSERT_TRUE(rig_.Reaches(kDepth, 6));
  rig_.Resume();
  for (int i = 0; i < 3; ++i) {
    const Result result = results[i].get();
    ASSERT_OK(Check(result, samples[i]));
    EXPECT_EQ(result->execution().batched_calls(), 3);
    EXPECT_TRUE(i > 0 || result->y().data() == alone);
  }
  EXPECT_EQ(other_weight.get().value().execution().batched_calls(), 1);
  EXPECT_EQ(other_options.get().value().execution().batched_calls(), 1);
  EXPECT_EQ(coarser.get().value().execution().batched_calls(), 1);
  EXPECT_TRUE(absl::IsCancelled(cancelled.get().status()));
  EXPECT_EQ(blocker.get().value().execution().batched_calls(), 1);
  EXPECT_EQ(rig_.Metric(R"(attnd_projections_total{device="$0",stationary="input"})"), 6);
  EXPECT_EQ(rig_.Metric(R"(attnd_tokens_total{device="$0",kind="projected"})"), 5 + 38);
}

INSTANTIATE_TEST_SUITE_P(ShortAndLong, SharedProducts, testing::Bool());

TEST_F(Projections, TheExplanationFollowsTheFormulas) {
  constexpr double kM = 512;
  constexpr double kN = 768;
  constexpr double kK = 3072;
  const auto plan = Explain(
      "topology: 'h100' dtype: DATA_TYPE_F16 tokens: 512 inputs: 768 outputs: 3072 tile: 100 "
      "cache_bytes: 0");
  EXPECT_EQ(Total(plan.no_reuse()), 2 * 3 * kM * kN * kK);
  EXPECT_EQ(Total(plan.input_stationary()), 2 * (kM * kN + 6 * kN * kK + kM * kK));
  EXPECT_EQ(Total(plan.weight_stationary()), 2 * (31 * kM * kN + kN * kK + kM * kK));
  EXPECT_EQ(Total(plan.adaptive()), Total(plan.input_stationary()));
  EXPECT_EQ(plan.domains(0).tiles(), 6 * 31);
  EXPECT_EQ(plan.domains(0).blocks(), 6);
  const auto largest = Explain(
      "topology: 'mi300x' dtype: 1 tokens: 1073741824 inputs: 16777216 outputs: 16777216 tile: 1");
  EXPECT_EQ(largest.domains(7).tiles(), int64_t{1} << 51);
}

TEST_F(Projections, TheMetricsAndTheResponseAgreeWithTheExplanation) {
  const ProjectionSample sample({DType::kF32, 90, 40, 200}, 0);
  const std::string order = "stationary: STATIONARY_WEIGHT";
  const auto plan = Explain("dtype: 1 tokens: 90 inputs: 40 outputs: 200 options {" + order + "}");
  const auto response =
      Project(RequestFor(sample, rig_.Upload(rig_.lease, sample.linear), order)).value();
  EXPECT_EQ(response.execution().projections(0).DebugString(), plan.schedule().DebugString());
  for (const auto& [scheme, traffic] : {std::pair{"planned", plan.weight_stationary()},
                                        {"no_reuse", plan.no_reuse()},
                                        {"input_stationary", plan.input_stationary()},
                                        {"weight_stationary", plan.weight_stationary()},
                                        {"adaptive", plan.adaptive()}}) {
    EXPECT_EQ(
        rig_.Metric(absl::StrCat(R"(attnd_projection_traffic_bytes_total{device="$0",scheme=")",
                                 scheme, R"(",source="model"})")),
        Total(traffic));
  }
  EXPECT_EQ(rig_.Metric(R"(attnd_flops_total{device="$0",kernel=")" +
                        response.execution().kernel() + "\"}"),
            2 * 90 * 40 * 200);
}

TEST_F(Projections, ATunedSettingAppliesToItsClassAlone) {
  auto tuned = rig_.Get<v1::TuneResponse>(
      "Tune", "projection { dtype: DATA_TYPE_F32 tokens: 3 inputs: 3 outputs: 2 }");
  ASSERT_GE(tuned.candidates_size(), 2);
  EXPECT_EQ(tuned.candidates().rbegin()->setting().stationary(), v1::STATIONARY_INPUT);
  v1::TunedClass& found = *tuned.mutable_tuning()->mutable_classes(0);
  EXPECT_EQ(found.shape_class(), "project f32 in=3 out=2 tokens<=4");
  const std::string last = rig_.GetStatus().devices(0).projection_kernels().rbegin()->name();
  MergeText("stationary: STATIONARY_INPUT kernel: '" + last + "'", *found.mutable_setting());
  std::string json;
  ASSERT_TRUE(google::protobuf::util::MessageToJsonString(tuned.tuning(), &json).ok());
  const Rig loaded(
      {.projects = true, .tuned = rpc::ReadTuningFile(TempDir().Write("t.json", json)).value()});
  EXPECT_EQ(loaded.GetStatus().devices(0).tuned_classes(), 1);

  const auto schedule = [&](const std::string& rest) {
    const std::string request = "dtype: DATA_TYPE_F32 inputs: 3 outputs: 2 " + rest;
    return loaded.Get<v1::ExplainProjectionResponse>("ExplainProjection", request).schedule();
  };
  EXPECT_EQ(schedule("tokens: 4").kernel(), last);
  EXPECT_EQ(schedule("tokens: 4").stationary(), v1::STATIONARY_INPUT);
  for (const char* other : {"tokens: 5", "tokens: 4 options { batch_invariant: true }",
                            "tokens: 4 options { precision: PRECISION_INT8 }",
                            "tokens: 4 options { stationary: STATIONARY_WEIGHT }"}) {
    EXPECT_EQ(schedule(other).stationary(), v1::STATIONARY_WEIGHT) << other;
  }
}

TEST_F(Projections, Int8RunsWhereItIsPermittedAndOffered) {
  const bool offered = std::ranges::any_of(
      rig_.engine->workers()[0]->projector().kernels(),
      [](const auto& checked) { return checked.kernel->precision() == Precision::kInt8; });
  ProjectionSample sample({DType::kF32, 40, 72, 24}, 0);
  const uint64_t weight = rig_.Upload(rig_.lease, sample.linear);
  for (const v1::Precision permitted :
       {v1::PRECISION_INT8, v1::PRECISION_FP8, v1::PRECISION_EXACT}) {
    const std::string option = "precision: " + Precision_Name(permitted);
    const bool coarse = offered && permitted == v1::PRECISION_INT8;
    sample.projection.precision = coarse ? Precision::kInt8 : Precision::kExact;
    const Result result = Project(RequestFor(sample, weight, option));
    ASSERT_OK(Check(result, sample));
    const std::string& kernel = result->execution().kernel();
    EXPECT_EQ(result->execution().precision(), coarse ? permitted : v1::PRECISION_EXACT);
    EXPECT_EQ(Explain("dtype: 1 tokens: 40 inputs: 72 outputs: 24 options {" + option + "}")
                  .schedule()
                  .kernel(),
              kernel);
    EXPECT_EQ(Project(RequestFor(sample, weight, "kernel: '" + kernel + "'")).ok(), !coarse);
  }
}

TEST_F(Projections, AWrongKernelIsDisabledAndCounted) {
  // On any device, more than one kernel takes these sizes.
  const ProjectionSample sample({DType::kF32, 4, 4, 2}, 0);
  const std::string name = Explain("dtype: 1 tokens: 4 inputs: 4 outputs: 2").schedule().kernel();
  const Rig rig({.projects = true, .before_start = [&](DeviceInfo&, DeviceControls& controls) {
                   controls.wrong_projection_kernel = name;
                 }});
  const v1::Device device = rig.GetStatus().devices(0);
  for (const v1::Kernel& kernel : device.projection_kernels()) {
    EXPECT_EQ(kernel.enabled(), kernel.name() != name) << kernel.disabled_reason();
  }
  EXPECT_EQ(rig.Metric(R"(attnd_kernel_check_failures_total{device="$0",kernel=")" + name + "\"}"),
            1);
  v1::ProjectRequest request = InlineRequestFor(sample);
  EXPECT_OK(Check(rig.Call<v1::ProjectResponse>("Project", request), sample));
  request.mutable_options()->set_kernel(name);
  EXPECT_THAT(rig.Call<v1::ProjectResponse>("Project", request).status(),
              Fails(Code::kFailedPrecondition, "failed its check"));
}

TEST_F(Projections, ATableOfThreeDimensionsHasAnyFloatType) {
  for (const auto& [type, bytes] : {std::pair{"F32", 120}, {"F16", 60}, {"BF16", 60}}) {
    const int64_t before = rig_.GetStatus().devices(0).weight_bytes();
    rig_.Upload(rig_.lease, Substitute("dtype: DATA_TYPE_$0 shape: [2, 3, 5] table: true", type),
                std::string(bytes, 'x'));
    EXPECT_EQ(rig_.GetStatus().devices(0).weight_bytes(), before + bytes);
  }
}

TEST_F(Projections, MalformedUploadsAreRefused) {
  rig_.ExpectRefusals(
      "BeginUpload", FromText<v1::BeginUploadRequest>(Substitute("lease: $0", rig_.lease)),
      {{"", "spec.dtype is DATA_TYPE_UNSPECIFIED"},
       {"spec { dtype: DATA_TYPE_INT8 shape: [1, 1] }", "spec.dtype is DATA_TYPE_INT8"},
       {"spec { dtype: 1 shape: 4 }", "spec.shape has 1 entries, but must have 2"},
       {"spec { dtype: 1 shape: [4, 0] }", "spec.shape[1] is 0"},
       {"spec { dtype: 1 shape: [4294967297, 1] }", "spec.shape[0] is 4294967297"},
       {"spec { dtype: 2 shape: 4 table: true }", "a table's must be DATA_TYPE_F32"},
       {"spec { dtype: 1 shape: 4 table: true bias: true }", "a table has none"},
       {"spec { dtype: 1 shape: [1, 1, 1] }", "spec.shape has 3 entries"},
       {"spec { dtype: 1 shape: [1, 1, 1, 1] table: true }", "spec.shape has 4 entries"},
       {"spec { dtype: 3 shape: [16777216, 16777216, 16777216] table: true }",
        "a tensor has at most"},
       {"spec { dtype: 1 shape: [1, 1] device: 'tpu' }", "spec.device is \"tpu\""},
       {"spec { dtype: 1 shape: [1, 1] } idle_seconds: nan", "idle_seconds is nan"}});
  EXPECT_EQ(rig_.Metric(kWeightBytes), 0);
  const uint64_t weight = rig_.BeginUpload(rig_.lease, kSpec);
  for (const int64_t offset : {INT64_MIN, int64_t{-1}, int64_t{31}, INT64_MAX}) {
    EXPECT_THAT(rig_.UploadChunk(weight, offset, "xy"),
                Fails(Code::kInvalidArgument, "the upload is bytes 0 to 31"));
  }
}

TEST_F(Projections, MalformedProjectionsAreRefused) {
  const uint64_t table = rig_.Upload(rig_.lease, "dtype: 1 shape: 8 table: true", bytes_);
  const v1::ProjectRequest resident = RequestFor(small_, rig_.Upload(rig_.lease, small_.linear));
  const v1::ProjectRequest packed_now = InlineRequestFor(small_);
  rig_.ExpectRefusals("Project", v1::ProjectRequest(),
                      {{"", "x is missing"}, {"x {}", "weight is missing"}});
  rig_.ExpectRefusals("Project", resident,
                      {{"x { dtype: DATA_TYPE_F16 }", "but the weight's is DATA_TYPE_F32"},
                       {"x { shape: 1 }", "x.shape has 3 dimensions"},
                       {"x { data: 'short' }", "x.data has 5 bytes"},
                       {"bias {}", "only inline_weight takes one"},
                       {"regions { lse {} }", "a projection has none"},
                       {"options { device: 'tpu' }", "but the weight is on"},
                       {"options { kernel: 'magic' }", "options.kernel is \"magic\""},
                       {"options { stationary: 3 }", "options.stationary is"},
                       {"options { precision: 3 }", "options.precision is"},
                       {Substitute("weight: $0", table), "a table, but must be a weight"}});
  rig_.ExpectRefusals("Project", packed_now,
                      {{"inline_weight { dtype: DATA_TYPE_FP8 }", "inline_weight.dtype is"},
                       {"inline_weight { data: '' }", "inline_weight.data has 0 bytes"},
                       {"bias { dtype: DATA_TYPE_BF16 }", "bias.dtype is DATA_TYPE_BF16"},
                       {"bias { data: 'abcd' }", "bias.data has 4 bytes"},
                       {"options { device: 'tpu' }", "options.device is \"tpu\""}});
  v1::ProjectRequest narrow = resident;
  *narrow.mutable_x() = client::MakeTensor(v1::DATA_TYPE_F32, {4, 2}, bytes_);
  rig_.ExpectRefusals("Project", narrow, {{"", "(the weight's inputs) is 2, but must be 3"}});

  const auto shape =
      FromText<v1::ExplainProjectionRequest>("dtype: 1 tokens: 1 inputs: 1 outputs: 1");
  rig_.ExpectRefusals("ExplainProjection", shape,
                      {{"tokens: 0", "tokens is 0"},
                       {"inputs: -1", "inputs is -1"},
                       {"outputs: 16777217", "outputs is 16777217"},
                       {"tile: 16", "they need a topology"},
                       {"options { precision: 3 }", "options.precision is"},
                       {"topology: 'h100' options { precision: 2 }", "only options.stationary"},
                       {"topology: 'tpu'", "topology is \"tpu\""},
                       {"topology: 'h100' tile: -1", "tile is -1"},
                       {"topology: 'h100' cache_bytes: -1", "cache_bytes is -1"},
                       {"topology: 'h100' options { kernel: 'k' }", "only options.stationary"}});
  v1::TuneRequest tune;
  *tune.mutable_projection() = shape;
  rig_.ExpectRefusals("Tune", tune,
                      {{"page_size: 16", "must be absent"},
                       {"projection { tokens: 0 }", "projection.tokens is 0"},
                       {"projection { options { stationary: 1 } }", "nothing to tune"},
                       {"projection { options { device: 'tpu' } }", "device is \"tpu\""}});
  const std::string huge = "dtype: 1 tokens: 1073741824 inputs: 16777216 outputs: 16777216";
  EXPECT_THAT(rig_.Try("ExplainProjection", huge), Fails(Code::kResourceExhausted, "tiles"));
  EXPECT_TRUE(absl::IsResourceExhausted(rig_.Try("Tune", "projection {" + huge + "}")));

  const Cases good = {{"Project", resident.SerializeAsString()},
                      {"Project", packed_now.SerializeAsString()},
                      {"ExplainProjection", shape.SerializeAsString()}};
  std::mt19937 random(1);
  for (int round = 0; round < 1500; ++round) {
    const auto& [method, bytes] = good[round % good.size()];
    ASSERT_THAT(rig_.Send(method, Damaged(bytes, random)).status(), IsAnAnswerOrARefusal());
  }
  EXPECT_OK(Check(Project(resident), small_));
}

}  // namespace
}  // namespace attnd::test
