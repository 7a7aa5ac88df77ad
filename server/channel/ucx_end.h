// The end of a channel from another machine. A layer's inputs come with its request, and every
// request is answered.
#pragma once

#include <memory>
#include <utility>

#include "dataplane/ucx.h"
#include "kernels/base/status_macros.h"
#include "server/channel/end.h"

namespace attnd::channel {

class UcxEnd final : public End {
 public:
  explicit UcxEnd(std::shared_ptr<dataplane::UcxLink> link) : link_(std::move(link)) {}

  absl::StatusOr<bool> Receive(std::string& request,
                               absl::FunctionRef<absl::Status(int64_t)> admit) override {
    ATTND_ASSIGN(const bool whole, link_->Receive(request));
    const int64_t bytes = whole ? std::ssize(request) : link_->arriving_bytes();
    if (!admitted_ && bytes > 0) ATTND_TRY(admit(bytes));
    admitted_ = !whole && bytes > 0;
    return whole;
  }
  absl::Status Answer(std::string response) override {
    return link_->Send(std::move(response), {});
  }

  uint32_t Posted(uint32_t described) const override { return described; }
  bool Abandoned() const override { return false; }
  absl::Status Deliver(std::span<const char> outputs) override { return link_->Send({}, outputs); }
  uint32_t* done_flag() const override { return nullptr; }
  absl::Status Refuse(std::string response) override { return Answer(std::move(response)); }
  void Release() override {}
  // It may not arrive, but then the end of the link tells the client.
  void Close(std::string response) override { Answer(std::move(response)).IgnoreError(); }

  absl::Status UseBuffer(std::span<char> memory) override { return link_->Register(memory); }

  void Sleep(absl::FunctionRef<bool()> ready, std::chrono::nanoseconds limit) override {
    if (!ready()) link_->Sleep(limit);
  }
  void Wake() override { link_->Wake(); }

 private:
  const std::shared_ptr<dataplane::UcxLink> link_;
  bool admitted_ = false;  // The request that is arriving.
};

}  // namespace attnd::channel
