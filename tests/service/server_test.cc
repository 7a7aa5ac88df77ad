// The attnd binary as an operator sees it.
#include <csignal>
#include <future>

#include <gmock/gmock.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "attnd/v1/attnd.grpc.pb.h"  // For the serialisation of any message.
#include "grpc/health/v1/health.pb.h"
#include "tests/support/process.h"
#include "tests/support/samples.h"

namespace attnd::test {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;
using testing::HasSubstr;

HealthCheckResponse::ServingStatus Health(const ServerProcess& server, const std::string& service) {
  grpc::TemplatedGenericStub<HealthCheckRequest, HealthCheckResponse> stub(
      grpc::CreateChannel(server.address(), grpc::InsecureChannelCredentials()));
  HealthCheckRequest request;
  request.set_service(service);
  HealthCheckResponse response;
  grpc::ClientContext context;
  std::promise<void> done;
  stub.UnaryCall(&context, "/grpc.health.v1.Health/Check", {}, &request, &response,
                 [&](const grpc::Status&) { done.set_value(); });
  done.get_future().wait();
  return response.status();
}

v1::GetStatusResponse StatusOf(const ServerProcess& server) {
  return client::Client(server.address()).GetStatus().value();
}

TEST(Server, AnswersProbes) {
  const ServerProcess server;
  EXPECT_EQ(server.Get("/healthz").code, 200);
  EXPECT_EQ(server.Get("/readyz").code, 200);
  EXPECT_EQ(server.Get("/other").code, 404);
  EXPECT_EQ(Health(server, ""), HealthCheckResponse::SERVING);
  EXPECT_EQ(Health(server, "attnd.v1.Attnd"), HealthCheckResponse::SERVING);
  EXPECT_NE(StatusOf(server).epoch(), StatusOf(ServerProcess()).epoch());
}

TEST(Server, WithTheAmdModuleAndNoGpuLogsOneLineAndServes) {
  const auto prefix = std::filesystem::canonical("/proc/self/exe").parent_path().parent_path();
  if (!std::filesystem::exists(prefix / "lib/attnd/libattnd_hip.so")) {
    GTEST_SKIP() << "this build has no AMD module";
  }
  const ServerProcess server({}, {"HIP_VISIBLE_DEVICES=-1", "CUDA_VISIBLE_DEVICES=-1"});
  const std::vector<std::string> lines = absl::StrSplit(server.out() + server.err(), '\n');
  EXPECT_THAT(lines, testing::Contains(testing::ContainsRegex("hip |HIP|hsa|HSA|MI300X")).Times(1));
  EXPECT_THAT(lines, testing::Contains(HasSubstr(" info no hip devices: ")));
  Sample sample(MakeProblem(DType::kF16, 64, {{5, 9}}), 0);
  EXPECT_OK(AttendAndCompare(client::Client(server.address()), sample));

  Process status("attnctl", {"--server", server.address(), "status"});
  EXPECT_EQ(status.Wait(), 0);
  EXPECT_THAT(status.out(), HasSubstr("device cpu"));
  EXPECT_THAT(status.out(), HasSubstr("has not yet run on MI300X hardware"));
}

TEST(Server, TakesMoreThanGrpcsDefaultMessage) {
  const ServerProcess server;
  Sample sample(MakeProblem(DType::kBF16, 128, {{513, 513}}, 32, 32), 0);
  EXPECT_OK(AttendAndCompare(client::Client(server.address()), sample, 256));
}

TEST(Server, CountsWhatItDid) {
  const ServerProcess server({"--device=cpu", "--cpu-threads=1", "--hardware-counters=off"});
  const client::Client client(server.address());
  v1::AttendRequest request = ToRequest(Sample(MakeProblem(DType::kF32, 8, {{3, 5}}, 2, 2), 0));
  request.mutable_placement()->set_kernel("cpu-portable");
  for (int i = 0; i < 2; ++i) ASSERT_OK(client.Attend(request).status());
  ASSERT_FALSE(client.Attend({}).ok());

  const auto value = [&](const char* series) {
    return MetricValue(server.Get("/metrics").body, series);
  };
  EXPECT_EQ(value(R"(attnd_calls_total{method="Attend"})"), 3);
  EXPECT_EQ(value(R"(attnd_errors_total{code="INVALID_ARGUMENT",method="Attend"})"), 1);
  EXPECT_EQ(value(R"(attnd_errors_total{code="RESOURCE_EXHAUSTED",method="Step"})"), 0);
  EXPECT_EQ(value(R"(attnd_call_duration_seconds_count{method="Attend"})"), 3);
  EXPECT_EQ(value(R"(attnd_stage_duration_seconds_count{device="cpu",stage="kernel"})"), 2);
  EXPECT_EQ(value(R"(attnd_tokens_total{device="cpu",kind="query"})"), 6);
  EXPECT_EQ(value(R"(attnd_tokens_total{device="cpu",kind="key"})"), 10);
  EXPECT_EQ(value(R"(attnd_flops_total{device="cpu",kernel="cpu-portable"})"), 2 * 4 * 8 * 2 * 15);
  EXPECT_EQ(value(R"(attnd_received_bytes_total{method="Attend"})"), 2 * request.ByteSizeLong());
  EXPECT_GT(value(R"(attnd_sent_bytes_total{method="Attend"})"), 2 * 6 * 9 * 4);
  // Each call reads its Q, K and V once.
  EXPECT_TRUE(Eventually([&] {
    return value(R"(attnd_l2_miss_bytes_total{device="cpu",domain="0",source="model"})") ==
           2 * (3 + 5 + 5) * 2 * 8 * 4;
  }));
  EXPECT_EQ(value(R"(attnd_l2_hit_bytes_total{device="cpu",domain="0",source="model"})"), 0);
}

TEST(Server, SigtermFailsReadinessThenFinishesAcceptedCalls) {
  ServerProcess server(
      {"--device", "cpu", "--cpu-threads", "1", "--shutdown-grace-seconds", "100"});
  const client::Client client(server.address());
  // Its request is larger than all that the blocker holds, so the queue's size shows its admission.
  Sample accepted(MakeProblem(DType::kF32, 64, {{250, 64000}}), 0);
  // Minutes of work, which keeps the server from stopping until the test cancels it.
  const auto blocker = ToRequest(Sample(MakeProblem(DType::kF32, 1, {{1 << 20, 1 << 20}}), 0));
  const std::stop_source stop;
  auto blocked = std::async(std::launch::async,
                            [&] { return client.Attend(blocker, {.stop = stop.get_token()}); });
  EXPECT_TRUE(Eventually([&] { return StatusOf(server).queue_bytes() > 20 << 20; }));
  auto result =
      std::async(std::launch::async, [&] { return AttendAndCompare(client, accepted, 50); });
  EXPECT_TRUE(Eventually([&] {
    return StatusOf(server).queue_bytes() > 40 << 20 ||
           result.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }));

  server.Signal(SIGTERM);
  EXPECT_TRUE(Eventually([&] { return server.Get("/readyz").code == 503; }));
  EXPECT_TRUE(Eventually([&] { return Health(server, "") == HealthCheckResponse::NOT_SERVING; }));
  EXPECT_EQ(server.Get("/healthz").code, 200);
  stop.request_stop();
  EXPECT_TRUE(absl::IsCancelled(blocked.get().status()));
  EXPECT_OK(result.get());
  EXPECT_EQ(server.Wait(), 0);
}

TEST(Options, FlagsBeatVariablesBeatTheFile) {
  const TempDir files;
  const std::string config = files.Write("attnd.toml",
                                         "\xEF\xBB\xBF# A comment\r"
                                         "device = [\"cpu\"]  \r\n"
                                         "cpu-threads = 5\r\n\r\nlog-level = error\n"
                                         "max_message_bytes = 3MiB\r\n"
                                         "max-queue-bytes = 7 MiB # Small.\r\n");
  const ServerProcess server({"--config", config, "--cpu-threads", "1"},
                             {"ATTND_CPU_THREADS=3", "ATTND_MAX_MESSAGE_BYTES=2097152"});
  const v1::GetStatusResponse status = StatusOf(server);
  EXPECT_EQ(status.devices(0).name(), "cpu");
  EXPECT_EQ(status.devices(0).topology().domains(0).workers(), 1);
  EXPECT_EQ(status.limits().max_message_bytes(), 2 << 20);
  EXPECT_EQ(status.limits().max_queue_bytes(), 7 << 20);
}

TEST(Options, TheFileReadsTheSameHoweverItWasSaved) {
  const TempDir files;
  const std::string socket = files.path() / "a #1";
  const std::string clean =
      "device = [\n\"cpu\",\n]\ncpu-threads = 1\ngpu-regions = true\n"
      "region-socket = \"" +
      socket +
      "\"\nmax-queue-bytes = 7MiB\n"
      "max-sequences = 2\nmax-call-gflop = 3\nmax-streams = 4\n"
      "max-leases = 5\nmax-pools = 6\nmax-live-sequences = 7\n"
      "max-weights = 8\nmax-regions = 9";
  const auto ending = [&](const char* end) { return absl::StrReplaceAll(clean, {{"\n", end}}); };
  for (const std::string& text :
       {clean, "\xEF\xBB\xBF" + ending("\r\n"), ending(" \t\n\n  "), ending(" # It's so.\r")}) {
    const ServerProcess server({"--config", files.Write("attnd.toml", text)});
    const v1::GetStatusResponse status = StatusOf(server);
    const v1::Limits& limits = status.limits();
    EXPECT_THAT(
        (std::array{limits.max_queue_bytes(), limits.max_sequences(), limits.max_call_gflop(),
                    limits.max_streams(), limits.max_leases(), limits.max_pools(),
                    limits.max_live_sequences(), limits.max_weights(), limits.max_regions()}),
        testing::ElementsAre(7 << 20, 2, 3, 4, 5, 6, 7, 8, 9))
        << text;
    EXPECT_EQ(status.regions().socket(), socket) << text;
    EXPECT_TRUE(status.regions().gpu()) << text;
  }
}

TEST(Options, NumbersMayBeSpelledAsInToml) {
  const TempDir files;
  const ServerProcess server(
      {"--config", files.Write("attnd.toml",
                               "device = 'cpu'\nmax-leases = 1_000\nmax-pools = +7\n"
                               "max-queue-bytes = 1_048_576\nhang-seconds = 1_0.5\n")});
  const v1::Limits limits = StatusOf(server).limits();
  EXPECT_THAT((std::array{limits.max_leases(), limits.max_pools(), limits.max_queue_bytes()}),
              testing::ElementsAre(1000, 7, 1 << 20));
}

TEST(Options, AVariableThatCannotBeAppliedIsNamed) {
  for (const std::string variable :
       {"ATTND_MAX_IDENTITY_BYTES=lots", "ATTND_MAX_LEASES=0", "ATTND_GPU_REGIONS=maybe",
        "ATTND_LOG_LEVEL=loud", "ATTND_ALLOW_UNAUTHENTICATED=never"}) {
    Process server("attnd", {"--device", "tpu"}, {variable});
    EXPECT_EQ(server.Wait(), 1);
    EXPECT_THAT(server.err(), HasSubstr(variable.substr(0, variable.find('='))));
  }
}

// Each start fails before it listens: for its address, or else for its device.
TEST(Options, BeyondLoopbackTakesAuthenticationOrAFlag) {
  const std::vector<std::pair<std::vector<std::string>, bool>> cases = {
      {{}, false},
      {{"--tls-cert", "c", "--tls-key", "k"}, false},
      {{"--allow-unauthenticated"}, true},
      {{"--token-file", "t"}, true},
      {{"--tls-cert", "c", "--tls-key", "k", "--tls-client-ca", "a"}, true}};
  for (const auto& [arguments, allowed] : cases) {
    Process server(
        "attnd", arguments,
        {"ATTND_LISTEN=0.0.0.0:0", "ATTND_METRICS_LISTEN=127.0.0.1:0", "ATTND_DEVICE=tpu"});
    EXPECT_EQ(server.Wait(), 1);
    EXPECT_THAT(server.err(), HasSubstr(allowed ? "--device tpu" : "--allow-unauthenticated"));
  }
}

TEST(Options, AnUnknownVariableIsNamedUnlessKubernetesSetIt) {
  const ServerProcess server(
      {"--device", "cpu"}, {"ATTND_TOKENFILE=hush", "ATTND_SERVICE_HOST=a", "ATTND_PORT=tcp://a:1",
                            "ATTND_METRICS_SERVICE_PORT_HTTP=1", "ATTND_PORT_50051_TCP_ADDR=a"});
  const std::vector<std::string> lines = absl::StrSplit(server.err(), '\n');
  EXPECT_THAT(lines, testing::Contains(HasSubstr("ATTND_")).Times(1));
  EXPECT_THAT(server.err(), testing::ContainsRegex("ATTND_TOKENFILE.*nearest is ATTND_TOKEN_FILE"));
  EXPECT_THAT(server.err(), testing::Not(HasSubstr("hush")));
}

TEST(Options, TheVariablesOfTheModulesAreKnown) {
  const ServerProcess server({"--device", "cpu"}, {"ATTND_CUDNN_LIBRARY=a", "ATTND_CUPTI_LIBRARY=a",
                                                   "ATTND_HIP_COUNTERS=0", "ATTND_TILE_LADDER=1"});
  EXPECT_THAT(server.err(), testing::Not(HasSubstr("ATTND_")));
}

TEST(Options, AFailedStartIsOneLineThatNamesTheCause) {
  const TempDir files;
  const ServerProcess other;
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"--nonsense"}, "--nonsense"},
      {{"--listen", "50051"}, "--listen is \"50051\""},
      {{"--listen", other.address()}, "the port is in use"},
      {{"--metrics-listen", "127.0.0.1:" + std::to_string(other.metrics_port())},
       "the port is in use"},
      {{"--token-file", ""}, "--token-file: the path is empty"},
      {{"--config", files.Write("empty", "tls-client-ca =\n")}, "the path is empty"},
      {{"--max-streams", "0"}, "--max-streams"},
      {{"--max-queue-bytes", "9EiB"}, "--max-queue-bytes"},
      {{"--config", files.Write("yaml", "listen: 127.0.0.1:0\n")}, "the form listen = VALUE"},
      {{"--config", files.Write("tokens", "ann hush\n")}, R"(starts with "ann" must)"},
      {{"--tls-cert", "c"}, "--tls-cert and --tls-key need each other"},
      {{"--tls-client-ca", "c"}, "--tls-client-ca needs --tls-cert"},
      {{"--tls-cert", files.Write("text", "a b\n"), "--tls-key", files.path() / "text"},
       "text: the file has no PEM certificate"},
      {{"--token-file", files.path()}, "cannot read the file: Is a directory"},
      {{"--token-file", files.Write("none", "# Nobody.\n")}, "has no line of IDENTITY TOKEN"},
      {{"--token-file", files.Write("quota", "chat  40GiB\n")}, "line 1: the token is missing"},
      {{"--token-file", files.Write("fraction", "chat 1.5Gi")}, "the token is missing"},
      {{"--token-file", files.Write("unset", "chat ${TOKEN} 1GiB")}, "the token is missing"},
      {{"--token-file", files.Write("title", "IDENTITY TOKEN\n")}, "the token is missing"},
      {{"--device", "tpu"}, "--device tpu: expected auto, cpu"},
      {{"--device", "cuda:99"}, "--device cuda:99: "},
      {{"--device", "hip:99"}, "--device hip:99: "},
      {{"--shutdown-grace-seconds", "nan"}, "\"nan\" is not a number"},
      {{"--cpu-threads", ""}, "\"\" is not a number"},
      {{"--max-message-bytes", "3GiB"}, "--max-message-bytes"},
      {{"--config", files.path() / "absent"}, "cannot read"},
      {{"--config", files.Write("typo", "lissten = 1\n")},
       R"(unknown key "lissten": the nearest is "listen")"},
      {{"--config", files.Write("value", "cpu-threads = many\n")}, "cpu-threads"}};
  for (const auto& [arguments, words] : cases) {
    Process server(
        "attnd", arguments,
        {"ATTND_LISTEN=127.0.0.1:0", "ATTND_METRICS_LISTEN=127.0.0.1:0", "ATTND_DEVICE=cpu"});
    EXPECT_EQ(server.Wait(), 1) << words;
    EXPECT_THAT(server.err(), HasSubstr(words));
    EXPECT_EQ(std::ranges::count(server.err(), '\n'), 1) << server.err();
  }
}

// Some builds of civetweb have IPv6, and with those the start fails later, for its device.
TEST(Options, AnIpv6MetricsAddressIsNotTakenForABusyPort) {
  Process server("attnd", {"--metrics-listen", "[::1]:0", "--device", "tpu"});
  EXPECT_EQ(server.Wait(), 1);
  EXPECT_THAT(server.err(), testing::AnyOf(HasSubstr("has no IPv6"), HasSubstr("--device tpu")));
}

}  // namespace
}  // namespace attnd::test
