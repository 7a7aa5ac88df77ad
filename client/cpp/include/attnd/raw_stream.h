// The StepStream RPC as an exchange of bytes, for bindings that serialize for themselves.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <stop_token>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/client.h"

namespace attnd::client {

// One serialized message: these pieces, end to end.
using Pieces = std::span<const std::string_view>;

struct StreamOptions {
  // How long to poll for a response before sleeping, which spends a core to save a wake-up. After a
  // step that took longer than this, the next one sleeps at once, and so do all for a while when
  // the core is contended.
  absl::Duration poll_for = absl::Milliseconds(1);
  // If set, the waiting thread calls it twenty times a second, and true cancels the step. It lets
  // an interpreter see its signals.
  std::function<bool()> interrupted;
};

// It does not number writes, retry calls or fence regions. All of its work is done on the calling
// thread, and one thread may use it at a time. Among several servers it opens on the one where its
// client made the first request's pool, and stays there until an error.
class RawStepStream {
 public:
  explicit RawStepStream(const Client& client, StreamOptions options = {});
  RawStepStream(RawStepStream&&) noexcept;
  RawStepStream& operator=(RawStepStream&&) noexcept;
  ~RawStepStream();

  // Sends one StepRequest, which is borrowed until the return, and waits for its StepResponse,
  // which stays valid until the next exchange. Any error closes the stream, and the next exchange
  // opens a new one. A stream that broke gives UNAVAILABLE.
  absl::StatusOr<Pieces> Exchange(Pieces request, absl::Time deadline = absl::InfiniteFuture(),
                                  const std::stop_token& stop = {});

  // While this is false, the next request needs a batch.
  bool open() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace attnd::client
