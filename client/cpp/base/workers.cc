#include "client/cpp/base/workers.h"

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "client/cpp/base/fork.h"

namespace attnd::client {
namespace {

template <size_t kMostThreads>
class Workers {
 public:
  void Post(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    if (unfinished_ >= threads_ && threads_ < kMostThreads) {
      std::thread([this] { Work(); }).detach();
      ++threads_;
    }
    tasks_.push_back(std::move(task));
    ++unfinished_;
    posted_.notify_one();
  }

  void Await(absl::Duration timeout) {
    std::unique_lock lock(mutex_);
    idle_.wait_for(lock, absl::ToChronoNanoseconds(timeout), [&] { return unfinished_ == 0; });
  }

 private:
  void Work() {
    std::unique_lock lock(mutex_);
    while (posted_.wait_for(lock, std::chrono::seconds(10), [&] { return !tasks_.empty(); })) {
      std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
      if (--unfinished_ == 0) idle_.notify_all();
    }
    --threads_;
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable idle_;
  std::deque<std::function<void()>> tasks_;
  size_t threads_ = 0;
  size_t unfinished_ = 0;
};

using CallWorkers = Workers<256>;
// A call waits for its parts, so these must never queue.
using PartWorkers = Workers<SIZE_MAX>;

}  // namespace

void StartCall(const CallOptions& options, std::function<void(const CallOptions&)> call) {
  OfThisProcess<CallWorkers>().Post(
      [budget = Budget(options), call = std::move(call)] { call(budget.Left()); });
}

void AwaitStartedCalls(absl::Duration timeout) { OfThisProcess<CallWorkers>().Await(timeout); }

std::vector<absl::Status> Together(size_t count, const CallOptions& options,
                                   absl::FunctionRef<absl::Status(size_t)> call) {
  // The others use this frame, so it must outlast them whatever happens.
  const auto guarded = [&](size_t index) {
    try {
      return call(index);
    } catch (const std::exception& error) {
      return absl::InternalError(error.what());
    }
  };
  std::vector<std::future<absl::Status>> others;
  for (size_t index = 1; index < count; ++index) {
    const auto task = std::make_shared<std::packaged_task<absl::Status(size_t)>>(guarded);
    others.push_back(task->get_future());
    try {
      OfThisProcess<PartWorkers>().Post([task, index] { (*task)(index); });
    } catch (const std::system_error&) {  // No thread is to be had.
      (*task)(index);
    }
  }
  std::vector<absl::Status> results = {guarded(0)};
  for (std::future<absl::Status>& other : others) {
    while (other.wait_for(absl::ToChronoNanoseconds(Budget::kSlice)) != std::future_status::ready) {
      if (options.interrupted) options.interrupted();  // The others ask for themselves.
    }
    results.push_back(other.get());
  }
  return results;
}

}  // namespace attnd::client
