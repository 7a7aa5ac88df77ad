#include "kernels/gpu/call.h"

#include "kernels/base/status_macros.h"

namespace attnd::gpu {
namespace {

using Clock = std::chrono::steady_clock;

absl::StatusOr<Seconds> Between(const Event& from, const Event& to) {
  float milliseconds = 0;
  ATTND_GPU_TRY(EventElapsedTime(&milliseconds, from.get(), to.get()));
  return Seconds(milliseconds / 1e3);
}

absl::Status Enqueue(const Call& call, Work& work, Launcher& launcher) {
  const StreamContext& context = call.context;
  ATTND_GPU_TRY(EventRecord(context.launched.get(), launcher.stream()));
  ATTND_TRY(work.Enqueue(launcher));
  if (call.flag != nullptr) {
    ATTND_GPU_CHECK(WriteValue(launcher.stream(), call.flag, call.flag_value));
  }
  ATTND_GPU_TRY(EventRecord(context.finished.get(), launcher.stream()));
  return absl::OkStatus();
}

}  // namespace

Launcher::Launcher(const Call& call)
    : call_(call),
      stream_(call.context.high_priority() ? call.context.stream() : call.gpu.compute.get()),
      lock_(call.context.high_priority() ? call.gpu.high_priority_mutex : call.gpu.compute_mutex,
            std::defer_lock) {}

absl::Status Launcher::Begin() {
  if (call_.flag != nullptr) return absl::OkStatus();
  if (call_.context.high_priority()) {
    lock_.lock();
    if (EventHandle last = call_.gpu.last_high_priority) {
      ATTND_GPU_TRY(StreamWaitEvent(stream_, last, 0));
    }
    return absl::OkStatus();
  }
  ATTND_TRY(TakeTurn());
  ATTND_GPU_TRY(StreamWaitEvent(stream_, call_.context.uploaded.get(), 0));
  return absl::OkStatus();
}

void Launcher::End() {
  if (lock_) lock_.unlock();
}

absl::Status Launcher::Abandon() {
  if (!lock_ && call_.flag == nullptr) return absl::OkStatus();
  return call_.gpu.NoteWait(ATTND_GPU(StreamSynchronize)(stream_));
}

absl::Status Launcher::TakeTurn() {
  End();
  if (call_.turn != nullptr && !call_.turn->Take(call_.stop)) {
    return absl::CancelledError("stopped in the queue");
  }
  lock_.lock();
  return absl::OkStatus();
}

absl::Status Launcher::MakeWayFor(size_t piece) {
  const std::array<Event, 2>& ended = call_.context.piece_ended;
  if (piece >= 2) ATTND_TRY(call_.gpu.NoteWait(Await(ended[piece % 2])));
  if (call_.stop.stop_requested()) return absl::CancelledError("stopped between pieces");
  if (piece == 0 || call_.turn == nullptr || !call_.turn->Expired()) return absl::OkStatus();
  ATTND_TRY(call_.gpu.NoteWait(Await(ended[(piece - 1) % 2])));
  const Clock::time_point start = Clock::now();
  ATTND_TRY(TakeTurn());
  paused_ += Clock::now() - start;
  return absl::OkStatus();
}

absl::Status Launcher::InPieces(size_t count, bool overlap, Launch launch) {
  if (count == 1) return launch(0, stream_);
  const std::array<Event, 2>& ended = call_.context.piece_ended;
  const std::array streams = {stream_, overlap ? call_.gpu.overlap.get() : stream_};
  const auto follow = [&](StreamHandle later, StreamHandle earlier) -> absl::Status {
    ATTND_GPU_TRY(EventRecord(ended[1].get(), earlier));
    ATTND_GPU_TRY(StreamWaitEvent(later, ended[1].get(), 0));
    return absl::OkStatus();
  };
  const auto launch_all = [&]() -> absl::Status {
    for (size_t piece = 0; piece < count; ++piece) {
      ATTND_TRY(MakeWayFor(piece));
      ATTND_TRY(launch(piece, streams[piece % 2]));
      ATTND_GPU_TRY(EventRecord(ended[piece % 2].get(), streams[piece % 2]));
    }
    return absl::OkStatus();
  };
  if (overlap) ATTND_TRY(follow(streams[1], stream_));
  absl::Status status = launch_all();
  // A call that was stopped while it waited for its turn has nothing in flight.
  if (overlap && lock_) status.Update(follow(stream_, streams[1]));
  return status;
}

Execution::~Execution() {
  if (in_flight_) AwaitKernels().IgnoreError();
  if (call_.turn != nullptr) call_.turn->Release();
}

absl::Status Execution::Prepare() {
  const StreamContext& context = call_.context;
  // Only the device can time copies that end after this thread has issued them, or a wait for
  // another call's kernels.
  device_timed_ = !context.high_priority() || work_.CopiesIn() ||
                  (call_.in_line() && call_.gpu.last_high_priority != nullptr);
  if (device_timed_) ATTND_GPU_TRY(EventRecord(context.began.get(), context.stream()));
  const Clock::time_point began = Clock::now();
  ATTND_TRY(work_.Prepare());
  staging_ = Clock::now() - began;
  if (device_timed_) ATTND_GPU_TRY(EventRecord(context.uploaded.get(), context.stream()));
  return absl::OkStatus();
}

absl::Status Execution::Launch() {
  const StreamContext& context = call_.context;
  Launcher launcher(call_);
  ATTND_TRY(launcher.Begin());
  if (absl::Status enqueued = Enqueue(call_, work_, launcher); !enqueued.ok()) {
    ATTND_TRY(launcher.Abandon());
    return enqueued;
  }
  in_flight_ = true;
  paused_ = launcher.paused();
  if (call_.in_line()) call_.gpu.last_high_priority = context.finished.get();
  launcher.End();
  return absl::OkStatus();
}

bool Execution::KernelsEnded() const {
  const Error error = ATTND_GPU(EventQuery)(call_.context.finished.get());
  Forget(error);
  return error != ATTND_GPU(ErrorNotReady);
}

absl::Status Execution::AwaitKernels() {
  StreamContext& context = call_.context;
  // Runs on the thread that asks to stop, while this one leaves the stream context alone. A
  // high-priority call is short, and is left to end.
  const std::stop_callback use_up_tickets(call_.stop, [&] {
    if (!context.high_priority() && ATTND_GPU(SetDevice)(call_.gpu.index) == kSuccess) {
      context.CancelTickets();
    }
  });
  const Error error = Await(context.finished);
  in_flight_ = false;
  EventHandle own = context.finished.get();
  call_.gpu.last_high_priority.compare_exchange_strong(own, nullptr);
  return call_.gpu.NoteWait(error);
}

absl::StatusOr<KernelTimes> Execution::Finish() {
  ATTND_TRY(AwaitKernels());
  if (call_.turn != nullptr) call_.turn->Release();
  if (call_.stop.stop_requested()) return absl::CancelledError("stopped during the kernel");

  const StreamContext& context = call_.context;
  KernelTimes times{.copy = staging_};
  if (device_timed_) {
    ATTND_ASSIGN(times.copy, Between(context.began, context.uploaded));
    ATTND_ASSIGN(times.wait, Between(context.uploaded, context.launched));
  }
  ATTND_ASSIGN(times.kernel, Between(context.launched, context.finished));
  times.wait += paused_;
  times.kernel -= paused_;

  const Clock::time_point computed = Clock::now();
  ATTND_TRY(work_.Fetch());
  times.copy += Clock::now() - computed;
  return times;
}

}  // namespace attnd::gpu
