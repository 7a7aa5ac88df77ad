// One client cannot take the server's memory, queue or connections from the others.
#include <algorithm>
#include <csignal>
#include <list>
#include <memory>
#include <random>
#include <set>
#include <thread>

#include <sched.h>
#include <sys/resource.h>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/rig/caller.h"
#include "tests/service/http2_peer.h"
#include "tests/support/process.h"
#include "tests/support/samples.h"

namespace attnd::test {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr const char* kAttendPath = "/attnd.v1.Attnd/Attend";
constexpr const char* kAnn = "ann-0123456789abcdef";
constexpr const char* kBob = "bob-0123456789abcdef";

class Neighbours : public testing::Test {
 protected:
  void Start(std::vector<std::string> flags, const std::vector<std::string>& variables = {}) {
    flags.insert(flags.end(), {"--device=cpu", "--cpu-threads=1"});
    server_ = std::make_unique<ServerProcess>(flags, variables);
  }
  std::string Tokens() const {
    return "--token-file=" + files_.Write("tokens", Substitute("ann $0\nbob $1\n", kAnn, kBob));
  }
  const std::string& address() const { return server_->address(); }
  double Metric(const std::string& series) const {
    return MetricValue(server_->Get("/metrics").body, series);
  }
  bool QueueEmpties() const {
    return Eventually([this] { return Metric("attnd_queue_bytes") == 0; });
  }

  // One key, so that the work is small beside the bytes. The answer is `widening` times as large.
  static std::string LargeAttend(int64_t bytes, int widening = 1) {
    Problem problem = MakeProblem(DType::kF32, 64, {{bytes / 256, 1}}, 1, 1);
    problem.value_dim = 64 * widening;
    return ToRequest(Sample(problem, 0)).SerializeAsString();
  }

  void AllowFewDescriptors() const {
    const rlimit few{64, 64};
    ASSERT_EQ(prlimit(server_->pid(), RLIMIT_NOFILE, &few, nullptr), 0);
  }

