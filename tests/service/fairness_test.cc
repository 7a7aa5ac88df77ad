// Short calls pass long ones, and identities share a device, as the order of the answers shows. The
// long calls would take minutes, and are cancelled.
#include <algorithm>
#include <cstdlib>
#include <list>

#include "attnd/tensor.h"
#include "tests/rig/caller.h"
#include "tests/support/process.h"
#include "tests/support/samples.h"

namespace attnd::test {
namespace {

// Calls in flight, which are cancelled with the object.
class InFlight {
 public:
  InFlight() = default;
  InFlight(const InFlight&) = delete;
  InFlight& operator=(const InFlight&) = delete;
  ~InFlight() { stop_.request_stop(); }

  void Send(const Caller& caller, const std::string& method, const Message& request) {
    calls_.push_back(std::async(
        std::launch::async, [&caller, method, bytes = request.SerializeAsString(), this] {
          return caller.Send(method, bytes, {.stop = stop_.get_token()}).status();
        }));
  }
  int64_t answered() const {
    return std::ranges::count_if(calls_, [](const std::future<absl::Status>& call) {
      return call.wait_for(Seconds()) == std::future_status::ready;
    });
  }

 private:
  using Seconds = std::chrono::seconds;

  std::stop_source stop_;
  std::list<std::future<absl::Status>> calls_;
};

v1::Tensor Ones(const std::vector<int64_t>& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return client::FromFloats(v1::DATA_TYPE_F32, shape, std::vector<float>(count, 1));
}

// Heads have size 1, so that a small request makes much work.
v1::AttendRequest Attention(int64_t queries, int64_t keys, int64_t heads) {
  v1::AttendRequest request;
  *request.mutable_q() = Ones({queries, heads, 1});
  *request.mutable_k() = *request.mutable_v() = Ones({keys, 1, 1});
  return request;
}

// A server with the identities alice and bob. A CPU has one worker, so that no machine is so fast
// that a long call ends by itself.
class TwoIdentities : public testing::Test {
 protected:
  explicit TwoIdentities(const std::string& device = "cpu")
      : device_(device),
        server_({"--device", device, "--cpu-threads", "1", "--token-file",
                 files_.Write("tokens", "alice alices-0123456789abc\nbob bobs-0123456789abcde")}) {}

  double Metric(const std::string& series) const {
    return MetricValue(server_.Get("/metrics").body, series);
  }

  // Returns once the server has the call.
  void Start(const std::string& method, const Message& request) {
    const double before = Metric("attnd_queue_bytes");
    alices_.Send(alice_, method, request);
    ASSERT_TRUE(Eventually([&] { return Metric("attnd_queue_bytes") > before; }));
    // This gives it time to go from the queue to the device.
    ASSERT_OK(alice_.Send("Attend", Attention(1, 1, 1).SerializeAsString()).status());
  }

  const std::string device_;
  const TempDir files_;
  const ServerProcess server_;
  const Caller alice_{server_.address(), Login::Bearer("alices-0123456789abc")};
  const Caller bob_{server_.address(), Login::Bearer("bobs-0123456789abcde")};
  InFlight alices_;
};

// On the first of ATTND_TEST_DEVICES, or the CPU.
class Passing : public TwoIdentities {
 protected:
  static constexpr int64_t kLong = 1 << 19;

  Passing() : TwoIdentities(FirstDevice()) {}

  static std::string FirstDevice() {
    const char* listed = std::getenv("ATTND_TEST_DEVICES");
    const std::string names = listed == nullptr ? "cpu" : listed;
    return names.substr(0, names.find(','));
  }

  v1::AttendRequest Prefill(int64_t tokens) const { return Attention(tokens, tokens, heads_); }

  // A new sequence's first step, without its tensors.
  v1::StepRequest NewStep(int64_t tokens) const {
    const uint64_t pool = alice_.CreatePool(
        lease_, Substitute("owner: PAGE_OWNER_SERVER dtype: DATA_TYPE_F32 groups { layers: 0 "
                           "kv_heads: 1 key_dim: 1 value_dim: 1 page_size: 1024 pages: $0 }",
                           tokens / 1024));
    return FromText<v1::StepRequest>(
        Substitute("batch { pool: $0 sequences { sequence: $1 queries: $2 } } order { number: 1 }",
                   pool, alice_.CreateSequence(lease_, pool), tokens));
  }

  v1::StepRequest PlainStep(int64_t tokens) const {
    v1::StepRequest step = NewStep(tokens);
    *step.mutable_q() = Ones({tokens, heads_, 1});
    *step.mutable_k() = *step.mutable_v() = Ones({tokens, 1, 1});
    return step;
  }

  v1::StepRequest FusedStep(int64_t tokens) const {
    v1::StepRequest step = NewStep(tokens);
    step.mutable_fused()->set_qkv_weight(Weight(heads_ + 2, 1));
    step.mutable_fused()->set_out_weight(Weight(1, heads_));
    *step.mutable_fused()->mutable_hidden() = Ones({tokens, 1});
    return step;
  }

  uint64_t Weight(int64_t outputs, int64_t inputs) const {
    return alice_.Upload(lease_,
                         Substitute("dtype: DATA_TYPE_F32 shape: [$0, $1]", outputs, inputs),
                         Ones({outputs, inputs}).data());
  }

  v1::ProjectRequest BoundProjection(int64_t tokens, int64_t size) const {
    v1::ProjectRequest request;
    request.set_weight(Weight(size, size));
    *request.mutable_x() = Ones({tokens, size});
    if (device_ == "cpu") request.mutable_options()->set_kernel("cpu-portable-project");
    return request;
  }

