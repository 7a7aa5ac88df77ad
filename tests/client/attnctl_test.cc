// attnctl against a real server.
#include <cmath>
#include <csignal>
#include <cstring>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "absl/strings/str_split.h"
#include "attnd/tensor.h"
#include "client/cli/bench/measure.h"
#include "client/cli/io/safetensors.h"
#include "tests/client/fixture.h"

namespace attnd::test {
namespace {

using cli::StoredTensor;
using nlohmann::json;
using testing::HasSubstr;
using File = std::map<std::string, StoredTensor>;

template <typename T>
StoredTensor Stored(const char* dtype, const std::vector<int64_t>& shape,
                    const std::vector<T>& data) {
  return {dtype, shape, {reinterpret_cast<const char*>(data.data()), data.size() * sizeof(T)}};
}

File FileOf(const Sample& sample, const char* dtype) {
  const Problem& p = sample.problem;
  return {{"q", Stored(dtype, {p.query_rows(), p.q_heads, p.key_dim}, sample.q)},
          {"k", Stored(dtype, {p.key_rows(), p.kv_heads, p.key_dim}, sample.k)},
          {"v", Stored(dtype, {p.key_rows(), p.kv_heads, p.value_dim}, sample.v)}};
}

class Attnctl : public testing::Test {
 protected:
  Process Start(const std::string& line) const {
    return {"attnctl",
            absl::StrSplit(line, ' ', absl::SkipEmpty()),
            {"ATTND_SERVER=" + server_.address()}};
  }

  std::string Output(const std::string& line) const {
    Process process = Start(line);
    EXPECT_EQ(process.Wait(), 0) << process.err();
    return process.out();
  }

  void ExpectFailure(const std::string& line, const std::string& words) const {
    Process process = Start(line);
    EXPECT_EQ(process.Wait(), 1) << words;
    EXPECT_THAT(process.err(), HasSubstr(words));
    EXPECT_EQ(std::ranges::count(process.err(), '\n'), 1) << process.err();
  }

  std::string Line(const char* command, const File& input, const std::string& flags = "") const {
    cli::WriteSafetensors(in_, input);
    return absl::StrCat(command, " ", in_, " -o ", out_, " ", flags);
  }

  std::string AttendLine(const File& input, const std::string& flags = "") const {
    return Line("attend", input, flags);
  }

  void ExpectOutputMatches(Sample& sample) const {
    cli::SafetensorsReader file(out_);
    v1::AttendResponse response;
    response.mutable_out()->set_data(file.Take("out").data);
    response.mutable_lse()->set_dtype(v1::DATA_TYPE_F32);
    response.mutable_lse()->set_data(file.Take("lse").data);
    TakeOutputs(response, sample);
    EXPECT_OK(reference::Compare(sample));
  }

  // What runs when a call permits int8, which depends on the host's processor.
  std::string ArithmeticForInt8() const {
    const std::string kernels =
        json::parse(Output("status --json"))["devices"][0]["kernels"].dump();
    return kernels.find("int8") == std::string::npos ? "exact" : "int8";
  }

