// A short call that is made ready on its device before its inputs are, so that only its launches
// are left to do when they come.
#pragma once

#include <memory>

#include "server/engine/devices/job_runner.h"
#include "server/engine/queue/decode_queue.h"

namespace attnd::engine {

// For one thread. The call's `done` is not used.
class StagedJob {
 public:
  // Borrows all its arguments. The work is not a projection.
  StagedJob(JobRunner& runner, const DecodeQueue& short_calls, TurnQueue& turns, Job job)
      : runner_(runner), short_calls_(short_calls), turns_(turns), job_(std::move(job)) {}
  StagedJob(const StagedJob&) = delete;
  StagedJob& operator=(const StagedJob&) = delete;
  ~StagedJob();

  // As Executor::Stage. Returns whether the device has taken it.
  bool Stage(uint32_t* flag, uint32_t value);
  // Launches it, unless other calls are due before it. It must then take the queue.
  bool TryLaunch();

  // After that: blocks until it has ended.
  absl::StatusOr<Report> Finish();

 private:
  // Null for Select.
  const AttentionWork* attention() const;
  Operation Plan();

  JobRunner& runner_;
  const DecodeQueue& short_calls_;
  TurnQueue& turns_;
  Job job_;
  Report report_;
  JobRunner::Passes passes_;
  std::unique_ptr<StagedOperation> staged_;
  bool running_ = false;
};

}  // namespace attnd::engine
