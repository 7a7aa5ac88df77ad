// A UcxLink on active messages. The receiver chooses where each one's bytes go.
#pragma once

#include <mutex>

#include "dataplane/ucx.h"
#include "dataplane/ucx/library.h"

namespace attnd::dataplane::ucx {

class Link final : public UcxLink {
 public:
  static absl::StatusOr<std::unique_ptr<Link>> Open(const Context& context, uint64_t key,
                                                    int64_t most_bytes);
  Link(Context context, Worker worker, uint64_t key, int64_t most_bytes);
  ~Link() override;

  // `peer` names a server's address, or a client's request. Any thread may call it, once.
  absl::Status Connect(ucp_ep_params_t peer);

  absl::Status Register(std::span<char> memory) override;
  absl::Status Send(std::string message, std::span<const char> payload) override;
  bool sending() const override { return sends_ > 0; }
  absl::StatusOr<bool> Receive(std::string& message) override;
  int64_t arriving_bytes() const override { return has_message_ ? std::ssize(message_) : 0; }
  void ExpectAt(int64_t offset) override { offset_ = offset; }
  void Sleep(std::chrono::nanoseconds limit) override;
  void Wake() override { worker_.Wake(); }

 private:
  struct Header;
  struct Outgoing;

  absl::Status Start(std::unique_ptr<Outgoing> outgoing, std::span<const char> data);
  absl::Status Arrive(std::string_view header, void* data, size_t bytes, uint64_t attributes);
  absl::Status Fetch(void* data, std::span<char> to);

  const Context context_;
  const uint64_t key_;
  const int64_t most_bytes_;
  size_t most_header_bytes_ = 0;

  std::span<char> memory_;
  std::shared_ptr<ucp_mem> registration_;
  int64_t offset_ = 0;

  std::mutex mutex_;  // Guards the use of the worker, and all that its callbacks touch.
  ucp_ep_h endpoint_ = nullptr;
  absl::Status failure_;
  int sends_ = 0;
  int fetches_ = 0;
  // A message that does not fit a header travels apart from its payload, before or after it.
  bool has_message_ = false;
  bool has_payload_ = false;
  std::string message_;
  const Worker worker_;  // Last, so that its callbacks end before the rest is destroyed.
};

}  // namespace attnd::dataplane::ucx
