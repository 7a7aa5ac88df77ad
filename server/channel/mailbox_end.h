// The end of a channel in shared memory.
#pragma once

#include <memory>
#include <optional>

#include "dataplane/mailbox.h"
#include "server/channel/end.h"

namespace attnd::channel {

// The client can write anything in the mailbox at any time. So each word is read once, and what
// must stay valid is kept here.
class MailboxEnd final : public End {
 public:
  explicit MailboxEnd(std::shared_ptr<dataplane::Mailbox> mailbox) : mailbox_(std::move(mailbox)) {}

  absl::StatusOr<bool> Receive(std::string& request,
                               absl::FunctionRef<absl::Status(int64_t)> admit) override;
  absl::Status Answer(std::string response) override;
  uint32_t Posted(uint32_t described) const override;
  bool Abandoned() const override { return mailbox_->flags.released != 0; }
  absl::Status Deliver(std::span<const char> outputs) override;
  uint32_t* done_flag() const override;
  absl::Status Refuse(std::string /*response*/) override { return absl::OkStatus(); }
  void Release() override;
  void Close(std::string response) override;
  absl::Status UseBuffer(std::span<char> memory) override;
  void Sleep(absl::FunctionRef<bool()> ready, std::chrono::nanoseconds limit) override {
    mailbox_->to_server.Sleep(ready, limit);
  }
  void Wake() override { mailbox_->to_server.Ring(); }

 private:
  // Moves bytes of the ring to `partial_`. Returns whether that has `size`.
  absl::StatusOr<bool> Fill(size_t size);

  const std::shared_ptr<dataplane::Mailbox> mailbox_;
  uint64_t read_ = 0;
  uint32_t answers_ = 0;
  std::optional<uint32_t> size_;  // Of the request that is coming.
  std::string partial_;
};

}  // namespace attnd::channel
