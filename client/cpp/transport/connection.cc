#include "client/cpp/transport/connection.h"

#include <algorithm>
#include <condition_variable>
#include <random>

#include "absl/random/random.h"
#include "absl/strings/cord.h"

namespace attnd::client {
namespace {

// The code stays UNAVAILABLE, since what refused may have been a relay, and a write is in doubt.
absl::Status FinalError(const absl::Status& status, const Budget& budget) {
  if (!Has(ErrorTag::kGone, status)) return status;
  return {status.code(), absl::StrCat(budget.on_state ? "cache lost: " : "", status.message())};
}

}  // namespace

bool IsInDoubt(const absl::Status& status) {
  return absl::IsDeadlineExceeded(status) || absl::IsCancelled(status) ||
         absl::IsUnavailable(status) || absl::IsInternal(status) || absl::IsUnknown(status);
}

absl::Status WithNote(const absl::Status& error, const std::string& note) {
  absl::Status noted(error.code(), absl::StrCat(error.message(), " (", note, ")"));
  error.ForEachPayload(
      [&](absl::string_view name, const absl::Cord& value) { noted.SetPayload(name, value); });
  return noted;
}

// Not from Abseil's generators, which would give forked processes the same numbers.
uint64_t RandomId() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>(1)(source);
}

void Pause(absl::Duration duration, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, absl::ToChronoNanoseconds(duration),
                                         [] { return false; });
}

absl::Status Retry(const Budget& budget, absl::FunctionRef<absl::Status()> attempt) {
  const absl::Time start = absl::Now();
  absl::Time lost_at = absl::InfiniteFuture();
  absl::Status failure;
  for (int count = 0;; ++count) {
    absl::Status status = attempt();
    const bool lost = absl::IsUnavailable(status) && !IsBusy(status);
    if (status.ok() || (!lost && !IsBusy(status))) return status;
    if (budget.on_state && IsDraining(status)) return status;
    // A full queue at the end is no refusal if an earlier attempt may have landed.
    if (absl::IsUnavailable(status) || !budget.on_state || !absl::IsUnavailable(failure)) {
      failure = status;
    }
    const absl::Time now = absl::Now();
    lost_at = lost ? std::min(lost_at, now) : absl::InfiniteFuture();
    const absl::Time end = lost ? lost_at + budget.reconnect_for : start + budget.retry_for;
    const absl::Duration pause = absl::Milliseconds(2 << std::min(count, lost ? 5 : 8)) *
                                 absl::Uniform(absl::BitGen(), 0.5, 1.5);
    if (now + pause >= std::min(end, budget.deadline)) {
      return lost ? FinalError(status, budget) : failure;
    }
    Pause(pause, budget.stop);
  }
}

absl::Status Connection::Send(const char* method, const Encoder& request, Message& response,
                              const Budget& budget) {
  absl::Status status = transport_.Send(method, request.pieces(), response, budget);
  if (!status.ok()) ForgetLimits();
  return status;
}

absl::Status Connection::Call(const char* method, const Message& request, Message& response,
                              const Budget& budget) {
  Encoder encoder;
  encoder.AddFields(request);
  return Retry(budget, [&] { return Send(method, encoder, response, budget); });
}

absl::StatusOr<PartLimits> Connection::LimitsFor(absl::FunctionRef<bool(PartLimits)> fits,
                                                 const Budget& budget) {
  if (fits(kAlwaysFits)) return kAlwaysFits;
  if (const std::lock_guard lock(mutex_); limits_) return *limits_;
  const auto status = Call<v1::GetStatusResponse>("GetStatus", v1::GetStatusRequest(), budget);
  if (!status.ok()) return status.status();
  // The queue holds a call's request and response at once, and perhaps still the last call's.
  const v1::Limits& limits = status->limits();
  const int64_t share = limits.max_queue_bytes() / 4;
  const std::lock_guard lock(mutex_);
  limits_ = {.bytes = std::min(limits.max_message_bytes(), share),
             .sequences = std::min(limits.max_sequences(), share / 1024)};
  return *limits_;
}

void Connection::ForgetLimits() {
  const std::lock_guard lock(mutex_);
  limits_.reset();
}

std::optional<int64_t> Connection::OutputsOf(uint64_t weight) {
  const std::lock_guard lock(mutex_);
  const auto found = outputs_.find(weight);
  return found == outputs_.end() ? std::nullopt : std::optional(found->second);
}

void Connection::NoteOutputs(uint64_t weight, int64_t outputs) {
  // Nothing says when another client's weight is gone. Handles are random, and so is the victim.
  constexpr size_t kMostWeights = 1 << 16;
  const std::lock_guard lock(mutex_);
  if (outputs_.size() >= kMostWeights) outputs_.erase(outputs_.begin());
  outputs_[weight] = outputs;
}

void Connection::Hold(uint64_t handle) {
  const std::lock_guard lock(mutex_);
  handles_.insert(handle);
}

void Connection::LetGo(uint64_t handle) {
  const std::lock_guard lock(mutex_);
  handles_.extract(handle);
}

bool Connection::Holds(uint64_t handle) {
  const std::lock_guard lock(mutex_);
  return handles_.contains(handle);
}

}  // namespace attnd::client
