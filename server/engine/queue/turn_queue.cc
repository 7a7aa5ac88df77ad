#include "server/engine/queue/turn_queue.h"

#include <algorithm>
#include <memory>
#include <system_error>
#include <tuple>
#include <utility>

#include <spdlog/spdlog.h>

namespace attnd::engine {
namespace {

using scheduler::FairShare;
using scheduler::LongCall;

// About what a long call gets of a device while short ones are passing it.
constexpr double kShareBesideShortCalls = 1.0 / 8;

}  // namespace

// It belongs to the queue from Post until it is removed from the order.
class TurnQueue::Call final : public LongCall, public Turn {
 public:
  Call(TurnQueue& queue, const LongCall& call, std::stop_token stop, Task task)
      : LongCall(call), stop(std::move(stop)), task(std::move(task)), queue_(queue) {}

  bool Take(const std::stop_token& until) override { return queue_.Take(*this, until); }
  bool Expired() override { return queue_.Expired(); }
  void Release() override { queue_.Release(*this); }

  const std::stop_token stop;
  Task task;
  std::condition_variable_any granted;

 private:
  TurnQueue& queue_;
};

TurnQueue::TurnQueue(int concurrent_calls) : order_(concurrent_calls), idle_threads_(1) {
  threads_.emplace_back([this](const std::stop_token& closing) { Work(closing); });
}

TurnQueue::~TurnQueue() {
  std::unique_lock lock(mutex_);
  emptied_.wait(lock, [this] { return order_.calls().empty(); });
}

void TurnQueue::Post(IdentityKey identity, Seconds estimate, std::stop_token stop, Task task) {
  auto call =
      std::make_unique<Call>(*this, LongCall{identity, estimate}, std::move(stop), std::move(task));
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Settle();
  order_.Add(*call);
  std::ignore = call.release();
  if (running_ != nullptr && review_.load() == Clock::time_point::max()) Grant(running_, now);
  Dispatch();
}

void TurnQueue::FlushStopped() {
  std::vector<std::unique_ptr<Call>> stopped;
  {
    const std::lock_guard lock(mutex_);
    for (LongCall* each : order_.calls()) {
      auto* const call = static_cast<Call*>(each);
      if (call->state == LongCall::State::kQueued && call->stop.stop_requested()) {
        stopped.emplace_back(call);
      }
    }
    if (stopped.empty()) return;
    for (const auto& call : stopped) order_.Remove(*call);
    Dispatch();
  }
  for (const auto& call : stopped) call->task(nullptr);
}

int TurnQueue::load() const {
  const std::lock_guard lock(mutex_);
  return static_cast<int>(order_.calls().size());
}

bool TurnQueue::BeginShort(IdentityKey identity) {
  const std::lock_guard lock(mutex_);
  Settle();
  if (!order_.MayPass(identity, running_)) return false;
  order_.Serve(identity);
  ++short_launches_;
  return true;
}

void TurnQueue::EndShort(std::span<const Job> jobs, Seconds elapsed) {
  // No call is free, and the estimates may all be 0.
  constexpr Seconds kLeast(1e-6);
  Seconds estimated{};
  for (const Job& job : jobs) estimated += job.estimate.whole + kLeast;
  const std::lock_guard lock(mutex_);
  Settle();
  --short_launches_;
  Seconds time = elapsed;
  // A launch that failed has no report, and its calls then ran one by one.
  if (const auto& report = jobs.front().result; report.ok() && report->calls == std::ssize(jobs)) {
    time = report->plan + report->copy + report->compute;
  }
  for (const Job& job : jobs) {
    order_.Charge(job.call.identity, time * ((job.estimate.whole + kLeast) / estimated), running_);
  }
}

FairShare TurnQueue::share() const {
  const std::lock_guard lock(mutex_);
  return order_.share();
}

void TurnQueue::Work(const std::stop_token& closing) {
  std::unique_lock lock(mutex_);
  LongCall* next = nullptr;
  while (startable_.wait(lock, closing, [&] { return (next = order_.NextToStart()) != nullptr; })) {
    const std::unique_ptr<Call> call(static_cast<Call*>(next));
    call->state = LongCall::State::kStarted;
    --idle_threads_;
    Dispatch();
    lock.unlock();
    std::exchange(call->task, nullptr)(call.get());
    call->Release();
    lock.lock();
    ++idle_threads_;
    order_.Remove(*call);
    if (order_.calls().empty()) emptied_.notify_all();
  }
}

bool TurnQueue::Take(Call& call, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const Clock::time_point now = Settle();
  call.state = LongCall::State::kReady;
  if (running_ == nullptr || running_ == &call) {
    GrantNext(now);
  } else if (order_.NextToRun() == &call) {
    review_ = now;
  }
  if (call.granted.wait(lock, stop, [&] { return running_ == &call; })) return true;
  call.state = LongCall::State::kStarted;
  return false;
}

bool TurnQueue::Expired() {
  const Clock::time_point review = review_.load(std::memory_order_relaxed);
  if (review == Clock::time_point::max() || Clock::now() < review) return false;
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Settle();
  if (now < review_.load()) return false;  // Another of the call's threads has just asked.
  if (order_.NextToRun() != running_) return true;
  Grant(running_, now);
  Dispatch();
  return false;
}

void TurnQueue::Release(Call& call) {
  const std::lock_guard lock(mutex_);
  if (running_ != &call) return;
  const Clock::time_point now = Settle();
  call.state = LongCall::State::kStarted;
  GrantNext(now);
}

Clock::time_point TurnQueue::Settle() {
  const Clock::time_point now = Clock::now();
  const Seconds time = now - std::exchange(settled_, now);
  if (running_ == nullptr) return now;
  order_.Charge(*running_, short_launches_ > 0 ? kShareBesideShortCalls * time : time);
  // A call that is alone keeps its turn without being chosen again, so it is served here.
  if (review_.load() == Clock::time_point::max()) order_.Serve(running_->identity);
  return now;
}

void TurnQueue::Grant(Call* call, Clock::time_point now) {
  running_ = call;
  review_ = order_.calls().size() == 1
                ? Clock::time_point::max()
                : now + std::chrono::duration_cast<Clock::duration>(FairShare::kQuantum);
  if (call == nullptr) return;
  order_.Serve(call->identity);
  call->granted.notify_one();
}

void TurnQueue::GrantNext(Clock::time_point now) {
  Grant(static_cast<Call*>(order_.NextToRun()), now);
}

void TurnQueue::Dispatch() {
  if (order_.calls().empty()) return emptied_.notify_all();
  if (order_.NextToStart() == nullptr) return;
  if (idle_threads_ > 0) return startable_.notify_one();
  try {
    threads_.emplace_back([this](const std::stop_token& closing) { Work(closing); });
    ++idle_threads_;
  } catch (const std::system_error& error) {
    spdlog::debug("a call waits for another's thread: {}", error.what());
  }
}

}  // namespace attnd::engine
