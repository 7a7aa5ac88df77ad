#include "attnd/raw_stream.h"

#include <algorithm>
#include <thread>

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include "absl/time/clock.h"
#include "client/cpp/grpc_call.h"
#include "client/cpp/servers.h"

namespace attnd::client {
namespace {

// A yield that lasts this long has given another thread a time slice, so the core is contended.
constexpr absl::Duration kLongYield = absl::Microseconds(500);
// Polling then stops for this many times the time lost, which bounds its cost.
constexpr int kBackOff = 200;
constexpr absl::Duration kLongestBackOff = absl::Seconds(2);

}  // namespace

class RawStepStream::State {
 public:
  State(Client client, StreamOptions options)
      : client_(std::move(client)), options_(std::move(options)) {}

  ~State() {
    if (!open()) return;
    const GrpcSection section;
    // A clean end keeps the stream out of the server's count of cancelled calls.
    stream_->WritesDone(Expect());
    Finish(absl::Now() + absl::Milliseconds(200)).IgnoreError();
  }

  bool open() const { return stream_ != nullptr; }
  const Origin& origin() const { return origin_; }

  absl::StatusOr<Pieces> Exchange(Pieces request, absl::Time deadline,
                                  const std::stop_token& stop) {
    const GrpcSection section;
    const bool reused = open();
    grpc::ByteBuffer sent;
    absl::Status status = stop.stop_requested() ? Stopped() : Borrow(request, sent);
    if (status.ok() && !open()) status = Open(request, deadline);
    if (status.ok()) status = WriteAndRead(sent, deadline, stop);
    if (status.ok() && failed_) {
      status = Finish(deadline, stop);
      // A server that stops ends its idle streams, and may have a successor by now.
      return reused && IsDraining(status) ? absl::UnavailableError(status.message()) : status;
    }
    // A stop that came with the answer has cancelled the stream all the same.
    if (open() && (!status.ok() || stop.stop_requested())) {
      Finish(absl::InfinitePast()).IgnoreError();
    }
    if (!status.ok()) return status;
    return received_.Take(answer_);
  }

 private:
  absl::Status WriteAndRead(const grpc::ByteBuffer& request, absl::Time deadline,
                            const std::stop_token& stop) {
    const std::stop_callback cancel(stop, [this] { context_->TryCancel(); });
    const absl::Time start = absl::Now();
    stream_->Write(request, Expect());
    stream_->Read(&answer_, Expect());
    const absl::Time poll_until = start + options_.poll_for;
    if (quick_ && start >= poll_again_at_) Poll(std::min(poll_until, deadline));
    absl::Status status = Sleep(deadline);
    quick_ = absl::Now() < poll_until;
    return status;
  }

  std::shared_ptr<Connection> ServerFor(Pieces request) const {
    ServerSet* const set = client_.server_set().get();
    if (set == nullptr) return client_.connection();
    v1::StepRequest step;
    const auto holder = Decode(request, step).ok() ? set->HolderOf(step.batch().pool()) : nullptr;
    return holder != nullptr ? holder : set->Any();
  }

  absl::Status Open(Pieces request, absl::Time deadline) {
    server_ = ServerFor(request);
    if (absl::Status status = server_->transport().CheckProcess(); !status.ok()) return status;
    context_ = std::make_unique<grpc::ClientContext>();
    const auto channel = server_->transport().Prepare(*context_, deadline);
    if (!channel.ok()) return channel.status();
    queue_ = std::make_unique<grpc::CompletionQueue>();
    // The headers go with the first request, and starting the call is then no event.
    context_->set_initial_metadata_corked(true);
    stream_ = grpc::GenericStub(*channel).PrepareCall(context_.get(), path_, queue_.get());
    stream_->StartCall(nullptr);
    failed_ = false;
    return absl::OkStatus();
  }

  // Cancels the stream if it has not ended by `deadline`, and returns why it ended.
  absl::Status Finish(absl::Time deadline, const std::stop_token& stop = {}) {
    grpc::Status status;
    stream_->Finish(&status, Expect());
    const absl::Status waited = Sleep(deadline);
    if (!waited.ok()) context_->TryCancel();
    while (pending_ > 0) NextInSlice(absl::InfiniteFuture());
    const absl::Status error = server_->transport().ErrorOf(status, *context_, stop);
    stream_.reset();
    context_.reset();
    queue_.reset();
    answer_.Clear();
    return waited.ok() ? error : waited;
  }

  // The tag of one more operation.
  void* Expect() {
    ++pending_;
    return this;
  }

  template <typename Time>
  bool Next(Time until) {
    void* tag = nullptr;
    bool ok = false;
    if (queue_->AsyncNext(&tag, &ok, until) != grpc::CompletionQueue::GOT_EVENT) return false;
    --pending_;
    failed_ |= !ok;
    return true;
  }

  bool NextInSlice(absl::Time deadline) {
    if (Next(absl::ToChronoTime(std::min(deadline, absl::Now() + GrpcSection::kSlice))))
      return true;
    const GrpcSection::Break for_forks;
    return false;
  }

  void Poll(absl::Time until) {
    while (pending_ > 0 && absl::Now() < until) {
      if (Next(gpr_inf_past(GPR_CLOCK_MONOTONIC))) continue;
      const absl::Time before = absl::Now();
      // The server's threads are often woken on this very core.
      std::this_thread::yield();
      const absl::Duration lost = absl::Now() - before;
      if (lost < kLongYield) continue;
      poll_again_at_ = before + std::min(lost * kBackOff, kLongestBackOff);
      return;
    }
  }

  absl::Status Sleep(absl::Time deadline) {
    while (pending_ > 0) {
      if (deadline > absl::InfinitePast() && NextInSlice(deadline)) continue;
      if (absl::Now() >= deadline)
        return absl::DeadlineExceededError("the step missed its deadline");
      const GrpcSection::Break for_callback;
      if (options_.interrupted && options_.interrupted()) return Stopped();
    }
    return absl::OkStatus();
  }

  const Origin origin_;
  const Client client_;
  const StreamOptions options_;
  const std::string path_ = absl::StrCat(kService, "StepStream");
  std::shared_ptr<Connection> server_;
  std::unique_ptr<grpc::CompletionQueue> queue_;
  std::unique_ptr<grpc::ClientContext> context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  grpc::ByteBuffer answer_;
  Received received_;
  int pending_ = 0;
  bool failed_ = false;
  bool quick_ = true;  // Whether the last step ended within poll_for.
  absl::Time poll_again_at_;
};

RawStepStream::RawStepStream(const Client& client, StreamOptions options)
    : state_(std::make_unique<State>(client, std::move(options))) {}
RawStepStream::RawStepStream(RawStepStream&&) noexcept = default;
RawStepStream& RawStepStream::operator=(RawStepStream&& other) noexcept {
  RawStepStream taken(std::move(other));
  state_.swap(taken.state_);
  return *this;
}

RawStepStream::~RawStepStream() {
  if (state_ != nullptr && state_->origin().inherited()) Abandon(std::move(state_));
}

absl::StatusOr<Pieces> RawStepStream::Exchange(Pieces request, absl::Time deadline,
                                               const std::stop_token& stop) {
  if (absl::Status status = state_->origin().Check(); !status.ok()) return status;
  return state_->Exchange(request, deadline, stop);
}

bool RawStepStream::open() const { return state_->open(); }

}  // namespace attnd::client
