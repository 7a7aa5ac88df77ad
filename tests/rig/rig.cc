#include "tests/rig/rig.h"

#include <cstdlib>
#include <functional>

#include "absl/strings/str_replace.h"
#include "kernels/api/elements.h"
#include "kernels/base/status_macros.h"
#include "server/engine/devices/devices.h"
#include "tests/support/forwarding_device.h"

namespace attnd::test {
namespace {

class BorrowedBuffer final : public Buffer {
 public:
  explicit BorrowedBuffer(void* data) : data_(data) {}
  void* data() const override { return data_; }

 private:
  void* data_;
};

class CountedPin final : public Buffer {
 public:
  CountedPin(std::unique_ptr<Buffer> real, std::span<char> host, DeviceControls& controls)
      : real_(std::move(real)), host_(host), controls_(controls) {
    controls_.pinned_bytes += std::ssize(host_);
  }
  ~CountedPin() override { controls_.pinned_bytes -= std::ssize(host_); }
  void* data() const override { return host_.data(); }

 private:
  std::unique_ptr<Buffer> real_;
  std::span<char> host_;
  DeviceControls& controls_;
};

class ControlledSignal final : public Signal {
 public:
  explicit ControlledSignal(DeviceControls& controls) : controls_(controls) {}
  absl::StatusOr<bool> Ready() const override {
    ++controls_.event_polls;
    return controls_.event_ready.load();
  }

 private:
  DeviceControls& controls_;
};

absl::Status Injected(std::atomic<int>& failures, Code code = Code::kUnknown) {
  if (failures <= 0) return absl::OkStatus();
  --failures;
  return {code, "the test made the device fail"};
}

void Spoil(const BoundProjection& product, std::span<const TokenRows> rows) {
  StoreElement(product.projection.dtype, rows.front().y, 0, 9.0F);
}

class HeldDevice final : public ForwardingDevice {
 public:
  HeldDevice(const Backend& real, DeviceControls& controls)
      : ForwardingDevice(real.runtime),
        controls_(controls),
        domains_(real.device.topology.domains.size()) {}

  // Each operation has ended when this returns, so the queue starts no other while one is held.
  std::unique_ptr<Completion> Enqueue(const Operation& operation,
                                      const RunControl& control) override {
    const auto run = [&](const auto& each) { return Run(each, control); };
    return std::make_unique<Completed>(std::visit(run, operation));
  }

  absl::StatusOr<std::unique_ptr<Weight>> Pack(DType dtype, int32_t outputs, int32_t inputs,
                                               const void* weight, const void* bias) override {
    ATTND_TRY(Injected(controls_.failing_packs));
    return real().Pack(dtype, outputs, inputs, weight, bias);
  }

  absl::StatusOr<std::vector<CacheCounts>> ReadCounters() override {
    if (controls_.counted_bytes < 0) return absl::UnimplementedError("the test has no counters");
    const uint64_t hits = controls_.counted_bytes;
    return std::vector(domains_, CacheCounts{hits, 2 * hits});
  }

  absl::Status Copy(std::span<void* const> targets, std::span<void* const> sources,
                    int64_t bytes) override {
    ATTND_TRY(real().Copy(targets, sources, bytes));
    return Injected(controls_.failing_copies);
  }

  std::unique_ptr<Buffer> Pin(std::span<char> host) override {
    return std::make_unique<CountedPin>(real().Pin(host), host, controls_);
  }

  absl::StatusOr<std::unique_ptr<Buffer>> OpenMemory(std::string_view /*handle*/, int64_t offset,
                                                     int64_t bytes) override {
    const std::span memory = std::as_writable_bytes(std::span(controls_.ipc_memory));
    if (offset + bytes > std::ssize(memory)) return absl::InvalidArgumentError("too few bytes");
    lent_ipc_memory_ = true;
    return std::make_unique<BorrowedBuffer>(&memory[offset]);
  }

  absl::StatusOr<std::unique_ptr<Signal>> OpenSignal(std::string_view /*handle*/) override {
    return std::make_unique<ControlledSignal>(controls_);
  }

  absl::Status Health() override {
    return controls_.broken ? absl::InternalError("the test broke the device") : real().Health();
  }

