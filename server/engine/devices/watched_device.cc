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

struct PassStop {
  std::stop_source& to;
  void operator()() const { to.request_stop(); }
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

template <typename Result>
Result WatchedDevice::Vouch(Result result) {
  if (!result.ok()) ATTND_TRY(Health());
  // The kernel that failed beside this one may have written over its pages or its outputs.
  ATTND_TRY(Refusal());
  return result;
}

// No estimate holds under an emulator or on a crowded machine. A device that stops when asked is
// alive, and an operation's inputs outlast a stop, so a late operation starts again with more time.
class WatchedDevice::WatchedCompletion final : public Completion {
 public:
  WatchedCompletion(WatchedDevice& device, Operation operation, RunControl control)
      : device_(device),
        operation_(std::move(operation)),
        control_(std::move(control)),
        attempt_(std::make_unique<Attempt>(*this, Allowance(device.info_, operation_))) {}

  bool Ready() override { return !attempt_ || attempt_->completion->Ready(); }

  absl::StatusOr<KernelTimes> Wait() override {
    for (;;) {
      absl::StatusOr<KernelTimes> times = device_.Vouch(attempt_->completion->Wait());
      const bool late = attempt_->watch.stop().stop_requested() && !control_.stop.stop_requested();
      if (!late || !absl::IsCancelled(times.status())) {
        attempt_.reset();
        return times;
      }
      const Seconds limit = attempt_->watch.limit();
      spdlog::warn("{} is slow: a call starts again after {:.1f} s (raise --hang-seconds)",
                   device_.info_.name, limit.count());
      attempt_.reset();
      attempt_ = std::make_unique<Attempt>(*this, kMoreTime * limit);
    }
  }

 private:
  // One run of the operation, which the caller or the watchdog can stop.
  struct Attempt {
    Attempt(const WatchedCompletion& owner, Seconds allowance)
        : watch(owner.device_.watchdog_, allowance),
          pass_on(owner.control_.stop, PassStop{watch.stop()}),
          turn(owner.control_.turn, watch) {
      RunControl watched = owner.control_;
      watched.stop = watch.stop().get_token();
      if (watched.turn != nullptr) watched.turn = &turn;
      completion = owner.device_.real_->Enqueue(owner.operation_, watched);
    }

    Watchdog::Watch watch;
    std::stop_callback<PassStop> pass_on;
    WatchedTurn turn;
    std::unique_ptr<Completion> completion;
  };

  WatchedDevice& device_;
  const Operation operation_;
  const RunControl control_;
  std::unique_ptr<Attempt> attempt_;
};

// It never starts again, as its client may have seen the flag and gone on.
class WatchedDevice::WatchedStage final : public StagedOperation {
 public:
  WatchedStage(WatchedDevice& device, std::unique_ptr<StagedOperation> real, Seconds allowance)
      : device_(device), watch_(device.watchdog_, allowance), real_(std::move(real)) {
    watch_.set_paused(true);
  }

  void Launch() override {
    watch_.set_paused(false);
    real_->Launch();
  }
  bool Ready() override { return real_->Ready(); }
  absl::StatusOr<KernelTimes> Wait() override { return device_.Vouch(real_->Wait()); }

 private:
  WatchedDevice& device_;
  Watchdog::Watch watch_;
  const std::unique_ptr<StagedOperation> real_;
};

// On a CPU these are plain loops on the calling thread, which can be slow but cannot hang.
template <typename Call>
auto WatchedDevice::GuardMove(int64_t bytes, const Call& call) -> decltype(call()) {
  ATTND_TRY(Refusal());
  if (!info_.is_gpu()) return Vouch(call());
  const Watchdog::Watch watch(watchdog_, AllowanceToMove(bytes));
  return Vouch(call());
}

std::unique_ptr<Completion> WatchedDevice::Enqueue(const Operation& operation,
                                                   const RunControl& control) {
  if (absl::Status refusal = Refusal(); !refusal.ok())
    return std::make_unique<Completed>(std::move(refusal));
  return std::make_unique<WatchedCompletion>(*this, operation, control);
}

std::unique_ptr<StagedOperation> WatchedDevice::Stage(const Operation& operation, uint32_t* flag,
                                                      uint32_t value) {
  if (fault_->declared()) return nullptr;
  std::unique_ptr<StagedOperation> real = real_->Stage(operation, flag, value);
  if (real == nullptr) return nullptr;
  return std::make_unique<WatchedStage>(*this, std::move(real), Allowance(info_, operation));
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
