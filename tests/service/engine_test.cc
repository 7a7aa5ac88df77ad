// Admission, deadlines, cancellation and the check at start, on a server whose kernels the test
// holds.
#include <algorithm>
#include <atomic>
#include <future>

#include <gmock/gmock.h>

#include "server/engine/devices/devices.h"
#include "server/rpc/server.h"
#include "tests/support/forwarding_device.h"
#include "tests/support/process.h"
#include "tests/support/samples.h"

namespace attnd::test {
namespace {

using testing::HasSubstr;

struct Controls {
  std::atomic<bool> held = false;  // A run waits while this is set, unless it is stopped.
  std::atomic<bool> wrong = false;
  std::atomic<int> runs = 0;
};

// The CPU's fastest kernel that takes everything, under a test's control.
class ControlledKernel final : public Kernel {
 public:
  ControlledKernel(std::string name, std::shared_ptr<Controls> controls)
      : name_(std::move(name)), controls_(std::move(controls)) {}

  std::string name() const override { return name_; }
  bool Supports(const Problem& problem) const override { return problem.key_dim != 5; }
  Tiling TilingFor(const Problem& problem) const override { return real().TilingFor(problem); }
  absl::StatusOr<KernelTimes> Run(const Problem& problem, const Tensors& tensors, const Plan& plan,
                                  const std::stop_token& stop) const {
    ++controls_->runs;
    Eventually([&] { return !controls_->held || stop.stop_requested(); });
    Problem changed = problem;
    if (controls_->wrong) changed.scale *= 1.01F;
    const Pass pass{&real(), &plan};
    return RunAndWait(*Cpu().runtime, AttentionOp{&changed, tensors, {&pass, 1}}, {stop});
  }

  static const Backend& Cpu() {
    static const auto* backends = new std::vector(engine::OpenDevices({"cpu"}, {}).value());
    return backends->front();
  }

 private:
  static const Kernel& real() {
    return **std::ranges::find_if(Cpu().kernels, [](const auto& kernel) {
      return kernel->Supports(MakeProblem(DType::kF32, 64, {{1, 1}}));
    });
  }

  std::string name_;
  std::shared_ptr<Controls> controls_;
};

class ControlledDevice final : public ForwardingDevice {
 public:
  ControlledDevice() : ForwardingDevice(ControlledKernel::Cpu().runtime) {}

  std::unique_ptr<Completion> Enqueue(const Operation& operation,
                                      const RunControl& control) override {
    if (std::holds_alternative<SelectOp>(operation)) return real().Enqueue(operation, control);
    const auto& [problem, tensors, passes] = std::get<AttentionOp>(operation);
    absl::StatusOr<KernelTimes> times = KernelTimes{};
    for (const auto& [kernel, plan] : passes) {
      times =
          static_cast<const ControlledKernel*>(kernel)->Run(*problem, tensors, *plan, control.stop);
      if (!times.ok()) break;
    }
    return std::make_unique<Completed>(times);
  }
};

class Engine : public testing::Test {
 protected:
  using Result = std::future<absl::StatusOr<v1::AttendResponse>>;

  // Each device has the kernels "first" and "second".
  absl::Status Start(int devices = 1) {
    std::vector<Backend> backends(devices);
    for (int i = 0; i < devices; ++i) {
      backends[i].device = ControlledKernel::Cpu().device;
      backends[i].device.flops_per_second = 1;  // No call is short.
      backends[i].runtime = std::make_shared<ControlledDevice>();
      backends[i].device.name = "test:" + std::to_string(i);
      backends[i].kernels.push_back(std::make_unique<ControlledKernel>("first", first_));
      backends[i].kernels.push_back(std::make_unique<ControlledKernel>("second", second_));
    }
    auto started = engine::Engine::Start(std::move(backends), options_, metrics_);
    if (!started.ok()) return started.status();
    engine_ = *std::move(started);
    server_ = rpc::Server::Start({"127.0.0.1:0"}, *engine_, metrics_).value();
    client_ = std::make_unique<client::Client>("127.0.0.1:" + std::to_string(server_->port()));
    first_->runs = 0;
    return absl::OkStatus();
  }

  Result Call(const client::CallOptions& options = {}) {
    return std::async(std::launch::async, [=, this] { return client_->Attend(request_, options); });
  }

