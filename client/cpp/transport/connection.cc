#include "client/cpp/transport/connection.h"

#include <algorithm>

namespace attnd::client {
namespace {

std::string PathOf(const char* method) {
  return absl::StrCat(*method == '/' ? "" : "/attnd.v1.Attnd/", method);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Link>> Connection::Open(const char* method, bool unary,
                                                       const Budget& budget) {
  ATTND_TRY(settings_->valid);
  ATTND_TRY(settings_->secrets.Token().status());
  ATTND_TRY(budget.Check());
  ATTND_ASSIGN(Socket socket, Socket::Connect(target_, *settings_, budget));
  auto link = std::make_unique<Link>(std::move(socket), *settings_);
  ATTND_TRY(link->Begin(PathOf(method), unary, budget));
  return link;
}

absl::Status Connection::Failed(const absl::Status& status) {
  if (status.ok()) return status;
  if (const std::lock_guard lock(mutex_); !IsBusy(status)) status_ = nullptr;
  const std::string who = "attnd at " + address();
  if (IsDraining(status)) return Reworded(who + " is draining: ", status);
  if (absl::IsUnavailable(status)) return Reworded(who + " is unavailable: ", status);
  const bool unnamed = absl::IsDeadlineExceeded(status) || Has(ErrorTag::kFinal, status);
  return unnamed ? Reworded(who + ": ", status) : status;
}

std::unique_ptr<Link> Connection::TakeIdle() {
  for (const std::lock_guard lock(mutex_); !idle_.empty();) {
    std::unique_ptr<Link> link = std::move(idle_.back());
    idle_.pop_back();
    if (link->Reusable()) return link;
    status_ = nullptr;
  }
  return nullptr;
}

absl::Status Connection::Exchange(const char* method, Pieces request, Reader reader,
                                  const Budget& budget) {
  constexpr size_t kMostIdle = 16;
  ATTND_TRY(settings_->origin.Check());
  absl::StatusOr<std::unique_ptr<Link>> link = TakeIdle();
  if (*link == nullptr || !(*link)->Begin(PathOf(method), true, budget).ok()) {
    link = Open(method, true, budget);
  }
  if (!link.ok()) return Failed(link.status());
  const absl::Status status = (*link)->Exchange(request, reader, budget);
  if (const std::lock_guard lock(mutex_); !(*link)->broken() && idle_.size() < kMostIdle) {
    idle_.push_back(*std::move(link));
  }
  return Failed(status);
}

absl::Status Connection::Call(const char* method, const Message& request, const Reply& reply,
                              const Budget& budget) {
  Encoder encoder;
  encoder.AddFields(request);
  return Retry(budget, [&] { return Send(method, encoder, reply, budget); });
}

absl::StatusOr<std::shared_ptr<const v1::GetStatusResponse>> Connection::Status(
    const Budget& budget) {
  ATTND_TRY(settings_->origin.Check());
  if (const std::lock_guard lock(mutex_); status_ != nullptr) return status_;
  const auto status = std::make_shared<v1::GetStatusResponse>();
  ATTND_TRY(Call("GetStatus", v1::GetStatusRequest(), {*status}, budget));
  const std::lock_guard lock(mutex_);
  return status_ = status;
}

absl::StatusOr<PartLimits> Connection::LimitsFor(absl::FunctionRef<bool(PartLimits)> fits,
                                                 const Budget& budget) {
  if (fits(kAlwaysFits)) return kAlwaysFits;
  ATTND_ASSIGN(const auto status, Status(budget));
  // The queue holds a call's request and response at once, and perhaps still the last call's.
  const v1::Limits& limits = status->limits();
  const int64_t share = limits.max_queue_bytes() / 4;
  return PartLimits{.bytes = std::min(limits.max_message_bytes(), share),
                    .sequences = std::min(limits.max_sequences(), share / 1024)};
}

std::optional<WeightFacts> Connection::FactsOf(uint64_t weight) {
  const std::lock_guard lock(mutex_);
  const auto found = weights_.find(weight);
  return found == weights_.end() ? std::nullopt : std::optional(found->second);
}

void Connection::NoteFacts(uint64_t weight, WeightFacts facts) {
  // Nothing says when another client's weight is gone. Handles are random, and so is the victim.
  constexpr size_t kMostWeights = 1 << 16;
  const std::lock_guard lock(mutex_);
  if (weights_.size() >= kMostWeights) weights_.erase(weights_.begin());
  weights_[weight] = std::move(facts);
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

// A clean end keeps the stream out of the server's count of cancelled calls.
Stream::~Stream() {
  if (open()) link_->EndStream();
}

absl::Status Stream::Exchange(Pieces request, Reader reader, const Budget& budget) {
  ATTND_TRY(server_->settings()->origin.Check());
  const bool reused = open();
  if (!reused) {
    absl::StatusOr<std::unique_ptr<Link>> link = server_->Open("StepStream", false, budget);
    if (!link.ok()) return server_->Failed(link.status());
    link_ = *std::move(link);
  }
  absl::Status status = link_->Exchange(request, reader, budget);
  if (!status.ok() || link_->broken()) link_ = nullptr;
  // There may be a newer token by now, or a successor to a server that has ended its idle streams.
  if (reused && (absl::IsUnauthenticated(status) || IsDraining(status))) {
    status = Tagged(ErrorTag::kBusy, absl::UnavailableError(status.message()));
  }
  return server_->Failed(status);
}

}  // namespace attnd::client
