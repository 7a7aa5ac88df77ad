#include "server/engine/devices/watched_device.h"

#include <spdlog/spdlog.h>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/engine/queue/estimate.h"

namespace attnd::engine {
namespace {

// How many times its last limit a call gets when it starts again.
constexpr double kMoreTime = 10;

// Stops a call's clock while others pass it. Their own clocks run, so a hang is still found.
class WatchedTurn final : public Turn {
 public:
  WatchedTurn(Turn* real, Watchdog::Watch& watch) : real_(real), watch_(watch) {}

  bool Take(const std::stop_token& stop) override {
    watch_.set_paused(true);
    const bool taken = real_->Take(stop);
    watch_.set_paused(false);
    return taken;
  }
  bool Expired() override { return real_->Expired(); }
  void Release() override { real_->Release(); }

 private:
  Turn* real_;
  Watchdog::Watch& watch_;
};

}  // namespace

void WatchedDevice::StartWatchdog() {
  const auto probe = [this] {
    const Watchdog::Watch watch(watchdog_, Seconds());
    Health().IgnoreError();
  };
  watchdog_.Start(probe, [this](Seconds elapsed) {
    fault_->Declare(absl::InternalError(absl::StrCat(info_.name, " has hung: a call has run for ",
                                                     elapsed.count(),
                                                     " s and does not stop (see --hang-seconds)")));
  });
}

absl::Status WatchedDevice::Health() {
  const absl::Status health = real_->Health();
  if (health.ok()) return absl::OkStatus();
  absl::Status cause =
      absl::InternalError(absl::StrCat(info_.name, " has failed: ", health.message()));
  fault_->Declare(cause);
  return cause;
}

absl::Status WatchedDevice::Refusal() const {
  if (!fault_->declared()) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("the server is exiting, as ", fault_->cause().message()));
}

template <typename Call>
auto WatchedDevice::Vet(const Call& call) -> decltype(call()) {
  ATTND_TRY(Refusal());
  auto result = call();
  if (!result.ok()) ATTND_TRY(Health());
  // The kernel that failed beside this one may have written over its pages or its outputs.
  ATTND_TRY(Refusal());
  return result;
}

// No estimate holds under an emulator or on a crowded machine. A device that stops when asked is
// alive, and a call's inputs outlast a stop, so lateness alone never fails it.
template <typename Call>
absl::StatusOr<KernelTimes> WatchedDevice::Guard(Seconds allowance, const RunControl& control,
                                                 const Call& call) {
  for (;;) {
    Watchdog::Watch watch(watchdog_, allowance);
    const std::stop_callback pass_on(control.stop, [&] { watch.stop().request_stop(); });
    RunControl watched = control;
    watched.stop = watch.stop().get_token();
    WatchedTurn turn(control.turn, watch);
    if (control.turn != nullptr) watched.turn = &turn;
    absl::StatusOr<KernelTimes> times = Vet([&] { return call(watched); });
    const bool late = watched.stop.stop_requested() && !control.stop.stop_requested();
    if (!late || !absl::IsCancelled(times.status())) return times;
    allowance = kMoreTime * watch.limit();
    spdlog::warn("{} is slow: a call starts again after {:.1f} s (raise --hang-seconds)",
                 info_.name, watch.limit().count());
  }
}

// On a CPU these are plain loops on the calling thread, which can be slow but cannot hang.
template <typename Call>
auto WatchedDevice::GuardMove(int64_t bytes, const Call& call) -> decltype(call()) {
  if (!info_.is_gpu()) return Vet(call);
  const Watchdog::Watch watch(watchdog_, AllowanceToMove(bytes));
  return Vet(call);
}

absl::StatusOr<KernelTimes> WatchedDevice::Run(const Problem& problem, const Tensors& tensors,
                                               std::span<const Pass> passes,
                                               const RunControl& control) {
  return Guard(Allowance(info_, problem, std::ssize(tensors.slots)), control,
               [&](auto& watched) { return real_->Run(problem, tensors, passes, watched); });
}

absl::StatusOr<KernelTimes> WatchedDevice::Project(const BoundProjection& product,
                                                   std::span<const TokenRows> rows,
                                                   const RunControl& control) {
  return Guard(Allowance(info_, product.projection), control,
               [&](auto& watched) { return real_->Project(product, rows, watched); });
}

absl::StatusOr<KernelTimes> WatchedDevice::RunLayer(const Problem& problem, const Tensors& tensors,
                                                    std::span<const Pass> passes,
                                                    const FusedLayer& layer,
                                                    const RunControl& control) {
  const Seconds allowance = Allowance(info_, layer.qkv.projection) +
                            Allowance(info_, problem, std::ssize(tensors.slots)) +
                            Allowance(info_, layer.out.projection);
  return Guard(allowance, control, [&](auto& watched) {
    return real_->RunLayer(problem, tensors, passes, layer, watched);
  });
}

absl::StatusOr<std::unique_ptr<Weight>> WatchedDevice::Pack(DType dtype, int32_t outputs,
                                                            int32_t inputs, const void* weight,
                                                            const void* bias) {
  return GuardMove(PackedBytes(dtype, outputs, inputs),
                   [&] { return real_->Pack(dtype, outputs, inputs, weight, bias); });
}

absl::StatusOr<std::unique_ptr<Buffer>> WatchedDevice::Allocate(int64_t bytes) {
  return GuardMove(bytes, [&] { return real_->Allocate(bytes); });
}

absl::StatusOr<std::unique_ptr<Buffer>> WatchedDevice::AllocateInHomes(
    int64_t bytes, std::span<const Segment> segments) {
  return GuardMove(bytes, [&] { return real_->AllocateInHomes(bytes, segments); });
}

absl::Status WatchedDevice::Gather(void* host, std::span<void* const> sources, int64_t bytes) {
  return GuardMove(std::ssize(sources) * bytes,
                   [&] { return real_->Gather(host, sources, bytes); });
}

absl::Status WatchedDevice::Scatter(std::span<void* const> targets, const void* host,
                                    int64_t bytes) {
  return GuardMove(std::ssize(targets) * bytes,
                   [&] { return real_->Scatter(targets, host, bytes); });
}

absl::Status WatchedDevice::Copy(std::span<void* const> targets, std::span<void* const> sources,
                                 int64_t bytes) {
  return GuardMove(std::ssize(targets) * bytes,
                   [&] { return real_->Copy(targets, sources, bytes); });
}

absl::StatusOr<std::unique_ptr<Buffer>> WatchedDevice::OpenMemory(std::string_view handle,
                                                                  int64_t offset, int64_t bytes) {
  return GuardMove(0, [&] { return real_->OpenMemory(handle, offset, bytes); });
}

absl::StatusOr<std::unique_ptr<Signal>> WatchedDevice::OpenSignal(std::string_view handle) {
  return GuardMove(0, [&] { return real_->OpenSignal(handle); });
}

}  // namespace attnd::engine
