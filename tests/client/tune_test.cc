// `attnctl tune`, and the server that loads what it wrote.
#include <set>

#include <gmock/gmock.h>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "tests/client/fixture.h"

namespace attnd::test {
namespace {

using testing::HasSubstr;
using testing::Not;

class Tuning : public testing::Test {
 protected:
  static int Tune(const ServerProcess& server, const std::string& line, std::string& output) {
    Process process("attnctl", absl::StrSplit("tune " + line, ' '),
                    {"ATTND_SERVER=" + server.address()});
    const int status = process.Wait();
    output = process.out() + process.err();
    return status;
  }

  // A file in the format of version 1, which moves one class to the slowest kernel.
  std::string SlowFile() const {
    const v1::Device device = ValueOf(plain_.client.GetStatus()).devices(0);
    int64_t workers = 0;
    for (const v1::CacheDomain& domain : device.topology().domains()) workers += domain.workers();
    return absl::StrCat(R"({"version": "1", "classes": [{"device_model": ")", device.model(),
                        R"(", "workers": )", workers, R"(,
        "shape_class": "decode f32/f32 d=16/16 heads~1 rows~4 keys~1024",
        "setting": {"kernel": "cpu-portable", "tile_rows": 3, "split_keys": 0,
                    "mapping": "MAPPING_BLOCK_FIRST"}}]})");
  }

  static std::string KernelOf(const Service& service, int32_t keys, bool invariant = false) {
    Sample sample(MakeProblem(DType::kF32, 16, {{1, keys}}, 4, 1), 1);
    sample.problem.batch_invariant = invariant;
    const v1::AttendResponse response = ValueOf(service.client.Attend(ToRequest(sample)));
    EXPECT_OK(CompareOutputs(response.out(), response.lse(), sample));
    return response.execution().kernel();
  }

  TempDir files_;
  Service plain_;
};

TEST_F(Tuning, WritesAFileThatTheServerLoads) {
  const std::string path = files_.path() / "tuning.json";
  const std::string shape = " --heads 4 --kv-heads 2 --head-dim 16 -o " + path;
  std::string output;
  ASSERT_EQ(Tune(plain_.server, "--seq 300 --causal" + shape, output), 0) << output;
  EXPECT_THAT(output, HasSubstr("[ 3/3] decode bf16/bf16 d=16/16"));
  // Two classes are new, and the contiguous prefill is tuned again.
  ASSERT_EQ(Tune(plain_.server, "--seq 300 --causal --kv-dtype int8" + shape, output), 0) << output;

  // The first release's server knows these keys, and refuses any other.
  std::set<std::string> keys;
  const std::vector<std::string> pieces = absl::StrSplit(ReadFile(path), '"');
  for (size_t i = 1; i < pieces.size(); ++i) {
    if (pieces[i].starts_with(':')) keys.insert(pieces[i - 1]);
  }
  EXPECT_THAT(keys, testing::UnorderedElementsAre("version", "classes", "device_model", "workers",
                                                  "shape_class", "setting", "kernel", "tile_rows",
                                                  "split_keys", "mapping", "stationary"));

  const Service tuned({"--tuning", path});
  EXPECT_EQ(ValueOf(tuned.client.GetStatus()).devices(0).tuned_classes(), 5);
  EXPECT_THAT(tuned.server.err(), Not(HasSubstr("--tuning")));
  Sample sample(MakeProblem(DType::kBF16, 16, {{300, 300}}, 4, 2), 1);
  sample.problem.rules.causal = true;
  EXPECT_OK(AttendAndCompare(tuned.client, sample));

  const std::string notes = files_.Write("notes.txt", "mine");
  EXPECT_EQ(Tune(plain_.server, "-o " + notes, output), 1);
  EXPECT_EQ(ReadFile(notes), "mine");
}

TEST_F(Tuning, AddsAClassOfProjectionsForEachPowerOfTwo) {
  const std::string path = files_.Write("tuning.json", SlowFile());
  std::string output;
  ASSERT_EQ(Tune(plain_.server, "project --in 24 --out 40 --dtype f32 -o " + path, output), 0)
      << output;
  EXPECT_THAT(output, HasSubstr("[ 9/9] project f32 in=24 out=40 tokens<=256"));
  const Service tuned({"--tuning", path});
  EXPECT_EQ(ValueOf(tuned.client.GetStatus()).devices(0).tuned_classes(), 10);
  const v1::ProjectRequest request = RandomProjection(100, 24, 40);
  EXPECT_LT(ErrorOf(ValueOf(tuned.client.Project(request)).y(), request), 1e-5);
}

