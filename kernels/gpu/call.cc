#include "kernels/gpu/call.h"

#include "absl/cleanup/cleanup.h"
#include "kernels/base/status_macros.h"

namespace attnd::gpu {
namespace {

using Clock = std::chrono::steady_clock;

absl::StatusOr<Seconds> Between(const Event& from, const Event& to) {
  float milliseconds = 0;
  ATTND_GPU_TRY(EventElapsedTime(&milliseconds, from.get(), to.get()));
  return Seconds(milliseconds / 1e3);
}

absl::Status Enqueue(const StreamContext& context, Work& work, Launcher& launcher) {
  ATTND_GPU_TRY(EventRecord(context.launched.get(), launcher.stream()));
  ATTND_TRY(work.Enqueue(launcher));
  ATTND_GPU_TRY(EventRecord(context.finished.get(), launcher.stream()));
  return absl::OkStatus();
}

// Returns the time that went to other calls.
absl::StatusOr<Seconds> Compute(const Call& call, Work& work) {
  StreamContext& context = call.context;
  const absl::Cleanup release = [&] {
    if (call.turn != nullptr) call.turn->Release();
  };
  Launcher launcher(call);
  ATTND_TRY(launcher.Begin());
  if (absl::Status enqueued = Enqueue(context, work, launcher); !enqueued.ok()) {
    ATTND_TRY(launcher.Abandon());
    return enqueued;
  }
  launcher.End();

  // Runs on the thread that asks to stop, while this one leaves the stream context alone. A
  // high-priority call is short, and is left to end.
  const std::stop_callback use_up_tickets(call.stop, [&] {
    if (!context.high_priority() && ATTND_GPU(SetDevice)(call.gpu.index) == kSuccess)
      context.CancelTickets();
  });
  ATTND_TRY(call.gpu.NoteWait(Await(context.finished)));
  if (call.stop.stop_requested()) return absl::CancelledError("stopped during the kernel");
  return launcher.paused();
}

}  // namespace

Launcher::Launcher(const Call& call)
    : call_(call),
      stream_(call.context.high_priority() ? call.context.stream() : call.gpu.compute.get()),
      lock_(call.gpu.compute_mutex, std::defer_lock) {}

absl::Status Launcher::Begin() {
  if (call_.context.high_priority()) return absl::OkStatus();
  ATTND_TRY(TakeTurn());
  ATTND_GPU_TRY(StreamWaitEvent(stream_, call_.context.uploaded.get(), 0));
  return absl::OkStatus();
}

void Launcher::End() {
  if (lock_) lock_.unlock();
}

absl::Status Launcher::Abandon() {
  if (!lock_ && !call_.context.high_priority()) return absl::OkStatus();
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
  if (piece == 0 || !call_.turn->Expired()) return absl::OkStatus();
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

absl::StatusOr<KernelTimes> Execute(const Call& call, Work& work) {
  const StreamContext& context = call.context;
  // Copies through the stream context end after this thread has issued them, so only the device can
  // time them.
  const bool device_timed = !context.high_priority() || work.CopiesIn();
  if (device_timed) ATTND_GPU_TRY(EventRecord(context.began.get(), context.stream()));
  const Clock::time_point began = Clock::now();
  ATTND_TRY(work.Prepare());
  KernelTimes times{.copy = Clock::now() - began};
  if (device_timed) ATTND_GPU_TRY(EventRecord(context.uploaded.get(), context.stream()));

  ATTND_ASSIGN(const Seconds paused, Compute(call, work));
  if (device_timed) {
    ATTND_ASSIGN(times.copy, Between(context.began, context.uploaded));
    ATTND_ASSIGN(times.wait, Between(context.uploaded, context.launched));
  }
  ATTND_ASSIGN(times.kernel, Between(context.launched, context.finished));
  times.wait += paused;
  times.kernel -= paused;

  const Clock::time_point computed = Clock::now();
  ATTND_TRY(work.Fetch());
  times.copy += Clock::now() - computed;
  return times;
}

}  // namespace attnd::gpu
