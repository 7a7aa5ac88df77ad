// A server in the test's own process, on a real device that the test can hold and make fail. The
// device is the first of ATTND_TEST_DEVICES, or the CPU.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "server/rpc/server.h"
#include "tests/rig/caller.h"
#include "tests/support/process.h"
#include "tests/support/samples.h"

namespace attnd::test {

inline constexpr const char* kDepth = R"(attnd_queue_depth{device="$0"})";
inline constexpr const char* kScalar = "dtype: DATA_TYPE_F32 shape: [1, 1]";

struct DeviceControls {
  // A run of that kind waits while this is set, unless it is stopped.
  std::atomic<bool> hold_long = false;
  std::atomic<bool> hold_short = false;
  // This many of the next runs, or copies, do their work and then fail.
  std::atomic<int> failing_runs = 0;
  std::atomic<int> failing_copies = 0;
  std::atomic<int> failing_packs = 0;
  std::atomic<Code> run_failure = Code::kUnknown;
  std::atomic<bool> broken = false;  // Its health fails.
  std::atomic<int> runs = 0;
  std::atomic<int> new_tables = 0;        // Runs with another page table than the run before.
  std::atomic<int64_t> pinned_bytes = 0;  // What it has been asked to pin, until that is undone.
  // The first output of these is wrong.
  std::string wrong_projection_kernel;
  bool wrong_layers = false;
  bool wrong_selections = false;
  // What each domain's counters read: this many hits and twice as many misses. -1 cannot be read.
  std::atomic<int64_t> counted_bytes = -1;

  // Stand in for a GPU's IPC: every memory handle opens these host bytes.
  std::vector<float> ipc_memory = std::vector<float>(1024);
  std::atomic<bool> event_ready = true;
  std::atomic<int> event_polls = 0;
};

struct RigOptions {
  engine::EngineOptions engine;
  rpc::ServerOptions rpc;
  // Makes every call that sees a key a long one, which can be cancelled while it is held.
  bool all_long = false;
  // Without this the device has no projection kernels, which spares checking them.
  bool projects = false;
  // Further devices, which are the CPU under other names and are not held.
  std::vector<std::function<void(DeviceInfo&)>> others;
  std::function<void(DeviceInfo&, DeviceControls&)> before_start;
  std::vector<engine::TunedClass> tuned;  // For the first device.
};

class RigServer {
 public:
  explicit RigServer(RigOptions options);
  ~RigServer();

  // Returns once the call is on the device, where it stays until Resume.
  template <typename Start>
  auto Hold(const Start& start) {
    device.hold_long = device.hold_short = true;
    const int before = device.runs;
    auto result = start();
    EXPECT_TRUE(Eventually([&] { return device.runs > before; }));
    return result;
  }
  void Resume() { device.hold_long = device.hold_short = false; }

  // "$0" in a series stands for the device's name.
  double Metric(const std::string& series) const;
  bool Reaches(const std::string& series, double value) const {
    return Eventually([&] { return Metric(series) == value; });
  }
  std::string address() const { return "127.0.0.1:" + std::to_string(server->port()); }

  DeviceControls device;
  telemetry::Metrics metrics;
  std::unique_ptr<engine::Engine> engine;
  std::unique_ptr<rpc::Server> server;
};

class Rig : public RigServer, public Caller {
 public:
  explicit Rig(const RigOptions& options = {}) : RigServer(options), Caller(address()) {}

  std::future<StepResult> HeldStep(const v1::StepRequest& request, const CallLimits& limits = {}) {
    return Hold([&] { return StepLater(request, limits); });
  }
  // Starts a call, and returns once the server has admitted it.
  template <typename Call>
  auto Admitted(const Call& call) {
    const int64_t before = engine->admission().held_bytes();
    auto result = std::async(std::launch::async, call);
    EXPECT_TRUE(Eventually([&] { return engine->admission().held_bytes() != before; }));
    return result;
  }

  const uint64_t lease = OpenLease();
};

}  // namespace attnd::test
