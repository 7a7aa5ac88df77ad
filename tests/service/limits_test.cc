// A call at a limit is served, and one past it is told the limit and its option.
#include <list>

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/generic/generic_stub.h>
#include <sys/resource.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_replace.h"
#include "tests/rig/memfds.h"
#include "tests/rig/rig.h"

namespace attnd::test {
namespace {

constexpr const char* kPagesOfFour = "layers: 0 page_size: 4 pages: 4";

auto Exhausts(const char* words) { return Fails(Code::kResourceExhausted, words); }

v1::Tensor Zeros(const std::vector<int64_t>& shape) {
  auto tensor = FromText<v1::Tensor>("dtype: DATA_TYPE_F32");
  size_t bytes = sizeof(float);
  for (const int64_t size : shape) {
    tensor.add_shape(size);
    bytes *= size;
  }
  tensor.mutable_data()->resize(bytes);
  return tensor;
}

absl::Status Outcome(const Caller& caller, const std::string& method, const Message& request) {
  return caller.Send(method, request.SerializeAsString()).status();
}

TEST(Limits, StatusHasEveryOne) {
  const v1::Limits limits = Rig().GetStatus().limits();
  for (int i = 0; i < v1::Limits::descriptor()->field_count(); ++i) {
    const auto* field = v1::Limits::descriptor()->field(i);
    EXPECT_GT(v1::Limits::GetReflection()->GetInt64(limits, field), 0) << field->name();
  }
}

TEST(Limits, OfAMessage) {
  constexpr int kMost = 1 << 20;
  const Rig rig({.engine = {.memory = {.message_bytes = kMost}}});
  v1::UploadChunkRequest chunk;
  chunk.mutable_data()->resize(kMost - 4);
  ASSERT_EQ(chunk.ByteSizeLong(), kMost);
  EXPECT_THAT(Outcome(rig, "UploadChunk", chunk), Fails(Code::kNotFound, "cache lost"));
  chunk.mutable_data()->push_back(0);
  for (const char* method : {"UploadChunk", "GetStatus", "StepStream"}) {
    EXPECT_THAT(Outcome(rig, method, chunk),
                Exhausts("the request has 1048577 bytes, but --max-message-bytes is 1048576"));
  }
  v1::AttendRequest wide;
  *wide.mutable_q() = Zeros({1024, 1, 1});
  *wide.mutable_k() = Zeros({1, 1, 1});
  *wide.mutable_v() = Zeros({1, 1, 512});
  EXPECT_THAT(Outcome(rig, "Attend", wide), Exhausts("--max-message-bytes is 1048576"));
}

TEST(Limits, OfAnIntegratedGpuAreTheHosts) {
  const auto limit_of = [](const std::function<void(DeviceInfo&)>& describe) {
    return Rig({.others = {describe}}).GetStatus().devices(1).max_pool_bytes();
  };
  const auto gpu = [](bool integrated) {
    return [integrated](DeviceInfo& device) {
      device.name = "cuda:9";
      device.uuid = std::string(32, '1');
      device.memory_bytes = int64_t{10} << 40;
      device.integrated = integrated;
    };
  };
  EXPECT_EQ(limit_of(gpu(false)), int64_t{9} << 40);
  EXPECT_EQ(limit_of(gpu(true)), limit_of([](DeviceInfo& device) { device.name = "cpu:1"; }));
}

TEST(Limits, OfSequencesInABatch) {
  const Rig rig({.rpc = {.limits = {.sequences = 2}}});
  const std::string empty = "dtype: DATA_TYPE_F32 shape: [0, 1, 4]";
  const std::string shape = "dtype: DATA_TYPE_F32 q_heads: 1 kv_heads: 1 key_dim: 4 value_dim: 4 ";
  const uint64_t pool = rig.CreatePool(rig.lease, RampPool("CALLER", kPagesOfFour));
  for (const auto& [method, request] :
       Cases{{"Attend", Substitute("q { $0 } k { $0 } v { $0 } @", empty)},
             {"Step", Substitute("batch { pool: $0 @ } q { $1 }", pool, empty)},
             {"ExplainPlan", shape + "@"},
             {"Tune", "batch { " + shape + "@ }"}}) {
    const std::string one =
        method == "Tune" ? "sequences { queries: 1 keys: 1 } " : "sequences {} ";
    EXPECT_OK(rig.Try(method, absl::StrReplaceAll(request, {{"@", absl::StrCat(one, one)}})));
    EXPECT_THAT(rig.Try(method, absl::StrReplaceAll(request, {{"@", absl::StrCat(one, one, one)}})),
                Fails(Code::kInvalidArgument, "sequences has 3 entries, but --max-sequences is 2"));
  }
}

// Only the pairs that are visible count.
TEST(Limits, OfWorkInACall) {
  const Rig rig({.rpc = {.limits = {.call_gflop = 1}}, .projects = true});
  constexpr int kTokens = 10000;
  const auto too_much = Exhausts("the call needs 1.6 GFLOP, but --max-call-gflop is 1");
  v1::AttendRequest attend;
  *attend.mutable_q() = *attend.mutable_k() = *attend.mutable_v() = Zeros({kTokens, 1, kRampDim});
  EXPECT_THAT(Outcome(rig, "Attend", attend), too_much);
  MergeText("options { chunk: 16 }", attend);
  EXPECT_OK(Outcome(rig, "Attend", attend));

  const std::string group = "layers: 0 page_size: 100 pages: 100 ";
  const auto step_in = [&](const std::string& spec) {
    const uint64_t pool = rig.CreatePool(rig.lease, RampPool("SERVER", spec));
    return FromText<v1::StepRequest>(
        Substitute("batch { pool: $0 sequences { sequence: $1 queries: $2 } } order { number: 1 }",
                   pool, rig.CreateSequence(rig.lease, pool), kTokens));
  };
  v1::StepRequest step = step_in(group);
  *step.mutable_q() = *step.mutable_k() = *step.mutable_v() = attend.q();
  EXPECT_THAT(rig.OpenStream().Step(step).status(), too_much);
  *step.mutable_batch() = step_in(group + "window_left: 15").batch();
  EXPECT_OK(rig.Step(step).status());

  // Its attention alone is 0.8 GFLOP.
  v1::StepRequest fused = step_in(group);
  const auto weight = [&](int outputs, int inputs) {
    return rig.Upload(rig.lease,
                      Substitute("dtype: DATA_TYPE_F32 shape: [$0, $1]", outputs, inputs),
                      Zeros({outputs, inputs}).data());
  };
  MergeText(Substitute("options { causal: true } fused { qkv_weight: $0 out_weight: $1 }",
                       weight(12, 4), weight(4000, 4)),
            fused);
  *fused.mutable_fused()->mutable_hidden() = Zeros({kTokens, 4});
  EXPECT_THAT(rig.Step(fused).status(), Exhausts("needs 1.12104 GFLOP"));

  v1::ProjectRequest project;
  *project.mutable_x() = *project.mutable_inline_weight() = Zeros({kTokens, 8});
  EXPECT_THAT(Outcome(rig, "Project", project), too_much);
  for (const char* tune :
       {"projection { dtype: DATA_TYPE_F32 tokens: 10000 inputs: 8 outputs: 10000 }",
        "batch { dtype: DATA_TYPE_F32 q_heads: 1 kv_heads: 1 key_dim: 4 value_dim: 4 "
        "sequences { queries: 10000 keys: 10000 } }"}) {
    EXPECT_THAT(rig.Try("Tune", tune), too_much);
  }
}

TEST(Limits, OfHandles) {
  const Rig rig(
      {.engine = {.handles = {.leases = 2, .pools = 1, .sequences = 3, .weights = 4, .regions = 5}},
       .rpc = {.gpu_regions = true},
       .before_start = [](DeviceInfo& device, DeviceControls&) { device.name = "cpu"; }});
  const std::string spec = RampPool("SERVER", kPagesOfFour);
  // A lease that is closed gives its handles back.
  for (int round = 0; round < 2; ++round) {
    const uint64_t lease = rig.OpenLease();
    const std::string owner = Substitute("lease: $0 ", lease);
    const auto takes = [&](const char* method, const std::string& fields, int more,
                           const char* words) {
      for (int i = 0; i < more; ++i) EXPECT_OK(rig.Try(method, owner + fields));
      EXPECT_THAT(rig.Try(method, owner + fields), Exhausts(words));
    };
    EXPECT_THAT(rig.Try("OpenLease", ""), Exhausts("at most 2 leases (--max-leases)"));
    const uint64_t pool = rig.CreatePool(lease, spec);
    takes("CreatePool", "spec { " + spec + " }", 0, "at most 1 pools (--max-pools)");
    takes("CreateSequences", Substitute("pool: $0 count: 4", pool), 0,
          "at most 3 sequences (--max-live-sequences): 0 are in use, and the call needs 4");
    takes("ForkSequences", Substitute("parents: $0", rig.CreateSequence(lease, pool)), 2,
          "--max-live-sequences");
    EXPECT_EQ(rig.InspectPool(pool).sequences(), 3);
    takes("BeginUpload", Substitute("spec { $0 }", kScalar), 4, "4 weights (--max-weights)");
    takes("RegisterRegion",
          Substitute("size: 16 cuda { device: 'cpu' memory_handle: '$0' }", std::string(64, 'm')),
          5, "5 regions (--max-regions)");
    ASSERT_OK(rig.Try("CloseLease", owner));
  }
}

TEST(Limits, OfStepStreams) {
  const Rig rig({.rpc = {.limits = {.streams = 1}}});
  const uint64_t pool = rig.CreatePool(rig.lease, RampPool("SERVER", kPagesOfFour));
  const v1::StepRequest step = RampStep(pool, rig.CreateSequence(rig.lease, pool), 0, {7}, 1);
  StepStream first = rig.OpenStream();
  ASSERT_OK(first.Step(step).status());
  EXPECT_THAT(rig.OpenStream().Step(step).status(), Exhausts("1 streams open (--max-streams)"));
  EXPECT_EQ(rig.Metric(R"(attnd_errors_total{code="RESOURCE_EXHAUSTED",method="StepStream"})"), 1);
  EXPECT_OK(first.Close());
  EXPECT_TRUE(Eventually([&] { return rig.OpenStream().Step(step).ok(); }));
}

TEST(Limits, OfReflectionStreams) {
  using Bytes = grpc::ByteBuffer;
  struct Stream {
    grpc::ClientContext context;
    std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call;
  };
  const Rig rig;
  const std::string method = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";
  grpc::CompletionQueue queue;
  const grpc::Slice list_services(std::string("\x3a\x01*"));
  std::list<Stream> streams;
  for (bool answered = true; answered && streams.size() < 100;) {
    Stream& stream = streams.emplace_back();
    stream.call = grpc::GenericStub(rig.channel()).PrepareCall(&stream.context, method, &queue);
    stream.call->StartCall(nullptr);
    if (!AwaitOperation(queue)) break;
    stream.call->Write(Bytes(&list_services, 1), nullptr);
    if (!AwaitOperation(queue)) break;
    Bytes answer;
    stream.call->Read(&answer, nullptr);
    answered = AwaitOperation(queue);
  }
  ASSERT_LE(streams.size(), 64);
  grpc::Status status;
  streams.back().call->Finish(&status, nullptr);
  ASSERT_TRUE(AwaitOperation(queue));
  EXPECT_EQ(status.error_code(), grpc::RESOURCE_EXHAUSTED);
  EXPECT_TRUE(rig.IsServing());
  EXPECT_OK(rig.Try("GetStatus", ""));
}

TEST(Limits, OfConnections) {
  const Rig rig;
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &before), 0);
  const absl::Cleanup restore = [&] { setrlimit(RLIMIT_NOFILE, &before); };
  const rlimit few{512, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &few), 0);
  // The server has a few descriptors left, and then none.
  std::list<Caller> served;
  for (const int spare : {16, 1}) {
    std::vector<Descriptor> files;
    // gRPC closes earlier connections in the background, which can make room for one more.
    EXPECT_TRUE(Eventually([&] {
      files.clear();
      for (int file = 0; (file = dup(STDERR_FILENO)) >= 0;) files.emplace_back(file);
      files.erase(files.end() - spare, files.end());
      if (served.emplace_back(rig.address())
              .Send("GetStatus", "", {std::chrono::seconds(1)})
              .ok()) {
        return false;
      }
      served.pop_back();
      return true;
    }));
    EXPECT_OK(rig.Try("GetStatus", ""));
    files.clear();
    EXPECT_OK(served.emplace_back(rig.address()).Try("GetStatus", ""));
  }
}

