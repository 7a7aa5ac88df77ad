// The server's end of a channel. It moves bytes and flags, and knows nothing of what they mean.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace attnd::channel {

// For one thread, except Wake. Only Sleep blocks. An error means that the channel is of no more
// use.
class End {
 public:
  virtual ~End() = default;

  // Returns whether a whole request has come, and then `request` has it: the server's own copy.
  // `admit` is asked for each request's size.
  virtual absl::StatusOr<bool> Receive(std::string& request,
                                       absl::FunctionRef<absl::Status(int64_t)> admit) = 0;
  virtual absl::Status Answer(std::string response) = 0;

  // The tag of the layer whose inputs are in place, or 0. `described` is that of the last request.
  virtual uint32_t Posted(uint32_t described) const = 0;
  // Whether the client has given up its step.
  virtual bool Abandoned() const = 0;
  // Hands back a layer whose outputs are complete.
  virtual absl::Status Deliver(std::span<const char> outputs) = 0;
  // The word to which a GPU may write Flags::kDone, in place of Deliver. Null if there is none.
  virtual uint32_t* done_flag() const = 0;
  // In place of Deliver, for a layer of a step that has failed.
  virtual absl::Status Refuse(std::string response) = 0;
  // Ends the waits of a client whose step has failed.
  virtual void Release() = 0;
  // Tells the client why it is served no more.
  virtual void Close(std::string response) = 0;

  // Takes the memory that tensors arrive in, for a client that shares none.
  virtual absl::Status UseBuffer(std::span<char> memory) = 0;

  // Returns once there may be news, at Wake, after `limit`, or at once if ready().
  virtual void Sleep(absl::FunctionRef<bool()> ready, std::chrono::nanoseconds limit) = 0;
  virtual void Wake() = 0;
};

}  // namespace attnd::channel