  TempDir files_;
  std::unique_ptr<ServerProcess> server_;
};

TEST_F(Neighbours, ARequestThatIsRefusedIsNotReceived) {
  Start({Tokens(), "--max-message-bytes=1MiB"});
  const std::string body(16 * kMiB, 'x');
  for (const auto& [path, token] :
       Cases{{"/grpc.health.v1.Health/Check", ""},
             {"/grpc.health.v1.Health/Watch", ""},
             {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", kAnn},
             {"/no.such/Method", kAnn},
             {"/attnd.v1.Attnd/GetStatus", kAnn},
             {"/attnd.v1.Attnd/StepStream", kAnn},
             {kAttendPath, kAnn},
             {kAttendPath, ""}}) {
    Http2Peer peer(address());
    EXPECT_LT(peer.SendMessage(peer.Open(path, token), 600 * kMiB, body), kMiB) << path;
  }
  EXPECT_THAT(Caller(address()).Send("/grpc.health.v1.Health/Check", body).status(),
              Fails(Code::kResourceExhausted, "the request has 16777216 bytes"));
}

// Whether it is the stream's window or the socket that is full.
TEST_F(Neighbours, AnAnswerThatNobodyReadsIsDropped) {
  Start({}, {"ATTND_STALL_SECONDS=0.5"});
  const std::string request = LargeAttend(4 * kMiB, 8);
  std::list<Http2Peer> peers;
  for (const uint32_t window : {0U, 1U << 30}) {
    Http2Peer& peer = peers.emplace_back(address(), window);
    ASSERT_EQ(peer.SendMessage(peer.Open(kAttendPath), request.size(), request), request.size());
  }
  ASSERT_TRUE(Eventually([&] { return Metric(R"(attnd_calls_total{method="Attend"})") == 2; }));
  EXPECT_TRUE(QueueEmpties());
  EXPECT_THAT(server_->err(), testing::HasSubstr("--stall-seconds"));
}

TEST_F(Neighbours, ARequestThatStopsArrivingIsDropped) {
  Start({}, {"ATTND_STALL_SECONDS=0.5"});
  Http2Peer peer(address());
  const uint32_t stream = peer.Open(kAttendPath);
  peer.SendMessage(stream, 8 * kMiB, std::string(kMiB, 'x'));
  peer.AwaitEnd(stream);
  EXPECT_EQ(Metric(R"(attnd_errors_total{code="UNAVAILABLE",method="Attend"})"), 1);
  EXPECT_TRUE(QueueEmpties());
}

TEST_F(Neighbours, NoIdentityTakesTheWholeQueue) {
  Start({Tokens(), "--max-queue-bytes=8MiB"}, {"ATTND_STALL_SECONDS=600"});
  std::list<Http2Peer> unread;
  for (const int64_t bytes : {200 << 10, 40 << 10, 4 << 10}) {
    const std::string request = LargeAttend(bytes, 8);
    for (int i = 0; i < 10; ++i) {
      Http2Peer& peer = unread.emplace_back(address(), 0);
      peer.SendMessage(peer.Open(kAttendPath, kAnn), request.size(), request);
    }
  }
  ASSERT_TRUE(Eventually([&] { return Metric(R"(attnd_calls_total{method="Attend"})") == 30; }));
  EXPECT_LE(Metric("attnd_queue_bytes"), 6 * kMiB);
  const std::string request = LargeAttend(kMiB / 2);
  EXPECT_THAT(Caller(address(), Login::Bearer(kAnn)).Send("Attend", request).status(),
              Fails(Code::kResourceExhausted, "try again later"));
  EXPECT_OK(Caller(address(), Login::Bearer(kBob)).Send("Attend", request).status());
}

TEST_F(Neighbours, ABurstIsServedAndSentOnce) {
  Start({"--max-queue-bytes=32MiB"});
  constexpr int kClients = 32;
  const auto request = ToRequest(Sample(MakeProblem(DType::kF32, 64, {{14000, 200}}, 1, 1), 0));
  std::vector<std::future<absl::Status>> results;
  results.reserve(kClients);
  for (int i = 0; i < kClients; ++i) {
    results.push_back(std::async(
        std::launch::async, [&] { return client::Client(address()).Attend(request).status(); }));
  }
  for (auto& result : results) EXPECT_OK(result.get());
  EXPECT_LT(Metric(R"(attnd_received_bytes_total{method="Attend"})"),
            1.25 * kClients * static_cast<double>(request.ByteSizeLong()));
}

TEST_F(Neighbours, StrangersConnectionsGiveWay) {
  Start({Tokens()});
  AllowFewDescriptors();
  std::list<Http2Peer> strangers;
  for (int i = 0; i < 100; ++i) strangers.emplace_back(address()).Ping();
  EXPECT_OK(Caller(address(), Login::Bearer(kAnn)).Try("GetStatus", ""));
}

TEST_F(Neighbours, AStrangerCannotPileUpCalls) {
  Start({Tokens()});
  const Http2Peer peer(address());
  uint32_t stream = 1;
  bool open = true;
  while (open && stream < 4'000'000) {
    std::string calls;
    for (int i = 0; i < 1000; ++i, stream += 2) {
      calls += Http2Peer::Encode(Http2Peer::Headers(stream, "/grpc.health.v1.Health/Check"));
    }
    open = peer.SendBytes(calls);
  }
  EXPECT_FALSE(open);
  EXPECT_OK(Caller(address(), Login::Bearer(kAnn)).Try("GetStatus", ""));
}

TEST_F(Neighbours, ALeaseLastsWhileItsClientCannotConnect) {
  Start({});
  const std::string renewal = Substitute("lease: $0", Caller(address()).OpenLease(2));
  AllowFewDescriptors();
  std::list<Http2Peer> crowd;
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(3);
  while (std::chrono::steady_clock::now() < end) {
    crowd.emplace_back(address()).Open("/attnd.v1.Attnd/StepStream");
    if (crowd.back().Ping()) continue;
    crowd.pop_back();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  crowd.clear();
  absl::Status renewed;
  Eventually(
      [&] { return !IsUnavailable(renewed = Caller(address()).Try("RenewLease", renewal)); });
  EXPECT_OK(renewed);
}

TEST_F(Neighbours, ALeaseOutlastsAPauseOfTheServerAndItsEndIsLogged) {
  Start({});
  const Caller caller(address());
  const uint64_t lease = caller.OpenLease(2);
  server_->Signal(SIGSTOP);
  std::this_thread::sleep_for(std::chrono::milliseconds(2500));
  server_->Signal(SIGCONT);
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  ASSERT_OK(caller.Try("RenewLease", Substitute("lease: $0", lease)));
  EXPECT_TRUE(
      Eventually([&] { return server_->err().find("lease has expired") != std::string::npos; }));
  EXPECT_EQ(Metric("attnd_leases"), 0);
}

// Each step would keep it polling until long after the next.
TEST_F(Neighbours, OnABusyCoreTheServerSleepsBetweenSteps) {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof(allowed), &allowed);
  cpu_set_t one{};
  CPU_SET(sched_getcpu(), &one);
  sched_setaffinity(0, sizeof(one), &one);
  Start({"--poll-us=1000000"});
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
    }
  });
  sched_setaffinity(0, sizeof(allowed), &allowed);

  const Caller caller(address());
  const uint64_t lease = caller.OpenLease();
  const uint64_t pool =
      caller.CreatePool(lease, RampPool("SERVER", "layers: 0 page_size: 16 pages: 16"));
  const uint64_t sequence = caller.CreateSequence(lease, pool);
  StepStream stream = caller.OpenStream();
  const auto runnable = [](const std::filesystem::directory_entry& thread) {
    return absl::StrContains(ReadFile(thread.path() / "status"), "R (running)");
  };
  bool slept = false;
  for (int step = 0; step < 200 && !slept; ++step) {
    ASSERT_OK(stream.Step(RampStep(pool, sequence, step, {1}, step + 1)).status());
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    slept = std::ranges::none_of(
        std::filesystem::directory_iterator(Substitute("/proc/$0/task", server_->pid())), runnable);
  }
  EXPECT_TRUE(slept);
}