// Every size is the largest that its own field takes, so only their products are too large.
TEST(Limits, SizesThatWouldOverflowAreRefused) {
  const Rig rig({.projects = true});
  const std::string lease = Substitute("lease: $0 ", rig.lease);
  const std::string batch =
      "dtype: DATA_TYPE_F32 q_heads: 4096 kv_heads: 4096 key_dim: 576 value_dim: 576 "
      "sequences { queries: 0x40000000 keys: 0x40000000 }";
  const std::string product =
      "dtype: DATA_TYPE_F32 tokens: 0x40000000 inputs: 0x1000000 outputs: 0x1000000";
  const std::string matrix = "dtype: DATA_TYPE_F32 shape: [0x1000000, 0x1000000]";
  const std::vector<std::array<std::string, 3>> cases = {
      {"Attend", "q { dtype: DATA_TYPE_F32 shape: [0x40000000, 4096, 576] }",
       "at most 1099511627776 elements"},
      {"Project", Substitute("x {} inline_weight { $0 }", matrix),
       "at most 1099511627776 elements"},
      {"BeginUpload", lease + "spec { " + matrix + " bias: true }", "--max-weight-bytes"},
      {"CreatePool",
       lease + "spec { owner: PAGE_OWNER_SERVER dtype: DATA_TYPE_F32 groups { layers: 0 kv_heads: "
               "4096 key_dim: 576 value_dim: 576 page_size: 0x40000000 pages: 0x7fffffff } }",
       "no device holds"},
      {"Step",
       Substitute("batch { pool: $0 sequences {} tables { block_table { dtype: DATA_TYPE_I64 "
                  "shape: [1, 0x40000000] slice { size: 0x200000000 } } } }",
                  rig.CreatePool(rig.lease, RampPool("CALLER", kPagesOfFour))),
       "a block table has at most 67108864"},
      {"ExplainPlan", batch, "at most 4194304"},
      {"ExplainProjection", product, "at most 4194304"},
      {"Tune", "batch { " + batch + " } page_size: 65536", "--max-queue-bytes"},
      {"Tune", "projection { " + product + " }", "--max-call-gflop"}};
  for (const auto& [method, request, words] : cases) {
    const absl::Status status = rig.Try(method, request);
    EXPECT_THAT(status, IsAnAnswerOrARefusal()) << method;
    EXPECT_THAT(std::string(status.message()), testing::HasSubstr(words)) << method;
  }
}

}  // namespace
}  // namespace attnd::test
