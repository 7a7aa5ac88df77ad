#include "client/cpp/channel/mailbox_peer.h"

#include <algorithm>
#include <cstring>

#include "client/cpp/base/cuda.h"

namespace attnd::client {
namespace {

using dataplane::Flags;
using dataplane::Mailbox;

// It keeps the region too.
absl::StatusOr<std::shared_ptr<char>> MemoryFor(int gpu,
                                                const std::shared_ptr<SharedMemory>& shared) {
  std::shared_ptr<char> memory(shared, shared->memory.get());
  if (gpu == TensorView::kHost || shared->gpu != TensorView::kHost) return memory;
  return cuda::Pin(gpu, std::move(memory), shared->region.size());
}

std::string_view TextIn(const std::array<char, Mailbox::kAnswerBytes>& slot, uint32_t bytes) {
  return {slot.data(), std::min(bytes, Mailbox::kAnswerBytes)};
}

}  // namespace

absl::StatusOr<std::unique_ptr<MailboxPeer>> MailboxPeer::Open(Sharing& sharing, int gpu,
                                                               const std::string& device,
                                                               bool server_pages,
                                                               const Budget& budget) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t bytes = (int64_t{sizeof(Mailbox)} + page - 1) / page * page;
  ATTND_ASSIGN(const auto shared, sharing.Share(TensorView::kHost, "", bytes, budget));
  if (shared == nullptr) return nullptr;
  auto peer = std::make_unique<MailboxPeer>(sharing, gpu, device, server_pages);
  ATTND_ASSIGN(const std::shared_ptr<char> memory, MemoryFor(gpu, shared));
  peer->box_ = {memory, new (memory.get()) Mailbox};
  ATTND_TRY(peer->ServerPeer::Open(shared->region.handle(), budget).status());
  if (gpu != TensorView::kHost) {
    peer->watcher_ = std::jthread(std::bind_front(&MailboxPeer::Watch, peer.get()));
  }
  return peer;
}

absl::StatusOr<Area> MailboxPeer::NewArea(int64_t bytes, const Budget& budget) {
  std::shared_ptr<SharedMemory> shared;
  if (gpu_ != TensorView::kHost && shared_gpu_.value_or(gpu_) == gpu_) {
    ATTND_ASSIGN(shared, sharing_.Share(gpu_, device_, bytes, budget));
    if (shared == nullptr) shared = sharing_.ShareWithPeer(gpu_, device_, bytes, budget);
  }
  if (shared == nullptr && shared_gpu() == TensorView::kHost) {
    ATTND_ASSIGN(shared, sharing_.Share(TensorView::kHost, "", bytes, budget));
  }
  if (shared == nullptr) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the channel cannot get ", bytes, " bytes of shared memory"));
  }
  shared_gpu_ = shared->gpu;
  ATTND_ASSIGN(std::shared_ptr<char> memory, MemoryFor(gpu_, shared));
  return Area{std::move(memory), bytes, shared->region.Slice(0, 0)};
}

absl::Status MailboxPeer::AwaitMail(absl::FunctionRef<bool()> ready, const Budget& budget,
                                    bool for_layer) {
  const auto news = [&] { return ready() || box_->closed != 0; };
  const auto sleep = [&](std::chrono::nanoseconds limit) { box_->to_client.Sleep(news, limit); };
  ATTND_TRY(AwaitServer(news, sleep, budget, for_layer));
  if (ready()) return absl::OkStatus();
  const absl::Status farewell = Decode(TextIn(box_->farewell, box_->farewell_bytes)).status();
  return Break(farewell.ok() ? absl::UnavailableError("it has closed the channel") : farewell);
}

absl::Status MailboxPeer::Write(std::string_view bytes, const Budget& budget) {
  const auto room = [&] { return Mailbox::kRingBytes - (written_ - box_->read); };
  while (!bytes.empty()) {
    if (room() == 0) {
      box_->to_server.Ring();
      const auto nap = [](std::chrono::nanoseconds) { usleep(100); };
      ATTND_TRY(AwaitServer([&] { return room() > 0 || box_->closed != 0; }, nap, budget, false));
      if (box_->closed != 0) return AwaitMail([] { return false; }, budget, false);
    }
    const uint64_t first = written_ % Mailbox::kRingBytes;
    const uint64_t count = std::min({room(), bytes.size(), Mailbox::kRingBytes - first});
    std::memcpy(box_->ring.data() + first, bytes.data(), count);
    box_->written = written_ += count;
    bytes.remove_prefix(count);
  }
  box_->to_server.Ring();
  return absl::OkStatus();
}

absl::Status MailboxPeer::Describe(const v1::ChannelRequest& request, int64_t /*width*/,
                                   const Budget& budget) {
  if (request.has_begin() || request.has_attend() || request.has_project()) {
    wait_seconds_ = request.wait_seconds();
  }
  const size_t bytes = request.ByteSizeLong();
  if (bytes > INT32_MAX) return Refuse("the request has ", bytes, " bytes, which is over 2 GiB");
  const auto size = static_cast<uint32_t>(bytes);
  encoded_.resize(sizeof(size) + size);
  std::memcpy(encoded_.data(), &size, sizeof(size));
  request.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(&encoded_[sizeof(size)]));
  return Write(encoded_, budget);
}

absl::StatusOr<std::string> MailboxPeer::Exchange(const v1::ChannelRequest& request,
                                                  const Budget& budget) {
  ++asked_;
  ATTND_TRY(Describe(request, 0, budget));
  ATTND_TRY(AwaitMail([&] { return box_->answers != answers_; }, budget, false));
  ++answers_;
  return std::string(TextIn(box_->answer, box_->answer_bytes));
}

absl::Status MailboxPeer::Post(const v1::ChannelRequest& described, int64_t /*input_bytes*/,
                               const Budget& /*budget*/) {
  box_->flags.state = described.tag();
  box_->to_server.Ring();
  return absl::OkStatus();
}

absl::StatusOr<bool> MailboxPeer::Await(const Budget& budget) {
  const Flags& own = box_->flags;
  ATTND_TRY(AwaitMail([&] { return own.ends_wait(); }, budget, true));
  return own.released == 0;
}

void MailboxPeer::Watch(const std::stop_token& stop) {
  std::pair<uint64_t, uint32_t> post;
  for (absl::Time since; !stop.stop_requested() && CheckOpen().ok();
       Pause(absl::Milliseconds(20), stop)) {
    const std::pair<uint64_t, uint32_t> now_posted = {asked_, box_->flags.state};
    if (std::exchange(post, now_posted) != now_posted || box_->flags.ends_wait()) since = Now();
    if (wait_seconds_ > 0 && Now() - since > absl::Seconds(wait_seconds_.load())) {
      Break(absl::DeadlineExceededError("a layer got no answer within the step's timeout"))
          .IgnoreError();
    }
  }
}

}  // namespace attnd::client
