#include "client/cpp/base/workers.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "client/cpp/base/fork.h"

namespace attnd::client {
namespace {

class Workers {
 public:
  void Post(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    Start(std::move(task));
  }

  // Each call in progress has a thread and a socket, so their number is limited.
  void PostCall(const void* owner, const Budget& budget, std::function<void()> call) {
    constexpr size_t kMostCalls = 256;
    const std::lock_guard lock(mutex_);
    Queue& queue = queues_[owner];
    if (queue.threads < kMostCalls) {
      Start([this, owner] { Serve(owner); });
      ++queue.threads;
    } else if (!watching_) {
      Start([this] { Watch(); });
      watching_ = true;
    }
    queue.calls.emplace_back(budget, std::move(call));
  }

  void Await(absl::Duration timeout) {
    std::unique_lock lock(mutex_);
    idle_.wait_for(lock, absl::ToChronoNanoseconds(timeout), [&] { return unfinished_ == 0; });
  }

 private:
  struct Queue {
    size_t threads = 0;
    std::list<std::pair<Budget, std::function<void()>>> calls;
  };

  void Start(std::function<void()> task) {
    if (unfinished_ >= threads_) {
      std::thread([this] { Work(); }).detach();
      ++threads_;
    }
    tasks_.push_back(std::move(task));
    ++unfinished_;
    posted_.notify_one();
  }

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

  void Serve(const void* owner) {
    std::unique_lock lock(mutex_);
    Queue& queue = queues_[owner];
    for (; !queue.calls.empty(); lock.lock()) {
      const auto next = std::move(queue.calls.front());
      queue.calls.pop_front();
      lock.unlock();
      next.second();
    }
    if (--queue.threads == 0) queues_.erase(owner);
  }

  // Runs the queued calls that must end, as they then do at once.
  void Watch() {
    for (bool more = true; more;) {
      Pause(Budget::kSlice, {});
      std::vector<std::function<void()>> ended;
      std::unique_lock lock(mutex_);
      watching_ = false;
      for (auto& [owner, queue] : queues_) {
        queue.calls.remove_if([&](auto& each) {
          return !each.first.Check().ok() && ended.emplace_back(std::move(each.second));
        });
        watching_ |= !queue.calls.empty();
      }
      more = watching_;
      lock.unlock();
      for (const auto& call : ended) call();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable idle_;
  std::deque<std::function<void()>> tasks_;
  size_t threads_ = 0;
  size_t unfinished_ = 0;
  std::map<const void*, Queue> queues_;
  bool watching_ = false;
};

}  // namespace

void StartCall(const void* owner, const CallOptions& options,
               std::function<void(const CallOptions&)> call) {
  const Budget budget(options);
  OfThisProcess<Workers>().PostCall(owner, budget,
                                    [budget, call = std::move(call)] { call(budget.Left()); });
}

void AwaitStartedCalls(absl::Duration timeout) { OfThisProcess<Workers>().Await(timeout); }

absl::Status RunDetached(const Budget& budget, std::function<void()> call) {
  const auto task = std::make_shared<std::packaged_task<void()>>(std::move(call));
  const std::future<void> done = task->get_future();
  OfThisProcess<Workers>().Post([task] { (*task)(); });
  while (done.wait_for(absl::ToChronoNanoseconds(Budget::kSlice)) != std::future_status::ready) {
    ATTND_TRY(budget.Await(-1, 0, Now()).status());
  }
  return absl::OkStatus();
}

std::vector<absl::Status> Together(size_t count, const CallOptions& options,
                                   absl::FunctionRef<absl::Status(size_t)> call) {
  std::vector<std::future<absl::Status>> ends;
  for (size_t index = count; index-- > 0;) {
    const auto task = std::make_shared<std::packaged_task<absl::Status(size_t)>>(call);
    ends.insert(ends.begin(), task->get_future());
    try {
      index == 0 ? (*task)(0) : OfThisProcess<Workers>().Post([task, index] { (*task)(index); });
    } catch (const std::system_error&) {  // No thread is to be had.
      (*task)(index);
    }
  }
  // The others use the caller's frame, so all must end before any exception is passed on.
  for (const std::future<absl::Status>& end : ends) {
    while (end.wait_for(absl::ToChronoNanoseconds(Budget::kSlice)) != std::future_status::ready) {
      if (options.interrupted) options.interrupted();  // The others ask for themselves.
    }
  }
  std::vector<absl::Status> results(count);
  std::ranges::transform(ends, results.begin(), &std::future<absl::Status>::get);
  return results;
}

}  // namespace attnd::client