  // Expects an answer before any of the calls that have been started has one.
  void ExpectToPass(const std::string& method, const Message& request) {
    const CallLimits limits{.timeout = std::chrono::seconds(30)};
    ASSERT_OK(alice_.Send(method, request.SerializeAsString(), limits).status());
    EXPECT_EQ(alices_.answered(), 0);
  }

  // The first may overtake a call that is still being parsed, which would prove nothing.
  void ExpectPrefillsToPass() {
    for (int i = 0; i < 3 && !HasFailure(); ++i) ExpectToPass("Attend", Prefill(kShort));
  }

  const int64_t heads_ = device_ == "cpu" ? 1 : 16;
  // A prefill of so many tokens is still too long for the queue of short calls.
  static constexpr int64_t kShort = 1 << 13;
  const uint64_t lease_ = alice_.OpenLease();
};

TEST_F(Passing, EveryKindOfCallPassesSeveralLongPrefills) {
  for (int i = 0; i < 4; ++i) Start("Attend", Prefill(kLong));
  ExpectToPass("Attend", Prefill(kShort));
  ExpectToPass("Step", PlainStep(kShort));
  ExpectToPass("Step", FusedStep(kShort));
  ExpectToPass("Project", BoundProjection(512, 1024));
}

TEST_F(Passing, AShortPrefillPassesAMediumOneThatHasPassedALongOne) {
  Start("Attend", Prefill(kLong));
  ExpectToPass("Attend", Prefill(2 * kShort));
  Start("Attend", Prefill(kLong / 2));
  ExpectPrefillsToPass();
}

TEST_F(Passing, APrefillPassesALongStep) {
  Start("Step", PlainStep(kLong));
  ExpectPrefillsToPass();
}

TEST_F(Passing, APrefillPassesALongFusedStep) {
  Start("Step", FusedStep(kLong));
  ExpectPrefillsToPass();
}

TEST_F(Passing, APrefillPassesALongProjection) {
  if (device_ != "cpu") GTEST_SKIP() << "no projection that fits a message is long on a GPU";
  // Such a request takes a while to parse. Once one waits, the other is on the device.
  for (const auto& request : {BoundProjection(4096, 4096), BoundProjection(4096, 4096)}) {
    alices_.Send(alice_, "Project", request);
  }
  ASSERT_TRUE(Eventually([&] { return Metric(R"(attnd_queue_depth{device="cpu"})") == 1; }));
  ExpectPrefillsToPass();
}

std::string ShapeOfPrefill(int64_t tokens, int64_t heads) {
  return Substitute(
      "dtype: DATA_TYPE_F32 q_heads: $1 kv_heads: 1 key_dim: 1 value_dim: 1 "
      "sequences { queries: $0 keys: $0 }",
      tokens, heads);
}

TEST_F(Passing, APrefillPassesTuning) {
  const std::string batch = ShapeOfPrefill(kLong / 2, heads_);
  for (int i = 0; i < 3; ++i) Start("Tune", FromText<v1::TuneRequest>("batch {" + batch + "}"));
  ExpectPrefillsToPass();
}

TEST_F(Passing, AShortExplanationPassesLongOnes) {
  const auto large = FromText<v1::ExplainPlanRequest>(ShapeOfPrefill(kLong, 16));
  for (int i = 0; i < 2; ++i) Start("ExplainPlan", large);
  ExpectToPass("ExplainPlan", FromText<v1::ExplainPlanRequest>(ShapeOfPrefill(100, 1)));
}

// All calls run on one kernel, so their times are in the ratio of their queries.
class Sharing : public TwoIdentities {
 protected:
  static constexpr int kCalls = 60;
  static constexpr int64_t kShortQueries = 8;

  // A scale of its own keeps a call from sharing a launch.
  static v1::AttendRequest Request(int64_t queries, int number) {
    v1::AttendRequest request = Attention(queries, 1 << 15, 64);
    request.mutable_options()->set_scale(static_cast<float>(number + 1));
    request.mutable_placement()->set_kernel("cpu-portable");
    return request;
  }

  // How many of alice's queued calls are answered while bob waits for one.
  int64_t AnswersBeforeBobs(int64_t alices_queries, int64_t bobs_queries) {
    for (int i = 0; i < kCalls; ++i) alices_.Send(alice_, "Attend", Request(alices_queries, i));
    EXPECT_TRUE(Eventually([&] {
      return Metric(R"(attnd_queue_depth{device="cpu"})") + alices_.answered() >= kCalls - 1;
    }));
    const std::string request = Request(bobs_queries, kCalls).SerializeAsString();
    const int64_t before = alices_.answered();
    EXPECT_LT(before, kCalls / 3);
    EXPECT_OK(bob_.Send("Attend", request).status());
    return alices_.answered() - before;
  }
};

// In equal time alice ends one call, or two. The rest of the bound is for a busy machine.
TEST_F(Sharing, ManyLongCallsGetNoMoreThanOne) {
  EXPECT_LE(AnswersBeforeBobs(4 * kShortQueries, 4 * kShortQueries), 6);
}

TEST_F(Sharing, ManyShortCallsGetNoMoreThanOne) {
  EXPECT_LE(AnswersBeforeBobs(kShortQueries, kShortQueries), 10);
}

// In equal time alice ends eight.
TEST_F(Sharing, ManyShortCallsGetNoMoreThanALongOne) {
  EXPECT_LE(AnswersBeforeBobs(kShortQueries, 8 * kShortQueries), 24);
}

// Within one identity, the shorter calls would all go first.
TEST_F(Sharing, ManyCallsThatCouldPassGetNoMoreThanALongerOne) {
  EXPECT_THAT(AnswersBeforeBobs(2 * kShortQueries, 16 * kShortQueries),
              testing::AllOf(testing::Ge(2), testing::Le(24)));
}

}  // namespace
}  // namespace attnd::test
