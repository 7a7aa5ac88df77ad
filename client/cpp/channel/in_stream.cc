#include "client/cpp/channel/in_stream.h"

#include <algorithm>
#include <iostream>
#include <map>

#include "client/cpp/base/cuda.h"
#include "client/cpp/channel/mailbox_peer.h"
#include "client/cpp/channel/stream_flags.h"

namespace attnd::client {
namespace {

// The failure of a call that has returned, until the process's next such call reports it.
struct Unreported {
  std::mutex mutex;
  absl::Status failure;
};

// One session's channel for such calls.
struct InStream {
  ~InStream() {
    if (peer != nullptr) Close();
  }

  // Waits for the calls that are on their way, and notes if one has failed.
  void Close() {
    const std::unique_ptr<MailboxPeer> closing = std::move(peer);
    devices.clear();
    cuda::AwaitNotedWork();
    if (closing->delivered() == std::exchange(posts, 0)) return;
    const absl::Status cause = closing->End(false, Budget(kCleanupOptions)).status();
    const std::string text = absl::StrCat(
        "an earlier call on a GPU's stream has failed, and its output has NaN: ", cause.message());
    std::cerr << absl::StrCat("attnd: ", text, "\n");
    Unreported& unreported = OfThisProcess<Unreported>();
    const std::lock_guard lock(unreported.mutex);
    unreported.failure = absl::AbortedError(text);
  }

  absl::Status TakeFailure() {
    if (peer != nullptr && (!peer->CheckOpen().ok() || peer->flags()->released != 0)) Close();
    Unreported& unreported = OfThisProcess<Unreported>();
    const std::lock_guard lock(unreported.mutex);
    return std::exchange(unreported.failure, absl::OkStatus());
  }

  std::unique_ptr<MailboxPeer> peer;
  StreamFlags flags;
  uint32_t tag = 0;
  uint64_t posts = 0;
  absl::Time next_try;                         // To open it, after a refusal.
  std::map<std::string, std::string> devices;  // That ran each call that has succeeded.
};

std::string KeyOf(const v1::ChannelRequest& call, const Tensors& tensors) {
  std::string key = call.SerializeAsString();
  for (const auto member : kMembers) key += HeaderOf(tensors.*member).SerializeAsString() + '\n';
  return key += std::to_string(tensors.q.gpu);
}

void Fill(Operands& operands, v1::ChannelRequest& call) {
  auto& [q, k, v, indices, bias, weights] = operands.inputs;
  if (call.has_project()) {
    if (q) *call.mutable_project()->mutable_x() = std::move(q->header);
    *call.mutable_project()->mutable_regions() = std::move(operands.regions);
    return;
  }
  v1::AttendRequest& attend = *call.mutable_attend();
  if (q) *attend.mutable_q() = std::move(q->header);
  if (k) *attend.mutable_k() = std::move(k->header);
  if (v) *attend.mutable_v() = std::move(v->header);
  if (bias) *attend.mutable_bias() = std::move(bias->header);
  *attend.mutable_regions() = std::move(operands.regions);
}

}  // namespace

bool GoesInStream(const CallOptions& options, const Tensors& tensors) {
  return options.in_stream && !tensors.indices && std::ranges::all_of(kMembers, [&](auto member) {
           const TensorView& view = tensors.*member;
           return !view || (view.gpu != TensorView::kHost && view.bytes() > 0);
         });
}

absl::StatusOr<v1::Execution> RunInStream(
    Sessions& sessions, v1::ChannelRequest call, const Tensors& tensors, const Budget& budget,
    absl::FunctionRef<absl::StatusOr<v1::Execution>()> blocking) {
  constexpr size_t kMostCalls = 256;
  constexpr size_t kMostKeyBytes = 64 << 10;
  const std::string key = KeyOf(call, tensors);
  if (key.size() > kMostKeyBytes) return blocking();
  const int gpu = tensors.q.gpu;
  ATTND_ASSIGN(const bool capturing, cuda::IsCapturing(gpu, tensors.q.stream));
  if (capturing) return absl::UnimplementedError("a graph cannot capture Attend or Project");
  std::shared_ptr<Session> session = sessions.Take();
  std::shared_ptr<void>& kept = session->in_stream[gpu];
  if (kept == nullptr) kept = std::make_shared<InStream>();
  InStream& own = *static_cast<InStream*>(kept.get());
  ATTND_TRY(own.TakeFailure());

  if (const auto known = own.devices.find(key); known != own.devices.end()) {
    if (own.peer == nullptr && Now() >= own.next_try) {
      own.peer = MailboxPeer::Open(sessions.sharing(), gpu, "", true, budget).value_or(nullptr);
      if (own.peer != nullptr) {
        ATTND_ASSIGN(own.flags, StreamFlags::Of(gpu, *own.peer->flags()));
      } else {
        own.next_try = Now() + absl::Seconds(10);
      }
    }
    const auto send = [&](Operands& operands) {
      Fill(operands, call);
      call.set_tag(own.tag = NextTag(own.tag));
      call.set_on_stream(true);
      call.set_wait_seconds(WaitSeconds(budget));
      ATTND_TRY(own.peer->Describe(call, 0, budget));
      ++own.posts;
      return own.flags.Enqueue(tensors.q.stream, own.tag, /*waits=*/true);
    };
    ATTND_ASSIGN(const bool enqueued,
                 own.peer == nullptr
                     ? false
                     : session->staging.RunInStream(tensors, known->second, budget, send));
    if (enqueued) return v1::Execution();
  }
  session = nullptr;  // So that the call takes it, and its region.
  ATTND_ASSIGN(v1::Execution execution, blocking());
  session = sessions.Take();
  auto* const same = static_cast<InStream*>(session->in_stream[gpu].get());
  if (same != nullptr && session->staging.uses_gpu()) {
    if (same->devices.size() == kMostCalls) same->devices.clear();
    same->devices[key] = execution.device();
  }
  return execution;
}

}  // namespace attnd::client
