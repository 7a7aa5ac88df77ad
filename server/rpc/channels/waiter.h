// How a channel's thread waits: it polls for a while, and then sleeps between looks at whether the
// channel, its lease and its client are still there.
#pragma once

#include <optional>
#include <stop_token>

#include "server/channel/end.h"
#include "server/rpc/channels/terms.h"

namespace attnd::rpc {

// It borrows its arguments.
class ChannelWaiter {
 public:
  ChannelWaiter(const ChannelTerms& terms, channel::End& end, const std::stop_token& stop)
      : terms_(terms), end_(end), stop_(stop), wake_(stop, Waker{end}) {}

  // While work is open, each wait ends after `seconds`, unless that is 0, or once the client has
  // stopped renewing its lease.
  absl::Status BeginWork(double seconds);
  void EndWork() { limit_.reset(); }

  // Returns whether ready() came to hold while it polled. A GPU's stream is waited for longer.
  bool Poll(absl::FunctionRef<bool()> ready, bool on_stream) const;
  // Unless `on_stream`, what makes ready() hold must wake the end. `held` gives the bytes
  // that the wait keeps from other clients. If they are many, it ends at the stall limit.
  absl::Status Sleep(
      absl::FunctionRef<bool()> ready, bool on_stream,
      absl::FunctionRef<int64_t()> held = [] { return 0; }) const;

  // Why the channel must close, if it must.
  absl::Status CheckOpen() const;

 private:
  struct Waker {
    channel::End& end;
    void operator()() const { end.Wake(); }
  };

  const ChannelTerms& terms_;
  channel::End& end_;
  const std::stop_token stop_;
  const std::stop_callback<Waker> wake_;
  std::optional<Seconds> limit_;
};

}  // namespace attnd::rpc
