// A back-end module that is the CPU, but for calls that ask for a mishap.
#include <atomic>
#include <csignal>
#include <cstring>
#include <thread>

#include <unistd.h>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/backend.h"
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

absl::StatusOr<Backend> Open(int /*index*/, const BackendOptions& options) {
  const cpu::MicroKernels portable = cpu::PortableMicroKernels();
  ATTND_ASSIGN(Backend backend, cpu::OpenBackend(options, {&portable, 1}));
  backend.runtime = std::make_shared<UnluckyDevice>(backend.runtime);
  backend.projection_kernels.clear();
  return backend;
}

}  // namespace
}  // namespace attnd::test

extern "C" const attnd::Module attnd_module = {
    ATTND_VERSION, [](const attnd::BackendOptions&) -> absl::StatusOr<int> { return 1; },
    attnd::test::Open};
