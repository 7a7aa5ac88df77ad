// The server with one device, which is the CPU but for calls that ask for a mishap.
#include <atomic>
#include <csignal>
#include <cstring>
#include <thread>

#include <unistd.h>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/backend.h"
#include "server/run_server.h"
#include "tests/faulty/mishaps.h"
#include "tests/support/forwarding_device.h"

namespace attnd::test {
namespace {

class UnluckyDevice final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  std::unique_ptr<Completion> Enqueue(const Operation& operation,
                                      const RunControl& control) override {
    const auto* const attention = std::get_if<AttentionOp>(&operation);
    if (attention == nullptr) return real().Enqueue(operation, control);
    return std::make_unique<Completed>(Run(*attention, control));
  }

  absl::StatusOr<KernelTimes> Run(const AttentionOp& operation, const RunControl& control) {
    const Problem& problem = *operation.problem;
    if (problem.scale == kScaleThatBreaks) broken_ = true;
    while (problem.scale == kScaleThatHangs) pause();
    if (problem.scale == kScaleThatSuspends) {
      raise(SIGSTOP);
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
    ATTND_TRY(Health());
    ATTND_ASSIGN(const KernelTimes times, RunAndWait(real(), operation, control));
    if (problem.q_heads == kHeadsThatGiveZeros)
      std::memset(operation.tensors.out, 0, BytesOf(problem).out);
    return times;
  }

  absl::Status Health() override {
    return broken_ ? absl::InternalError("the test broke it") : absl::OkStatus();
  }

 private:
  std::atomic<bool> broken_ = false;
};

absl::StatusOr<std::vector<Backend>> OpenUnluckyCpu(const std::vector<std::string>& /*names*/,
                                                    const BackendOptions& options) {
  const cpu::MicroKernels portable = cpu::PortableMicroKernels();
  ATTND_ASSIGN(Backend backend, cpu::OpenBackend(options, {&portable, 1}));
  backend.runtime = std::make_shared<UnluckyDevice>(backend.runtime);
  backend.projection_kernels.clear();
  std::vector<Backend> backends;
  backends.push_back(std::move(backend));
  return backends;
}

}  // namespace
}  // namespace attnd::test

int main(int argc, char** argv) {
  return attnd::RunServer(argc, argv, attnd::test::OpenUnluckyCpu);
}
