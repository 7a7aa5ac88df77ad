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

  absl::StatusOr<KernelTimes> Run(const Problem& problem, const Tensors& tensors,
                                  std::span<const Pass> passes,
                                  const RunControl& control) override {
    if (problem.scale == kScaleThatBreaks) broken_ = true;
    while (problem.scale == kScaleThatHangs) pause();
    if (problem.scale == kScaleThatSuspends) {
      raise(SIGSTOP);
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
    ATTND_TRY(Health());
    ATTND_ASSIGN(const KernelTimes times, real().Run(problem, tensors, passes, control));
    if (problem.q_heads == kHeadsThatGiveZeros) std::memset(tensors.out, 0, BytesOf(problem).out);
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
