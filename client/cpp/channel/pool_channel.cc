// Pool::OpenChannel, which takes the best transport that works.
#include <iostream>

#include "attnd/pool.h"
#include "client/cpp/channel/channel_state.h"
#include "client/cpp/channel/mailbox_peer.h"
#include "client/cpp/channel/ucx_peer.h"
#include "client/cpp/state/sessions.h"

namespace attnd::client {
namespace {

using Opened = absl::StatusOr<std::unique_ptr<Carrier>>;

// Whether a slower transport may work all the same.
bool IsOfTransport(const absl::Status& error) {
  return absl::IsFailedPrecondition(error) || absl::IsUnimplemented(error) ||
         (absl::IsResourceExhausted(error) && !IsBusy(error));
}

Opened InMemory(Sharing& sharing, const v1::PoolSpec& spec, int gpu, const Budget& budget) {
  ATTND_ASSIGN(auto peer, MailboxPeer::Open(sharing, gpu, spec.device(),
                                            spec.owner() == v1::PAGE_OWNER_SERVER, budget));
  if (peer == nullptr) {
    return absl::FailedPreconditionError(sharing.RefusalOn(TensorView::kHost).message());
  }
  return PeerCarrier::Open(std::move(peer), gpu, spec, budget);
}

Opened OverUcx(const std::shared_ptr<LeaseState>& lease, const v1::PoolSpec& spec,
               const Budget& budget) {
  const std::string device = dataplane::UcxMayReachGpu() ? spec.device() : "cpu";
  ATTND_ASSIGN(auto peer,
               UcxPeer::Open(lease, device, spec.owner() == v1::PAGE_OWNER_SERVER, budget));
  return PeerCarrier::Open(std::move(peer), TensorView::kHost, spec, budget);
}

// UCX would send in the clear, and directly, what the client has asked to encrypt or to proxy.
absl::StatusOr<bool> MayChooseUcx(Connection& connection, const Budget& budget) {
  ATTND_ASSIGN(const auto status, connection.Status(budget));
  ATTND_ASSIGN(const auto tls, connection.settings()->secrets.Tls());
  return status->ucx_port() != 0 && tls == nullptr && connection.settings()->proxy.empty();
}

Opened ForHost(const std::shared_ptr<LeaseState>& lease, const v1::PoolSpec& spec, Transport wanted,
               const Budget& budget) {
  if (wanted != Transport::kAuto)
    return wanted == Transport::kUcx ? OverUcx(lease, spec, budget) : nullptr;
  ATTND_ASSIGN(const bool may, MayChooseUcx(lease->connection(), budget));
  if (!may) return nullptr;
  Opened opened = OverUcx(lease, spec, budget);
  if (!IsOfTransport(opened.status())) return opened;
  if (static std::atomic<bool> reported; !reported.exchange(true)) {
    std::cerr << absl::StrCat("attnd uses no UCX, so steps are slower: ", opened.status().message(),
                              "\n");
  }
  return nullptr;
}

}  // namespace

absl::StatusOr<Channel> Pool::OpenChannel(const ChannelOptions& wanted,
                                          const CallOptions& options) const {
  ATTND_TRY(lease()->origin().Check());
  const auto connect = [this, wanted](const Budget& budget) -> Opened {
    if (wanted.transport == Transport::kAuto || wanted.transport == Transport::kMemory) {
      Opened opened = InMemory(sessions_->sharing(), spec_, wanted.gpu, budget);
      if (wanted.transport == Transport::kMemory || !IsOfTransport(opened.status())) return opened;
    }
    if (wanted.gpu == TensorView::kHost) return ForHost(lease(), spec_, wanted.transport, budget);
    return RelayTo(OpenChannel({.transport = wanted.transport}, budget.Left()), wanted.gpu, spec_,
                   budget);
  };
  const auto diagnose = [this](const absl::Status& error, const Budget& budget) {
    if (!absl::IsUnavailable(error)) return error;
    const absl::Status found = Inspect(budget.Left()).status();
    return IsCacheLost(found) ? found : error;
  };
  return Channel::State::Open(
      {*this, spec_, handle(), *lease()->connection().settings(), connect, diagnose}, wanted.gpu,
      options);
}

}  // namespace attnd::client