  // Returns once the call is inside the kernel, where it stays until first_->held is cleared.
  Result HeldCall(const client::CallOptions& options = {}) {
    first_->held = true;
    const int before = first_->runs;
    Result result = Call(options);
    EXPECT_TRUE(Eventually([&] { return first_->runs > before; }));
    return result;
  }

  bool Reaches(const std::string& series, double value) {
    return Eventually([&] { return MetricValue(metrics_.Render(), series) == value; });
  }

  std::shared_ptr<Controls> first_ = std::make_shared<Controls>();
  std::shared_ptr<Controls> second_ = std::make_shared<Controls>();
  engine::EngineOptions options_{.memory = {.queue_bytes = 1 << 20, .message_bytes = 1 << 20}};
  // With its response it takes 216 KiB of the queue, so four fit.
  Sample sample_{MakeProblem(DType::kF32, 64, {{200, 200}}), 0};
  v1::AttendRequest request_ = ToRequest(sample_);
  telemetry::Metrics metrics_;
  std::unique_ptr<engine::Engine> engine_;
  std::unique_ptr<rpc::Server> server_;
  std::unique_ptr<client::Client> client_;
};

constexpr const char* kDepth = R"(attnd_queue_depth{device="test:0"})";

TEST_F(Engine, AFullQueueRefusesAtOnceAndRecovers) {
  ASSERT_OK(Start());
  std::vector<Result> admitted;
  admitted.push_back(HeldCall());
  for (int i = 0; i < 3; ++i) admitted.push_back(Call());
  ASSERT_TRUE(Reaches(kDepth, 3));
  const absl::Status refused = Call({.retry_for = absl::ZeroDuration()}).get().status();
  EXPECT_TRUE(absl::IsResourceExhausted(refused));
  EXPECT_THAT(refused.ToString(), HasSubstr("--max-queue-bytes is 1048576: try again"));
  EXPECT_OK(client_->GetStatus().status());

  // By default the client waits for room.
  admitted.push_back(Call());
  EXPECT_TRUE(Eventually([&] {
    return MetricValue(metrics_.Render(),
                       R"(attnd_errors_total{code="RESOURCE_EXHAUSTED",method="Attend"})") > 2;
  }));
  first_->held = false;
  for (Result& result : admitted) EXPECT_OK(result.get().status());
  EXPECT_TRUE(Reaches("attnd_queue_bytes", 0));
  EXPECT_OK(AttendAndCompare(*client_, sample_));
}

TEST_F(Engine, ACancelledCallLeavesTheQueueWithoutRunning) {
  ASSERT_OK(Start());
  Result running = HeldCall();
  const int64_t one_call = engine_->admission().held_bytes();
  const std::stop_source stop;
  Result waiting = Call({.stop = stop.get_token()});
  ASSERT_TRUE(Reaches(kDepth, 1));
  stop.request_stop();
  EXPECT_TRUE(absl::IsCancelled(waiting.get().status()));
  EXPECT_TRUE(Reaches("attnd_queue_bytes", static_cast<double>(one_call)));
  EXPECT_TRUE(Reaches(R"(attnd_errors_total{code="CANCELLED",method="Attend"})", 1));
  first_->held = false;
  EXPECT_OK(running.get().status());
  EXPECT_EQ(first_->runs, 1);
}

TEST_F(Engine, ADeadlineStopsARunningKernel) {
  ASSERT_OK(Start());
  EXPECT_TRUE(absl::IsDeadlineExceeded(HeldCall({.timeout = absl::Seconds(1)}).get().status()));
  EXPECT_TRUE(Reaches(R"(attnd_errors_total{code="DEADLINE_EXCEEDED",method="Attend"})", 1));
  EXPECT_TRUE(Reaches("attnd_queue_bytes", 0));
  first_->held = false;
  EXPECT_OK(AttendAndCompare(*client_, sample_));
}

TEST_F(Engine, DeadlinesNearTheServiceTimeLeakNothing) {
  options_.memory.queue_bytes = 1 << 30;
  ASSERT_OK(Start());
  const std::string expected = Call().get().value().out().data();
  for (int round = 0; round < 500; ++round) {
    std::vector<Result> results(4);
    for (Result& result : results) result = Call({.timeout = absl::Microseconds(round * 12)});
    for (Result& result : results) {
      const auto response = result.get();
      ASSERT_TRUE(response.ok() ? response->out().data() == expected
                                : absl::IsDeadlineExceeded(response.status()))
          << response.status();
    }
  }
  EXPECT_TRUE(Reaches("attnd_queue_bytes", 0));
  EXPECT_TRUE(Reaches(kDepth, 0));
}

TEST_F(Engine, ShutdownRefusesNewCallsAndFinishesAdmittedOnes) {
  ASSERT_OK(Start());
  Result running = HeldCall();
  auto drained = std::async(std::launch::async, [&] { return server_->Shutdown(Seconds(100)); });
  EXPECT_TRUE(Eventually([&] { return absl::IsUnavailable(client_->Attend({}).status()); }));
  first_->held = false;
  EXPECT_OK(running.get().status());
  EXPECT_TRUE(drained.get());
}

TEST_F(Engine, ShutdownCancelsWhatOutlastsTheGrace) {
  ASSERT_OK(Start());
  Result running = HeldCall();
  EXPECT_FALSE(server_->Shutdown(Seconds(0)));
  EXPECT_FALSE(running.get().ok());
}

TEST_F(Engine, ABusyDevicePassesCallsToItsTwin) {
  ASSERT_OK(Start(2));
  Result one = HeldCall();
  Result other = HeldCall();
  first_->held = false;
  EXPECT_NE(one.get().value().execution().device(), other.get().value().execution().device());
}

TEST_F(Engine, AWrongKernelIsDisabledAndCounted) {
  first_->wrong = true;
  ASSERT_OK(Start());
  EXPECT_EQ(Call().get().value().execution().kernel(), "second");
  EXPECT_FALSE(client_->GetStatus().value().devices(0).kernels(0).enabled());
  EXPECT_TRUE(Reaches(R"(attnd_kernel_check_failures_total{device="test:0",kernel="first"})", 1));
  request_.mutable_placement()->set_kernel("first");
  EXPECT_TRUE(absl::IsFailedPrecondition(Call().get().status()));
}

TEST_F(Engine, AHungKernelIsDisabledAndADeviceWithNoneDoesNotStart) {
  first_->held = second_->held = true;
  options_.check_limit = Seconds(0.01);
  EXPECT_THAT(Start().ToString(), HasSubstr("no kernel on test:0 passed"));
  EXPECT_TRUE(Eventually([&] { return first_.use_count() == 1; }));
}

TEST_F(Engine, AnUnsupportedCallIsRefusedRatherThanChanged) {
  ASSERT_OK(Start());
  request_ = ToRequest(Sample(MakeProblem(DType::kF32, 5, {{1, 1}}), 0));
  EXPECT_TRUE(absl::IsUnimplemented(Call().get().status()));
}

TEST_F(Engine, PrecisionIsAPermission) {
  ASSERT_OK(Start());
  request_.mutable_options()->set_precision(v1::PRECISION_FP8);
  EXPECT_EQ(Call().get().value().execution().precision(), v1::PRECISION_EXACT);
}

TEST_F(Engine, SplittingKeepsBatchInvariance) {
  options_.memory.queue_bytes = 1 << 30;
  ASSERT_OK(Start());
  // The request and the response each just fit a message, but not together.
  Problem problem = MakeProblem(DType::kF32, 64, {{450, 450}});
  problem.value_dim = 384;
  problem.rules = {.causal = true, .window_left = 200};
  problem.batch_invariant = true;
  const Sample alone(problem, 0);
  problem.Append(450, 450);
  Sample together(problem, 1);
  std::ranges::copy(alone.q, together.q.begin());
  std::ranges::copy(alone.k, together.k.begin());
  std::ranges::copy(alone.v, together.v.begin());
  const std::string out = client_->Attend(ToRequest(alone)).value().out().data();
  EXPECT_TRUE(client_->Attend(ToRequest(together)).value().out().data().starts_with(out));
}

TEST_F(Engine, TheClientKeepsWithinSmallLimits) {
  ASSERT_OK(Start());
  Problem problem = MakeProblem(DType::kF32, 64, {{3000, 100}, {3, 9000}, {5, 5}}, 4, 2);
  for (int i = 0; i < 3000; ++i) problem.Append(1, 1);
  Sample sample(problem, 0);
  EXPECT_OK(AttendAndCompare(*client_, sample, 50));
}

}  // namespace
}  // namespace attnd::test
