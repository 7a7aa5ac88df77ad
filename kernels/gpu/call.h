// The course of one call on a GPU: copy in, compute, copy out. It times each, and cancels.
#pragma once

#include <atomic>
#include <mutex>
#include <stop_token>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/api/backend.h"
#include "kernels/gpu/kernels/latent/launch.h"
#include "kernels/gpu/kernels/select/launch.h"
#include "kernels/gpu/stream_context.h"
#include "kernels/gpu/table_cache.h"

namespace attnd::gpu {

// What the calls of one GPU share.
struct Gpu {
  int index = 0;
  int multiprocessors = 0;
  double flops_per_second = 1;
  std::vector<ScoreSpec> score_kernels;  // Fastest first. The last takes every problem.
  HeadProductLauncher multiply_heads = nullptr;
  // Kernels that are of low priority share one stream: each fills the GPU, and its time is then its
  // own.
  std::mutex compute_mutex;
  Stream compute;
  Stream overlap;  // For every second piece of a launch.
  // Each high-priority call has its own stream, so that it copies while the one before it computes.
  // Its kernels wait for that one's. The mutex is held while a call launches.
  std::mutex high_priority_mutex;
  // Marks the end of the last such call's kernels. Null once that call has been waited for.
  std::atomic<EventHandle> last_high_priority = nullptr;
  // The last error of a wait for kernels. Even where the runtime could go on, a kernel that has
  // died may have written anywhere.
  std::atomic<Error> fault = kSuccess;

  // Takes what such a wait has returned.
  absl::Status NoteWait(Error error) {
    if (error != kSuccess) fault.store(error);
    return ToStatus(error, "the kernel");
  }
};

// What a call borrows.
struct Call {
  Gpu& gpu;
  StreamContext& context;
  TableCache& tables;
  const std::stop_token& stop;
  Turn* turn;     // May be null.
  Seconds piece;  // 0 for a call that is not to be cut.
  // Of a staged call: what the GPU writes after the kernels, and its address for the word.
  void* flag = nullptr;
  uint32_t flag_value = 0;

  // Whether it takes its place in the order of high-priority calls.
  bool in_line() const { return context.high_priority() && flag == nullptr; }
};

// A call's hold on the stream that it computes on.
class Launcher {
 public:
  using Launch = absl::FunctionRef<absl::Status(size_t piece, StreamHandle stream)>;

  explicit Launcher(const Call& call);

  // Blocks until the call may launch kernels.
  absl::Status Begin();
  // Lets the next call enqueue behind this one.
  void End();
  // In place of End after an error. Waits for what the call has launched.
  absl::Status Abandon();

  // What is launched on it runs after all that the call has launched so far.
  StreamHandle stream() const { return stream_; }
  // Launches the pieces, and lets other calls have the GPU between them. With several it blocks, as
  // only two are ever in flight. With `overlap`, one fills the multiprocessors that the one before
  // it leaves, so that a call that is alone loses no time at the cuts.
  absl::Status InPieces(size_t count, bool overlap, Launch launch);
  // The time between pieces that went to other calls.
  Seconds paused() const { return paused_; }

 private:
  absl::Status TakeTurn();
  absl::Status MakeWayFor(size_t piece);

  const Call& call_;
  const StreamHandle stream_;
  std::unique_lock<std::mutex> lock_;
  Seconds paused_{};
};

// What a call computes. Each method is called once, in this order.
class Work {
 public:
  virtual ~Work() = default;

  // Whether Prepare will copy tensors through the stream context's chunks.
  virtual bool CopiesIn() const = 0;
  // Puts all that the kernels need within their reach, in the stream context's stream order.
  virtual absl::Status Prepare() = 0;
  // Launches the kernels, and waits only between the pieces of one.
  virtual absl::Status Enqueue(Launcher& launcher) = 0;
  // Completes the outputs, once the kernels have ended.
  virtual absl::Status Fetch() = 0;
};

// Takes one call's work through its stages. It borrows both arguments.
class Execution {
 public:
  Execution(const Call& call, Work& work) : call_(call), work_(work) {}
  Execution(const Execution&) = delete;
  Execution& operator=(const Execution&) = delete;
  // Leaves no kernel running.
  ~Execution();

  // Stages the inputs. Call each of the others only if those before it have succeeded.
  absl::Status Prepare();
  absl::Status Launch();
  bool KernelsEnded() const;
  // Waits for the kernels, and fetches the outputs.
  absl::StatusOr<KernelTimes> Finish();

 private:
  absl::Status AwaitKernels();

  const Call& call_;
  Work& work_;
  bool device_timed_ = false;  // Whether events time the copies in and the wait.
  bool in_flight_ = false;
  Seconds staging_{};
  Seconds paused_{};  // The time between pieces that went to other calls.
};

}  // namespace attnd::gpu
