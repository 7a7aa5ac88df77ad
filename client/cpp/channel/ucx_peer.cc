#include "client/cpp/channel/ucx_peer.h"

#include <algorithm>

namespace attnd::client {
namespace {

bool NamesLoopback(std::string_view host) {
  return host.starts_with("127.") || host == "localhost" || host == "::1";
}

absl::Status Unreached(const absl::Status& cause) {
  return absl::FailedPreconditionError(
      absl::StrCat("UCX does not reach the server: ", cause.message()));
}

}  // namespace

absl::StatusOr<std::unique_ptr<UcxPeer>> UcxPeer::Open(const std::shared_ptr<LeaseState>& lease,
                                                       const std::string& device, bool server_pages,
                                                       const Budget& budget) {
  // A firewall may drop the connection without a word.
  constexpr absl::Duration kToConnect = absl::Seconds(5);
  ATTND_ASSIGN(const auto status, lease->connection().Status(budget));
  const std::string dialled = Target(lease->connection().address()).host;
  const std::string& host = status->ucx_host().empty() ? dialled : status->ucx_host();
  if (status->ucx_port() == 0) {
    return absl::FailedPreconditionError("the server was started without --ucx-listen");
  }
  if (NamesLoopback(host) && !NamesLoopback(dialled)) {
    return absl::FailedPreconditionError("the server's --ucx-listen is its own loopback");
  }
  auto peer = std::make_unique<UcxPeer>(lease, device, server_pages);
  ATTND_ASSIGN(const v1::OpenChannelResponse opened, peer->ServerPeer::Open(0, budget));
  auto link = dataplane::ConnectByUcx(host, status->ucx_port(), opened.key());
  if (!link.ok()) return Unreached(link.status());
  peer->link_ = *std::move(link);
  Budget greeting = budget;
  greeting.deadline = std::min(budget.deadline, Now() + kToConnect);
  const absl::Status answered = peer->End(false, greeting).status();
  ATTND_TRY(absl::IsCancelled(answered) ? answered : budget.Check());
  if (!answered.ok()) return Unreached(answered);
  return peer;
}

absl::StatusOr<Area> UcxPeer::NewArea(int64_t bytes, const Budget& budget) {
  ATTND_ASSIGN(std::shared_ptr<char> memory, MapPrivate(bytes));
  v1::ChannelRequest request;
  request.mutable_buffer()->set_bytes(bytes);
  request.mutable_buffer()->set_device(device_);
  ATTND_ASSIGN(const v1::ChannelResponse response, Ask(request, budget));
  const absl::Status registered = link_->Register(std::span(memory.get(), bytes));
  if (!registered.ok()) return Break(registered);
  memory_ = memory;
  Area area{std::move(memory), bytes};
  area.region.set_region(response.region().region());
  return area;
}

absl::Status UcxPeer::Pump(Until until, const Budget& budget) {
  absl::Status moved;
  const auto ready = [&] {
    if (!due_ || !moved.ok()) return true;
    const absl::StatusOr<bool> received = link_->Receive(answer_);
    moved = received.status();
    due_ = !received.value_or(false);
    return !due_ || !moved.ok() || (until == Until::kSent && !link_->sending());
  };
  const auto sleep = [&](std::chrono::nanoseconds limit) { link_->Sleep(limit); };
  ATTND_TRY(AwaitServer(ready, sleep, budget, until == Until::kLayerIsBack));
  return moved.ok() ? moved : Break(moved);
}

absl::StatusOr<std::string> UcxPeer::Exchange(const v1::ChannelRequest& request,
                                              const Budget& budget) {
  ATTND_TRY(Pump(Until::kAnswered, budget));  // A step may be abandoned with a layer in flight.
  ATTND_TRY(Post(request, 0, budget));
  ATTND_TRY(Pump(Until::kAnswered, budget));
  return std::move(answer_);
}

absl::Status UcxPeer::Post(const v1::ChannelRequest& described, int64_t input_bytes,
                           const Budget& budget) {
  link_->ExpectAt(input_bytes);
  const absl::Status sent =
      link_->Send(described.SerializeAsString(), std::span(memory_.get(), input_bytes));
  if (!sent.ok()) return Break(sent);
  due_ = true;
  return link_->sending() ? Pump(Until::kSent, budget) : absl::OkStatus();
}

absl::StatusOr<bool> UcxPeer::Await(const Budget& budget) {
  ATTND_TRY(Pump(Until::kLayerIsBack, budget));
  return answer_.empty();
}

}  // namespace attnd::client