TEST_F(Neighbours, StraySignalsChangeNothing) {
  Start({});
  const Caller caller(address());
  const uint64_t lease = caller.OpenLease();
  for (const int signal : {SIGHUP, SIGUSR1, SIGUSR2}) server_->Signal(signal);
  EXPECT_OK(caller.Try("RenewLease", Substitute("lease: $0", lease)));
}

// Seeded runs of calls that are cut, reordered, reset and damaged.
TEST_F(Neighbours, DamagedConnectionsLeaveNothingBehind) {
  Start({"--max-queue-bytes=2MiB"});
  const std::string small = LargeAttend(4 << 10);
  const std::array<std::string, 5> paths = {
      kAttendPath, "/attnd.v1.Attnd/StepStream", "/grpc.health.v1.Health/Watch",
      "/attnd.v1.Attnd/GetStatus", "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"};
  const std::array<std::string, 6> data = {Http2Peer::Prefix(small.size()) + small,
                                           Http2Peer::Prefix(0),
                                           Http2Peer::Prefix(0) + Http2Peer::Prefix(0),
                                           Http2Peer::Prefix(kMiB / 2),
                                           small,
                                           ""};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 300; ++round) {
    Http2Peer peer(address(), random() % 2 * 65535);
    uint32_t streams = 0;
    std::set<uint32_t> finished;
    for (int step = 0; step < 24; ++step) {
      const uint32_t any = 1 + 2 * (random() % (streams + 1));
      Http2Peer::Frame frame{Http2Peer::kData, static_cast<uint8_t>(random() % 6 == 0), any,
                             data[random() % data.size()]};
      if (const uint32_t pick = random() % 8; pick == 0 || finished.contains(any)) {
        frame = {Http2Peer::kReset, 0, any, std::string("\0\0\0\x08", 4)};
      } else if (pick == 1 || any > 2 * streams) {
        frame = Http2Peer::Headers(1 + 2 * streams++, paths[random() % paths.size()]);
      }
      if (frame.type == Http2Peer::kData && frame.flags != 0) finished.insert(any);
      // A damaged length would leave the server waiting for the rest, so no ping follows that.
      const std::string bytes = Http2Peer::Encode(frame);
      const bool damaged = round % 2 == 0 && step > 12;
      peer.SendBytes(damaged ? Damaged(bytes, random) : bytes);
    }
    if (round % 2 == 1) {
      ASSERT_TRUE(peer.Ping()) << round;
    }
  }
  EXPECT_TRUE(QueueEmpties());
  EXPECT_OK(Caller(address()).Send("Attend", small).status());
  server_->Signal(SIGTERM);
  EXPECT_EQ(server_->Wait(), 0);
}

}  // namespace
}  // namespace attnd::test
