#include "server/channel/mailbox_end.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"

namespace attnd::channel {

using dataplane::Flags;
using dataplane::Mailbox;

absl::StatusOr<bool> MailboxEnd::Fill(size_t size) {
  uint64_t waiting = mailbox_->written - read_;
  if (waiting > Mailbox::kRingBytes) return Invalid("the channel's mailbox has been overwritten");
  if (waiting == 0) return partial_.size() == size;
  while (waiting > 0 && partial_.size() < size) {
    const uint64_t first = read_ % Mailbox::kRingBytes;
    const uint64_t count = std::min({waiting, size - partial_.size(), Mailbox::kRingBytes - first});
    partial_.append(mailbox_->ring.data() + first, count);
    read_ += count;
    waiting -= count;
  }
  mailbox_->read.store(read_, std::memory_order_release);
  return partial_.size() == size;
}

absl::StatusOr<bool> MailboxEnd::Receive(std::string& request,
                                         absl::FunctionRef<absl::Status(int64_t)> admit) {
  if (!size_) {
    ATTND_ASSIGN(const bool sized, Fill(sizeof(uint32_t)));
    if (!sized) return false;
    std::memcpy(&size_.emplace(), partial_.data(), sizeof(uint32_t));
    partial_.clear();
    ATTND_TRY(admit(*size_));
    partial_.reserve(*size_);
  }
  ATTND_ASSIGN(const bool whole, Fill(*size_));
  if (!whole) return false;
  size_.reset();
  request = std::exchange(partial_, {});
  return true;
}

absl::Status MailboxEnd::Answer(std::string response) {
  mailbox_->answer_bytes = response.copy(mailbox_->answer.data(), Mailbox::kAnswerBytes);
  mailbox_->answers = ++answers_;
  mailbox_->to_client.Ring();
  return absl::OkStatus();
}

uint32_t MailboxEnd::Posted(uint32_t /*described*/) const {
  const uint32_t state = mailbox_->flags.state;
  return state < Flags::kDone ? state : 0;
}

absl::Status MailboxEnd::Deliver(std::span<const char> /*outputs*/) {
  ++mailbox_->flags.delivered;
  mailbox_->flags.state = Flags::kDone;
  mailbox_->to_client.Ring();
  return absl::OkStatus();
}

uint32_t* MailboxEnd::done_flag() const {
  return reinterpret_cast<uint32_t*>(&mailbox_->flags.state);
}

void MailboxEnd::Release() {
  mailbox_->flags.released = 1;
  mailbox_->to_client.Ring();
}

void MailboxEnd::Close(std::string response) {
  mailbox_->farewell_bytes = response.copy(mailbox_->farewell.data(), Mailbox::kAnswerBytes);
  mailbox_->closed = 1;
  Release();
}

absl::Status MailboxEnd::UseBuffer(std::span<char> /*memory*/) {
  return Invalid("buffer_bytes is set, but a channel in shared memory uses the client's regions");
}

}  // namespace attnd::channel