  TempDir sockets_;
  ServerProcess server_{{"--device", "cpu", "--max-message-bytes", "1MiB", "--max-pool-bytes",
                         "16MiB", "--region-socket", sockets_.path() / "regions"}};
  TempDir files_;
  const std::string in_ = files_.path() / "in.safetensors";
  const std::string out_ = files_.path() / "out.safetensors";
};

TEST_F(Attnctl, AttendsARaggedBatchWithEveryOption) {
  Problem problem = MakeProblem(DType::kBF16, 16, {{9, 30}, {0, 0}, {20, 20}}, 4, 2);
  problem.value_dim = 8;
  problem.rules = {.window_left = 6, .window_right = 2, .chunk = 11};
  problem.scale = 0.5F;
  problem.softcap = 2;
  problem.sinks = {0, 1, 2, 3};
  problem.alibi_slopes = {0.5F, 0.25F, 0, 1};
  Sample sample(problem, 0);
  File file = FileOf(sample, "BF16");
  file["cu_seqlens_q"] = Stored<int32_t>("I32", {4}, {0, 9, 9, 29});
  file["cu_seqlens_k"] = Stored<int64_t>("I64", {4}, {0, 30, 30, 50});
  file["sinks"] = Stored("F32", {4}, problem.sinks);
  file["alibi_slopes"] = Stored<double>("F64", {4}, {0.5, 0.25, 0, 1});
  file["sink"] = Stored<uint8_t>("U8", {1}, {0});
  // No CPU has fp8 arithmetic, so permitting it leaves the result exact on any host.
  const std::string flags =
      "--window-left 6 --window-right 2 --chunk 11 --scale 0.5 --softcap 2 "
      "--precision fp8 --batch-invariant --mapping head-first";
  for (const char* paging : {"", " --page-size 1", " --page-size 7", " --kv-dtype bf16"}) {
    EXPECT_THAT(Output(AttendLine(file, flags + paging)),
                testing::AllOf(HasSubstr("exact"), testing::EndsWith(": sink\n")));
    ExpectOutputMatches(sample);
  }
}

TEST_F(Attnctl, AttendsInInt8WhereTheProcessorHasIt) {
  const std::string arithmetic = ArithmeticForInt8();
  Problem problem = MakeProblem(DType::kBF16, 64, {{40, 90}}, 4, 2);
  problem.precision = arithmetic == "int8" ? Precision::kInt8 : Precision::kExact;
  Sample sample(problem, 0);
  for (const char* flags : {"--precision int8", "--precision int8 --page-size 7"}) {
    EXPECT_THAT(Output(AttendLine(FileOf(sample, "BF16"), flags)),
                HasSubstr(" on cpu, " + arithmetic + ","));
    ExpectOutputMatches(sample);
  }
}

TEST_F(Attnctl, AttendsWithAMask) {
  Problem problem = MakeProblem(DType::kF16, 16, {{5, 12}});
  problem.rules.causal = true;
  reference::AddMask(problem, 7);
  Sample sample(problem, 0);
  File file = FileOf(sample, "F16");
  file["mask"] = Stored("BOOL", {5, 7}, sample.masks);
  for (const char* flags : {"--causal", "--causal --page-size 4"}) {
    Output(AttendLine(file, flags));
    ExpectOutputMatches(sample);
  }
}

TEST_F(Attnctl, AttendsWithListsAndABias) {
  Problem problem = MakeProblem(DType::kBF16, 16, {{5, 12}}, 4, 2);
  problem.lists = KeyLists{.entries = 3, .block = 2, .heads = 2};
  reference::AddBias(problem, DType::kF32);
  Sample sample(problem, 0);
  File file = FileOf(sample, "BF16");
  file["indices"] =
      Stored<int64_t>("I64", {5, 2, 3}, {sample.indices.begin(), sample.indices.end()});
  file["bias"] = Stored("F32", {4, 5, 12}, sample.bias);
  for (const char* flags : {"--index-block 2", "--index-block 2 --page-size 4"}) {
    Output(AttendLine(file, flags));
    ExpectOutputMatches(sample);
  }
}

TEST_F(Attnctl, ReadsListsAndABiasAsPyTorchSavesThem) {
  // Batch 2, heads 2, 2 tokens. With q = 0, out is the mean of the values that can be seen.
  const StoredTensor zeros = Stored("F32", {2, 2, 2, 1}, std::vector<float>(8));
  const StoredTensor v = Stored<float>("F32", {2, 2, 2, 1}, {0, 2, 10, 12, 20, 22, 30, 32});
  const auto line = [&](const char* name, const StoredTensor& tensor) {
    return AttendLine({{"q", zeros}, {"k", zeros}, {"v", v}, {name, tensor}});
  };
  const auto expect = [&](const std::string& command, const std::vector<float>& values) {
    Output(command);
    EXPECT_THAT(client::ToFloats(cli::ToMessage("out", cli::SafetensorsReader(out_).Take("out"))),
                testing::Pointwise(testing::FloatEq(), values));
  };
  expect(line("indices", Stored<int64_t>("I64", {2, 2, 1}, {1, 0, -1, 1})),
         {2, 0, 12, 10, 0, 22, 0, 32});
  expect(line("indices", Stored<int32_t>("I32", {2, 2, 2, 1}, {1, 1, 0, 1, 0, 0, 1, 0})),
         {2, 2, 10, 12, 20, 20, 32, 30});
  expect(line("bias", Stored<double>("F64", {2, 2}, {0, -HUGE_VAL, 1, 1})),
         {0, 1, 10, 11, 20, 21, 30, 31});
  constexpr uint16_t kHidden = 0xfc00;  // -inf
  expect(line("bias", Stored<uint16_t>("F16", {2, 1, 1, 2}, {kHidden, 0, 0, kHidden})),
         {2, 2, 12, 12, 20, 20, 30, 30});
  ExpectFailure(line("indices", Stored<int64_t>("I64", {2, 2, 1}, {0, 0, 0, int64_t{1} << 32})),
                "indices has 4294967296");
  ExpectFailure(line("indices", Stored<int32_t>("I32", {2, 2, 1}, {0, 0, 2, 0})), "has 2,");
  ExpectFailure(line("indices", Stored<int32_t>("I32", {2, 1}, {0, 0})), "must be [2, 2, n]");
  ExpectFailure(line("indices", zeros), "indices is F32");
  ExpectFailure(line("bias", Stored<uint8_t>("BOOL", {1, 2}, {1, 1})), "bias is BOOL");
  ExpectFailure(line("bias", Stored("F32", {3, 1, 1}, std::vector<float>(3))), "broadcast to");
}

TEST_F(Attnctl, AttendsEmptyAndLargeBatchesThroughAPool) {
  for (const Lengths& lengths :
       {Lengths{{0, 0}}, Lengths{{4, 0}}, Lengths{{0, 4}}, Lengths(2500, {1, 2}),
        Lengths{{34, 1}, {3, 9000}, {5000, 2}, {0, 5000}}}) {
    Problem problem = MakeProblem(DType::kF32, 64, lengths);
    problem.rules.causal = true;
    Sample sample(problem, 0);
    std::vector<int32_t> queries = {0};
    std::vector<int32_t> keys = {0};
    for (const auto& [its_queries, its_keys] : lengths) {
      queries.push_back(queries.back() + its_queries);
      keys.push_back(keys.back() + its_keys);
    }
    File file = FileOf(sample, "F32");
    file["cu_seqlens_q"] = Stored("I32", {std::ssize(queries)}, queries);
    file["cu_seqlens_k"] = Stored("I32", {std::ssize(keys)}, keys);
    Output(AttendLine(file, "--causal --page-size 3"));
    ExpectOutputMatches(sample);
  }
  EXPECT_TRUE(Eventually(
      [&] { return json::parse(Output("status --json"))["devices"][0]["pool_bytes"] == 0; }));
}

TEST_F(Attnctl, ScalesEachHeadOfAQuantizedPool) {
  // With q = 0, out is the mean of the stored v. The key before the window is not seen.
  const StoredTensor q = Stored("F32", {1, 3, 1}, std::vector<float>(3));
  const StoredTensor k = Stored("F32", {3, 3, 1}, std::vector<float>(9, 1e6F));
  const StoredTensor v =
      Stored<float>("F32", {3, 3, 1}, {NAN, INFINITY, 0, 1e-6F, -1e6F, 0, 0.3e-6F, -0.3e6F, 0});
  for (const auto& [type, mean] :
       {std::pair{"fp8", (448 + 128) / 896.0F}, {"int8", (127 + 38) / 254.0F}}) {
    Output(AttendLine({{"q", q}, {"k", k}, {"v", v}},
                      std::string("--window-left 1 --kv-dtype ") + type));
    const std::vector<float> out = client::ToFloats(
        client::MakeTensor(v1::DATA_TYPE_F32, {}, cli::SafetensorsReader(out_).Take("out").data));
    EXPECT_THAT(out, testing::ElementsAre(testing::FloatNear(mean * 1e-6F, 1e-11F),
                                          testing::FloatNear(mean * -1e6F, 10), 0));
  }
}

TEST_F(Attnctl, AnswersInPyTorchsLayout) {
  // Batch 2, heads 2, 3 tokens. With q = 0, causal attention gives the running mean of v.
  const StoredTensor zeros = Stored("F32", {2, 2, 3, 1}, std::vector<float>(12));
  const StoredTensor v =
      Stored<float>("F32", {2, 2, 3, 1}, {0, 2, 4, 10, 12, 14, 20, 22, 24, 30, 32, 34});
  Output(AttendLine({{"q", zeros}, {"k", zeros}, {"v", v}}, "--causal"));
  cli::SafetensorsReader file(out_);
  const StoredTensor out = file.Take("out");
  EXPECT_EQ(out.shape, v.shape);
  EXPECT_EQ(file.Take("lse").shape, (std::vector<int64_t>{2, 2, 3}));
  std::vector<float> values(12);
  std::memcpy(values.data(), out.data.data(), out.data.size());
  EXPECT_THAT(values, testing::Pointwise(testing::FloatEq(),
                                         {0, 1, 2, 10, 11, 12, 20, 21, 22, 30, 31, 32}));
}

TEST_F(Attnctl, NamesWhatIsWrongWithAFile) {
  const File good = FileOf(Sample(MakeProblem(DType::kF32, 4, {{3, 3}}), 0), "F32");
  const auto with = [&](File changes) {
    changes.insert(good.begin(), good.end());
    return AttendLine(changes);
  };
  const StoredTensor bounds = Stored<int32_t>("I32", {3}, {0, 1, 3});
  ExpectFailure(AttendLine({{"q", good.at("q")}}), "no tensor named k");
  ExpectFailure(with({{"q", Stored<double>("F64", {1, 1, 1}, {0})}}), "q is F64");
  ExpectFailure(with({{"k", Stored<float>("F32", {1}, {0})}}), "k is F32 [1]");
  ExpectFailure(with({{"v", Stored<float>("F32", {9, 1, 1}, {0})}}), "v has 4 bytes");
  ExpectFailure(with({{"q", Stored<float>("F32", {1, 1, 1, 1}, {0})}}), "k is F32 [3, 1, 4]");
  ExpectFailure(with({{"cu_seqlens_q", bounds}}), "no tensor named cu_seqlens_k");
  ExpectFailure(
      with({{"cu_seqlens_q", bounds}, {"cu_seqlens_k", Stored<int32_t>("I32", {3}, {0, 4, 3})}}),
      "cu_seqlens_k falls from 4 to 3");
  ExpectFailure(with({{"mask", Stored<float>("F32", {1, 1}, {0})}}), "must be BOOL");
  ExpectFailure(AttendLine(good, "--window-left -1"),
                "INVALID_ARGUMENT: options.window_left is -1");

  const std::string line = AttendLine(good);
  const std::string bytes = ReadFile(in_);
  ExpectFailure("attend " + in_ + " -o " + out_ + "/absent/x", "cannot write");
  for (const size_t size : {size_t{0}, size_t{20}, bytes.size() - 1}) {
    files_.Write("in.safetensors", bytes.substr(0, size));
    ExpectFailure(line, "cut short");
  }
  std::filesystem::remove(in_);
  ExpectFailure(line, "No such file");
  EXPECT_TRUE(std::filesystem::is_empty(files_.path()));
}

TEST_F(Attnctl, ShowsStatus) {
  EXPECT_THAT(Output("status"),
              testing::AllOf(HasSubstr("kernel cpu-portable"), HasSubstr("pools hold 0 B of"),
                             HasSubstr("projection kernel cpu-"), HasSubstr("weights hold 0 B of"),
                             HasSubstr("regions, GPU off")));
  const json device = json::parse(Output("status --json")).at("devices").at(0);
  EXPECT_EQ(device.at("name"), "cpu");
#ifdef __x86_64__
  EXPECT_EQ(device.at("caveat"), "");
#endif
  const std::string reason = device.at("l2_model_reason");
  EXPECT_THAT(Output("status"), HasSubstr(reason.empty() ? "L2 traffic is counted by the hardware"
                                                         : "L2 traffic is modelled: " + reason));
  EXPECT_EQ(device.at("projection_kernels").at(0).at("enabled"), true);
}

TEST_F(Attnctl, ShowsAndComparesPlans) {
  const std::string line =
      "plan --topology h100 --heads 128 --seq 8K --head-dim 128 --json --mapping ";
  EXPECT_LT(json::parse(Output(line + "block-first"))["modelled_l2_hit_rate"], 0.1);
  EXPECT_GT(json::parse(Output(line + "head-first"))["modelled_l2_hit_rate"], 0.9);
  EXPECT_THAT(
      Output("plan --topology mi300x --heads 32 --seq 1024 --head-dim 64 --mapping block-first"),
      testing::AllOf(HasSubstr("XCD 7"), HasSubstr("7-31 by 8"), HasSubstr("swizzled-head-first")));
  EXPECT_EQ(json::parse(Output("plan --heads 2 --seq 9 --head-dim 8 --json"))["device"], "cpu");
}

TEST_F(Attnctl, TimesAPrefill) {
  const json result = json::parse(
      Output("bench prefill --batch 2 --heads 4 --kv-heads 2 --seq 100 --head-dim 32 --causal "
             "--dtype f32 --kernel cpu-portable --json"));
  EXPECT_EQ(result["kernel"], "cpu-portable");
  EXPECT_GT(result["kernel_us"], 0);
  EXPECT_GT(result["round_trip_us"], result["kernel_us"]);
}

TEST_F(Attnctl, TimesAPrefillInThePermittedArithmetic) {
  const std::string line = "bench prefill --heads 2 --seq 100 --head-dim 64 --repeats 1 --json";
  EXPECT_EQ(json::parse(Output(line)).at("precision"), "exact");
  EXPECT_EQ(json::parse(Output(line + " --precision int8")).at("precision"), ArithmeticForInt8());
  ExpectFailure(line + " --precision int4", "--precision");
}

// With one key, out is its value.
TEST(SpotCheck, AllowsACoarseErrorOnlyWhereThatWasPermittedAndRan) {
  const v1::Tensor one = Column({1});
  const auto find = [&](int64_t, int64_t) { return cli::SpotCheck::Token{one, one, 0}; };
  std::mt19937_64 random(0);
  cli::SpotCheck check({.heads = 1, .kv_heads = 1, .seq = 1, .head_dim = 1}, one, find, random);
  EXPECT_THROW(check.Verify(Column({1.03F})), cli::Failure);
  check.Follow(v1::PRECISION_INT8, v1::PRECISION_INT8);
  EXPECT_NEAR(check.Verify(Column({1.03F})), 0.03, 1e-6);
  EXPECT_THROW(check.Verify(Column({1.05F})), cli::Failure);
  check.Follow(v1::PRECISION_FP8, v1::PRECISION_FP8);
  EXPECT_NEAR(check.Verify(Column({1.05F})), 0.05, 1e-6);
  EXPECT_THROW(check.Verify(Column({1.08F})), cli::Failure);
  check.Follow(v1::PRECISION_INT8, v1::PRECISION_EXACT);
  EXPECT_THROW(check.Verify(Column({1.03F})), cli::Failure);
  check.Follow(v1::PRECISION_EXACT, v1::PRECISION_INT8);
  EXPECT_THROW(check.Verify(Column({1.03F})), cli::Failure);
}

TEST_F(Attnctl, TimesDecodeSteps) {
  const std::string line =
      "bench decode --batch 3 --heads 4 --kv-heads 2 --head-dim 64 --repeats 40 ";
  for (const char* flags :
       {"--seq 1", "--seq 3000 --transport host-region", "--seq 99 --dtype f32 --page-size 1",
        "--seq 8 --queries 8 --causal --kv-dtype fp8 --mapping head-first",
        "--seq 99 --kv-dtype fp8 --fixed-scales",
        "--seq 99 --queries 3 --page-size 7 --kv-dtype int8 --dtype f16 --poll-us 0"}) {
    const json result = json::parse(Output(line + flags + " --json"));
    EXPECT_THAT(result["kernel"].get<std::string>(), testing::EndsWith("-decode"));
    EXPECT_GT(result["kernel_us"], 0);
    EXPECT_GT(result["round_trip_us"], result["kernel_us"]);
    EXPECT_GE(result["round_trip_p99_us"], result["round_trip_us"]);
    EXPECT_LT(result["relative_error"], 6e-3);
  }
  EXPECT_THAT(Output(line + "--seq 9 --kernel cpu-portable"), HasSubstr("cpu-portable on cpu"));
  EXPECT_THAT(Output(line + "--seq 9 --kv-dtype int8"), HasSubstr("int8, scaled by token,"));
  ExpectFailure(line + "--seq 9 --fixed-scales", "needs --kv-dtype");
  ExpectFailure(line + "--seq 1M", "--max-pool-bytes");
  ExpectFailure(line + "--seq 2 --queries 3", "--queries is 3");
  ExpectFailure(line + "--seq 9 --queries 0", "--queries");
  ExpectFailure(line + "--seq 9 --page-size 0", "--page-size");
  ExpectFailure(line + "--seq 9 --kv-dtype f16", "--kv-dtype is f16");
  ExpectFailure(line + "--seq 9 --device tpu", "--device is tpu");
  ExpectFailure(line + "--seq 9 --transport gpu-region", "not a GPU");
}

// attnctl checks each result against float64, with the later keys hidden if it is causal.
TEST_F(Attnctl, TimesStepsOfAnyNumberOfQueries) {
  const std::string line = "bench decode --batch 2 --heads 4 --kv-heads 2 --head-dim 64 --json ";
  for (const auto& [flags, queries, pairs] :
       {std::tuple{"--seq 9 --queries 9", 9, 81},
        {"--seq 9 --queries 9 --causal", 9, 45},
        {"--seq 100 --queries 20 --causal --transport host-region", 20, 1810},
        {"--seq 100 --queries 20 --causal --transport channel --kv-dtype fp8", 20, 1810},
        {"--seq 1K --queries 1K --causal", 1024, 524'800}}) {
    const json result = json::parse(Output(line + flags + " --repeats 2"));
    EXPECT_EQ(result["queries"], queries);
    EXPECT_LT(result["relative_error"], 6e-3);
    const double flops = result["tflops"].get<double>() * result["kernel_us"].get<double>() * 1e6;
    EXPECT_NEAR(flops / (4 * 2 * 4 * 64), pairs, 0.5) << flags;
  }
  ExpectFailure(line + "--seq 1K --queries 1025", "--queries is 1025");
}

constexpr const char* kSmallLoad =
    "bench serve --heads 2 --kv-heads 1 --head-dim 32 --seq 20 --tokens 4 --clients 3 ";

TEST_F(Attnctl, ServesManyClientsThatCancel) {
  const json result =
      json::parse(Output(absl::StrCat(kSmallLoad, "--seconds 1.5 --check 1 --cancel 0.3 --json")));
  EXPECT_GT(result.at("prefill").at("p50_us"), 0);
  EXPECT_GE(result.at("decode").at("p99_us"), result.at("decode").at("p50_us"));
  EXPECT_GT(result.at("cancelled"), 0);
  EXPECT_EQ(result.at("checked"), result.at("calls"));
  EXPECT_EQ(result.at("wrong"), 0);
  EXPECT_EQ(result.at("errors"), json::object());
  EXPECT_EQ(result.at("leaked_pages"), 0);
}

TEST_F(Attnctl, CountsTheCallsOfALoadThatAreRefusedOrUnsent) {
  Process process =
      Start("bench serve --clients 1 --batch 1 --seq 1K --seconds 1 --rate 1e5 --json");
  EXPECT_EQ(process.Wait(), 1);
  EXPECT_THAT(process.err(), HasSubstr("RESOURCE_EXHAUSTED"));
  const json result = json::parse(process.out());
  EXPECT_GT(result.at("errors").at("RESOURCE_EXHAUSTED"), 0);
  EXPECT_GT(result.at("unsent"), 0);
  ExpectFailure("bench serve --cancel 2", "--cancel");
  ExpectFailure("bench serve --tokens 1K --kv-heads 3", "does not divide");
}

TEST_F(Attnctl, EndsALoadWhoseReadersStall) {
  Process process = Start(absl::StrCat(kSmallLoad, "--seconds 1 --stall 1"));
  EXPECT_EQ(process.Wait(), 1);
  EXPECT_THAT(process.out(), HasSubstr("3 stalled"));
  EXPECT_THAT(process.err(), HasSubstr("no call was answered"));
}

TEST_F(Attnctl, ProjectsAFileLargerThanAMessage) {
  for (const auto& [dtype, tolerance] : {std::pair{v1::DATA_TYPE_F32, 1e-5},
                                         {v1::DATA_TYPE_F16, 5e-4},
                                         {v1::DATA_TYPE_BF16, 4e-3}}) {
    const v1::ProjectRequest request = RandomProjection(6, 700, 900, dtype);
    v1::ProjectRequest taken = request;
    File file = {{"x", cli::FromMessage(*taken.mutable_x())},
                 {"weight", cli::FromMessage(*taken.mutable_inline_weight())},
                 {"bias", cli::FromMessage(*taken.mutable_bias())}};
    file["x"].shape = {2, 3, 700};
    Output(Line("project", file, "--stationary weight --batch-invariant"));
    const v1::Tensor y = cli::ToMessage("y", cli::SafetensorsReader(out_).Take("y"));
    EXPECT_THAT(y.shape(), testing::ElementsAre(2, 3, 900));
    EXPECT_LT(ErrorOf(y, request), tolerance);
  }
}

TEST_F(Attnctl, NamesWhatIsWrongWithAProjection) {
  const StoredTensor row = Stored<float>("F32", {1, 2}, {1, 2});
  const StoredTensor one = Stored<float>("F32", {1}, {1});
  EXPECT_THAT(Output(Line("project", {{"x", row}, {"weight", row}, {"bais", one}})),
              testing::EndsWith(": bais\n"));
  EXPECT_EQ(cli::SafetensorsReader(out_).Take("y").data, Stored<float>("F32", {}, {5}).data);
  ExpectFailure(Line("project", {{"x", row}}), "no tensor named weight");
  ExpectFailure(Line("project", {{"x", row}, {"weight", one}}), "weight is F32 [1]");
  ExpectFailure(Line("project", {{"x", one}, {"weight", row}}), "must be F32 [..., 2]");
  ExpectFailure(Line("project", {{"x", row}, {"weight", row}, {"bias", row}}),
                "bias is F32 [1, 2]");
  ExpectFailure("plan project --tokens 1 --in 1", "--out");
  ExpectFailure("plan project --tokens 0 --in 1 --out 1", "--tokens");
  ExpectFailure("plan project --tokens 1 --in 1 --out 1 --heads 4", "--heads");
  ExpectFailure("plan --dtype f32 project --tokens 1 --in 1 --out 1", "--dtype");
  ExpectFailure("bench project --tokens 1 --in 1 --out 1 --kernel best", "best");
  ExpectFailure("bench project --tokens 1 --in 16M --out 16M", "this machine has");
}

TEST_F(Attnctl, ShowsAProjectionsPlanAndTraffic) {
  const std::string line = "plan project --in 768 --out 768 --tokens ";
  EXPECT_EQ(json::parse(Output(line + "767 --json")).at("stationary"), "input");
  EXPECT_EQ(json::parse(Output(line + "768 --json")).at("stationary"), "weight");
  EXPECT_THAT(Output(line + "2K --stationary input --topology mi300x --dtype f32"),
              testing::AllOf(HasSubstr("Plan: input-stationary"), HasSubstr("XCD 7")));
  const json traffic =
      json::parse(Output(line + "512 --topology h100 --tile 16 --cache-bytes 0 --json"))
          .at("modelled_traffic");
  EXPECT_EQ(traffic.at("no_reuse").at("bytes"), 2.0 * 3 * 512 * 768 * 768);
  EXPECT_NEAR(traffic.at("no_reuse").at("saved_by_adaptive"), 0.978, 1e-3);
}

TEST_F(Attnctl, TimesAProjection) {
  const std::string line = "bench project --in 100 --out 300 --repeats 3 --tokens ";
  for (const char* flags : {"1", "1000 --dtype f32", "9 --dtype f16 --transport host-region"}) {
    const json result = json::parse(Output(line + flags + " --stationary weight --json"));
    EXPECT_THAT(result.at("kernel").get<std::string>(), testing::Not(testing::IsEmpty()));
    EXPECT_EQ(result.at("stationary"), "weight");
    EXPECT_GT(result.at("kernel_us"), 0);
    EXPECT_GT(result.at("round_trip_us"), result.at("kernel_us"));
  }
  EXPECT_THAT(Output(line + "5"), HasSubstr("input-stationary"));
  EXPECT_EQ(json::parse(Output("status --json"))["devices"][0]["weight_bytes"], 0);
}

TEST_F(Attnctl, NamesWhatIsWrongWithACommand) {
  ExpectFailure("", "subcommand");
  ExpectFailure("stauts", "did not expect stauts");
  ExpectFailure("--timeout nan status", "\"nan\" is not a number");
  ExpectFailure("attend in -o out --scale 1e-60", "too small");
  EXPECT_THAT(Output("plan --heads 010 --seq 010 --head-dim 8"),
              HasSubstr("10/10 heads, 10 tokens"));
  ExpectFailure("plan --heads 4 --seq 8", "--head-dim");
  ExpectFailure("plan --heads 4 --kv-heads 3 --seq 8 --head-dim 8", "does not divide");
  ExpectFailure("plan --heads 4 --seq 8 --head-dim 8 --mapping best", "swizzled-head-first");
  ExpectFailure("bench prefill --batch 65536 --heads 4096 --seq 1M --head-dim 512",
                "this machine has");
  server_.Signal(SIGKILL);
  server_.Wait();
  ExpectFailure("status", "attnd at " + server_.address() + " is unavailable");
}

}  // namespace
}  // namespace attnd::test
