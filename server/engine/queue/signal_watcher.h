// Waits for other processes' events without holding a device or a gRPC thread.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "server/engine/queue/job.h"

namespace attnd::engine {

// Thread-safe.
class SignalWatcher {
 public:
  // Gets the outcome, and whether it may hold up the thread that it is called on.
  using Next = std::function<void(const absl::Status&, Thread)>;

  SignalWatcher();

  // Calls `next` once `signal` is ready, has failed, or `stop` is requested: on this thread if that
  // is so already. `signal` is borrowed until then.
  void After(const Signal& signal, const std::stop_token& stop, Thread thread, Next next);

 private:
  struct Wait {
    const Signal* signal;
    std::stop_token stop;
    Next next;
  };

  static bool Poll(const Wait& wait, Thread thread);
  void Work(const std::stop_token& closing);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::list<Wait> arrived_;
  std::jthread thread_;
};

}  // namespace attnd::engine
