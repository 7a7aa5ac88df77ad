// The threads that wait for sockets, and run what arrives on them.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include <sys/epoll.h>

#include "absl/container/flat_hash_map.h"
#include "kernels/base/descriptor.h"
#include "kernels/base/spin.h"

namespace attnd::rpc {

// All threads wait on one epoll set, and each takes one event at a time. So a call runs on the
// thread that read it, and delays no other. All methods are thread-safe.
class EventLoop {
 public:
  using Clock = std::chrono::steady_clock;
  using Task = std::function<void()>;

  explicit EventLoop(int threads);
  // Drops the tasks that have not started.
  ~EventLoop();

  // Runs `on_ready` once when the descriptor can be read, and once more after each Rearm. It may
  // also run with nothing to read.
  void Watch(int descriptor, Task on_ready);
  void Rearm(int descriptor, bool also_writable = false) const;
  void Forget(int descriptor);

  void Post(Task task);
  // From a task that is about to end: its thread runs this one next, and no other is woken.
  static void Continue(Task task);

  // From a task: for `time` from now its thread polls in place of sleeping, unless another is
  // polling or wants its core. Waking a thread takes up to 100 us in a virtual machine.
  static void KeepPolling(std::chrono::microseconds time);

 private:
  void Control(int operation, int descriptor, uint32_t events) const;
  void Work();
  bool Poll(epoll_event& event);
  Task TaskFor(int descriptor);

  const Descriptor epoll_;
  const Descriptor doorbell_;  // Always readable, and armed while tasks are posted.
  std::atomic<bool> stopping_ = false;

  std::mutex mutex_;
  absl::flat_hash_map<int, Task> watched_;
  std::deque<Task> posted_;

  std::mutex poller_;
  Spinner<Clock> spinner_;  // Guarded by `poller_`.

  std::vector<std::jthread> threads_;
};

}  // namespace attnd::rpc