TEST_F(Tuning, GoesOnPastAClassThatIsTooLargeForTheServer) {
  const Service small({"--max-queue-bytes", "6MiB"});  // Any class takes 5 MiB.
  const std::string shape = "--heads 1 --head-dim 16 -o " + (files_.path() / "a.json").string();
  std::string output;
  ASSERT_EQ(Tune(small.server, shape, output), 0) << output;
  EXPECT_THAT(output, testing::ContainsRegex("7/10] skipped: [^\n]*--max-queue-bytes"));
  EXPECT_THAT(output, HasSubstr("[ 8/10] decode"));
  EXPECT_EQ(Tune(small.server, shape + " --seq 16K", output), 1) << output;
}

TEST_F(Tuning, AppliesToItsClassAlone) {
  const std::string saved = "\xEF\xBB\xBF" + absl::StrReplaceAll(SlowFile(), {{"\n", " \r\n"}});
  const Service tuned({"--tuning", files_.Write("tuning.json", saved)});
  const std::string usual = KernelOf(plain_, 1000);
  EXPECT_NE(usual, "cpu-portable");
  EXPECT_EQ(KernelOf(tuned, 1000), "cpu-portable");
  EXPECT_EQ(KernelOf(tuned, 100), usual);
  EXPECT_EQ(KernelOf(tuned, 1000, true), usual);
}

TEST_F(Tuning, ABadFileLeavesTheDefaults) {
  const std::string good = SlowFile();
  const auto with = [&](const char* from, const char* to) {
    return absl::StrReplaceAll(good, {{from, to}});
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "No such file"},
      {good.substr(0, good.size() / 2), "not a tuning file"},
      {with(R"("1")", "2"), "version is 2"},
      {with(R"("tile_rows": 3)", R"("tile_rows": 0)"), "classes[0].setting.tile_rows is 0"},
      {with(R"(model": ")", R"(model": "another )"), "has nothing for cpu"},
      {with("cpu-portable", "other"), "names kernel other"}};
  for (const auto& [text, warning] : cases) {
    const Service server(
        {"--tuning", text.empty() ? "missing.json" : files_.Write("tuning.json", text)});
    EXPECT_THAT(server.server.err(), HasSubstr(warning));
    EXPECT_EQ(KernelOf(server, 1000), KernelOf(plain_, 1000));
  }
}

TEST_F(Tuning, RefusesWhatItCannotTime) {
  const auto refusal = [&](const std::function<void(v1::TuneRequest&)>& change) {
    v1::TuneRequest request;
    *request.mutable_batch() = cli::ExplainRequestFor(
        {.batch = 2, .heads = 1, .kv_heads = 1, .seq = 20, .head_dim = 8}, {});
    change(request);
    return plain_.client.Tune(request).status().ToString();
  };
  EXPECT_EQ(refusal([](auto&) {}), "OK");
  EXPECT_THAT(refusal([](auto& r) { r.clear_batch(); }), HasSubstr("INVALID_ARGUMENT"));
  EXPECT_THAT(refusal([](auto& r) { r.set_page_size(-1); }), HasSubstr("page_size is -1"));
  EXPECT_THAT(refusal([](auto& r) { r.set_kv_dtype(v1::DATA_TYPE_FP8); }), HasSubstr("kv_dtype"));
  EXPECT_THAT(refusal([](auto& r) { r.mutable_batch()->set_topology("h100"); }),
              HasSubstr("topology"));
  EXPECT_THAT(refusal([](auto& r) { r.mutable_batch()->mutable_sequences(1)->set_queries(1); }),
              HasSubstr("batch.sequences[1]"));
  EXPECT_THAT(refusal([](auto& r) { r.mutable_batch()->mutable_sequences(1)->set_keys(1 << 29); }),
              HasSubstr("--max-queue-bytes"));
}

}  // namespace
}  // namespace attnd::test
