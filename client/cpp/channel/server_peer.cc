#include "client/cpp/channel/server_peer.h"

#include "absl/cleanup/cleanup.h"
#include "kernels/base/spin.h"

namespace attnd::client {

ServerPeer::~ServerPeer() {
  EndWrite();
  if (stream_ != nullptr) stream_->EndStream();
}

absl::StatusOr<v1::OpenChannelResponse> ServerPeer::Open(uint64_t mailbox, const Budget& budget) {
  v1::OpenChannelRequest request;
  request.set_lease(lease_->handle());
  request.set_mailbox(mailbox);
  Encoder encoder;
  encoder.AddFields(request);
  v1::OpenChannelResponse response;
  Connection& connection = lease_->connection();
  ATTND_TRY(connection.Failed([&] {
    ATTND_ASSIGN(stream_, connection.Open("OpenChannel", false, budget));
    return stream_->Exchange(encoder.pieces(), Reply{response}, budget);
  }()));
  return response;
}

absl::Status ServerPeer::CheckOpen() {
  std::unique_lock lock(mutex_);
  if (broken_) return cause_;
  const absl::Status open = stream_->CheckOpen();
  lock.unlock();
  return open.ok() ? open : Break(open);
}

absl::Status ServerPeer::Break(const absl::Status& cause) {
  const std::lock_guard lock(mutex_);
  if (broken_) return cause_;
  cause_ = lease_->connection().Failed(cause);
  stream_ = nullptr;
  const std::shared_ptr<dataplane::Flags> own = flags();
  if (own != nullptr) delivered_ = own->delivered;
  broken_ = true;
  if (own != nullptr) own->released = 1;
  return cause_;
}

absl::Status ServerPeer::AwaitServer(absl::FunctionRef<bool()> ready,
                                     absl::FunctionRef<void(std::chrono::nanoseconds)> sleep,
                                     const Budget& budget, bool for_layer) {
  constexpr absl::Duration kBetweenLooks = absl::Milliseconds(20);
  const absl::Time start = Now();
  const bool is_long = for_layer && last_layer_ > budget.poll_for;
  absl::Time poll_at = is_long ? start + last_layer_ - budget.poll_for / 2 : start;
  for (absl::Time now = start, next_look = start + kBetweenLooks / 4; !ready(); now = Now()) {
    if (now >= poll_at) {
      poll_at = absl::InfiniteFuture();
      if (ThisThreadsSpinner().YieldingUntil(ready, absl::ToChronoNanoseconds(budget.poll_for)))
        break;
    } else if (now >= std::min(next_look, budget.deadline)) {
      const absl::Status going = budget.Await(-1, 0, now).status();
      ATTND_TRY(going.ok() ? CheckOpen() : Break(going));
      next_look = now + kBetweenLooks;
    } else {
      sleep(absl::ToChronoNanoseconds(std::min({poll_at, next_look, budget.deadline}) - now));
    }
  }
  if (for_layer) last_layer_ = Now() - start;
  return absl::OkStatus();
}

absl::StatusOr<v1::ChannelResponse> ServerPeer::Decode(std::string_view answer) {
  v1::ChannelResponse response;
  if (!response.ParseFromArray(answer.data(), static_cast<int>(answer.size()))) {
    return absl::InternalError("the channel's answer cannot be read");
  }
  if (response.code() == 0) return response;
  const absl::Status error(static_cast<absl::StatusCode>(response.code()), response.message());
  return response.busy() ? Tagged(ErrorTag::kBusy, error) : error;
}

absl::StatusOr<v1::ChannelResponse> ServerPeer::Ask(const v1::ChannelRequest& request,
                                                    const Budget& budget) {
  if (broken_) return CheckOpen();
  ATTND_ASSIGN(const std::string answer, Exchange(request, budget));
  absl::StatusOr<v1::ChannelResponse> response = Decode(answer);
  // A new stream may have a newer token.
  if (absl::IsUnauthenticated(response.status())) return Break(response.status());
  return response;
}

absl::StatusOr<bool> ServerPeer::Begin(const Batch& batch, int64_t /*layer_bytes*/,
                                       const Budget& budget) {
  Connection& connection = lease_->connection();
  const auto fits = [&, bytes = batch->ByteSizeLong()](PartLimits limits) {
    return batch->sequences_size() <= limits.sequences && std::cmp_less(bytes, limits.bytes / 2);
  };
  ATTND_ASSIGN(const PartLimits limits, connection.LimitsFor(fits, budget));
  if (!fits(limits)) return false;

  v1::ChannelRequest request;
  request.set_wait_seconds(WaitSeconds(budget));
  v1::BeginStep& begin = *request.mutable_begin();
  // The channel, and so its recordings, then outlasts the token that opened it.
  if (transport() == Transport::kMemory) {
    ATTND_ASSIGN(*begin.mutable_token(), connection.settings()->secrets.Token());
  }
  if (server_pages_) {
    begin.mutable_order()->set_number(lease_->numbers().Next());
  } else {
    ATTND_ASSIGN(*begin.mutable_order(), BeginWrite(connection, batch->pool(), budget));
    write_.emplace(batch->pool(), begin.order());
  }
  // Its tables are too large to copy at every step.
  begin.unsafe_arena_set_allocated_batch(const_cast<v1::StepBatch*>(batch.get()));
  const absl::Cleanup give_back = [&] { std::ignore = begin.unsafe_arena_release_batch(); };
  absl::Status begun = Ask(request, budget).status();
  if (begun.ok()) return true;
  EndWrite();
  return begun;
}

absl::StatusOr<v1::Execution> ServerPeer::End(bool commit, const Budget& budget) {
  v1::ChannelRequest request;
  request.mutable_end()->set_undo(!commit);
  absl::StatusOr<v1::ChannelResponse> response = Ask(request, budget);
  EndWrite();
  ATTND_TRY(response.status());
  return std::move(*response->mutable_execution());
}

void ServerPeer::EndWrite() {
  if (write_) client::EndWrite(write_->first, write_->second, /*settled=*/!broken_);
  write_.reset();
}

}  // namespace attnd::client
