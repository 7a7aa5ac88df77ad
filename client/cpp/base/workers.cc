#include "client/cpp/base/workers.h"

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
    if (unfinished_ >= threads_) {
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

// Each call in progress has a thread and a socket, so their number is limited.
class CallQueues {
 public:
  struct Call {
    Budget budget;
    std::function<void(const CallOptions&)> run;
  };

  void Start(const void* owner, Call call) {
    const std::lock_guard lock(mutex_);
    Queue& queue = queues_[owner];
    if (queue.threads < kMostCalls) {
      workers.Post([this, owner] { Serve(owner); });
      ++queue.threads;
    } else if (!watching_) {
      workers.Post([this] { Watch(); });
      watching_ = true;
    }
    queue.calls.push_back(std::move(call));
  }

  Workers workers;

 private:
  static constexpr size_t kMostCalls = 256;

  struct Queue {
    size_t threads = 0;
    std::list<Call> calls;
  };

  void Serve(const void* owner) {
    std::unique_lock lock(mutex_);
    Queue& queue = queues_[owner];
    for (; !queue.calls.empty(); lock.lock()) {
      const Call call = std::move(queue.calls.front());
      queue.calls.pop_front();
      lock.unlock();
      call.run(call.budget.Left());
    }
    if (--queue.threads == 0) queues_.erase(owner);
  }

  // A call that must end does so as soon as it runs.
  void Watch() {
    for (std::unique_lock lock(mutex_); watching_;) {
      std::condition_variable().wait_for(lock, absl::ToChronoNanoseconds(Budget::kSlice));
      watching_ = false;
      for (auto& [owner, queue] : queues_) {
        std::erase_if(queue.calls, [&](Call& each) {
          const bool ended = !each.budget.Check().ok();
          if (ended) workers.Post([call = std::move(each)] { call.run(call.budget.Left()); });
          return ended;
        });
        watching_ |= !queue.calls.empty();
      }
    }
  }

  std::mutex mutex_;
  std::map<const void*, Queue> queues_;
  bool watching_ = false;
};

}  // namespace

void StartCall(const void* owner, const CallOptions& options,
               std::function<void(const CallOptions&)> call) {
  OfThisProcess<CallQueues>().Start(owner, {Budget(options), std::move(call)});
}

void AwaitStartedCalls(absl::Duration timeout) {
  OfThisProcess<CallQueues>().workers.Await(timeout);
}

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
      OfThisProcess<Workers>().Post([task, index] { (*task)(index); });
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