 private:
  absl::StatusOr<KernelTimes> Run(AttentionOp operation, const RunControl& control) {
    Tensors& tensors = operation.tensors;
    if (const std::lock_guard lock(mutex_); std::exchange(table_, tensors.pages) != tensors.pages) {
      ++controls_.new_tables;
    }
    if (lent_ipc_memory_) tensors.memory = Memory::kHost;  // The tuner's is the device's own.
    if (IsLent(tensors.indices)) tensors.indices_memory = Memory::kHost;
    return Controlled(operation, control);
  }

  absl::StatusOr<KernelTimes> Run(SelectOp operation, const RunControl& control) {
    if (lent_ipc_memory_) operation.tensors.memory = Memory::kHost;
    if (IsLent(operation.own.indices)) operation.own.indices_memory = Memory::kHost;
    auto times = Controlled(operation, control);
    if (controls_.wrong_selections) operation.own.indices[0] = -1;
    return times;
  }

  bool IsLent(const void* data) const {
    const std::vector<float>& lent = controls_.ipc_memory;
    const std::less<const void*> before;
    return !before(data, lent.data()) && before(data, lent.data() + lent.size());
  }

  absl::StatusOr<KernelTimes> Run(const auto& operation, const RunControl& control) {
    return Controlled(operation, control);
  }

  absl::StatusOr<KernelTimes> Run(const ProjectionOp& operation, const RunControl& control) {
    auto times = Controlled(operation, control);
    if (operation.bound.kernel->name() == controls_.wrong_projection_kernel)
      Spoil(operation.bound, operation.rows);
    return times;
  }

  absl::StatusOr<KernelTimes> Run(const FusedLayerOp& operation, const RunControl& control) {
    auto times = Controlled(operation, control);
    if (controls_.wrong_layers) Spoil(operation.layer.out, operation.layer.rows);
    return times;
  }

  absl::StatusOr<KernelTimes> Controlled(const Operation& operation, const RunControl& control) {
    ++controls_.runs;
    const std::atomic<bool>& held =
        control.high_priority ? controls_.hold_short : controls_.hold_long;
    Eventually([&] { return !held || control.stop.stop_requested(); });
    if (control.stop.stop_requested()) return absl::CancelledError("stopped while held");
    ATTND_ASSIGN(const KernelTimes times, RunAndWait(real(), operation, control));
    ATTND_TRY(Injected(controls_.failing_runs, controls_.run_failure));
    return times;
  }

  DeviceControls& controls_;
  const size_t domains_;
  std::mutex mutex_;
  PageTable table_;
  std::atomic<bool> lent_ipc_memory_ = false;
};

}  // namespace

RigServer::RigServer(RigOptions options) {
  const char* listed = std::getenv("ATTND_TEST_DEVICES");
  const std::string names = listed == nullptr ? "cpu" : listed;
  std::vector<Backend> backends =
      engine::OpenDevices({names.substr(0, names.find(','))}, {}).value();
  backends.resize(1);
  backends[0].runtime = std::make_shared<HeldDevice>(backends[0], device);
  if (options.all_long) backends[0].device.flops_per_second = 1;
  if (!options.projects) backends[0].projection_kernels.clear();
  if (options.before_start) options.before_start(backends[0].device, device);
  for (const auto& describe : options.others) {
    backends.push_back(std::move(engine::OpenDevices({"cpu"}, {}).value().front()));
    if (!options.projects) backends.back().projection_kernels.clear();
    describe(backends.back().device);
  }
  engine = engine::Engine::Start(std::move(backends), options.engine, metrics).value();
  if (!options.tuned.empty()) engine->workers()[0]->Adopt(options.tuned);
  options.rpc.address = "127.0.0.1:0";
  server = rpc::Server::Start(options.rpc, *engine, metrics).value();
}

RigServer::~RigServer() {
  Resume();
  server->Shutdown(Seconds(10));
}

double RigServer::Metric(const std::string& series) const {
  return MetricValue(metrics.Render(),
                     absl::StrReplaceAll(series, {{"$0", engine->workers()[0]->device().name}}));
}

}  // namespace attnd::test
