// Messages between machines through UCX, which picks RDMA or TCP. The library is loaded at its
// first use. Without it, or in a build that had no headers for it, listening and connecting fail.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace attnd::dataplane {

// One end of a connection. The two ends take turns: each sends a message only after it has received
// the other's. For one thread, except Wake.
class UcxLink {
 public:
  virtual ~UcxLink() = default;

  // Registers the memory that payloads are sent from and received into, in place of the last. It is
  // borrowed until the next call, and may be a GPU's if the context reaches that.
  virtual absl::Status Register(std::span<char> memory) = 0;
  // Starts to send a message and its payload, which is borrowed until the answer.
  virtual absl::Status Send(std::string message, std::span<const char> payload) = 0;
  virtual bool sending() const = 0;
  // Moves bytes. Returns whether a whole message has come, and then `message` has it and its
  // payload is in the registered memory. An error is final.
  virtual absl::StatusOr<bool> Receive(std::string& message) = 0;
  // The size of the message that has begun to come, or 0.
  virtual int64_t arriving_bytes() const = 0;
  // Where in that memory the next payload goes.
  virtual void ExpectAt(int64_t offset) = 0;

  // Returns when there may be bytes to move, at Wake, or after `limit`.
  virtual void Sleep(std::chrono::nanoseconds limit) = 0;
  virtual void Wake() = 0;
};

// Thread-safe, and it must outlive its links.
class UcxListener {
 public:
  virtual ~UcxListener() = default;

  virtual int port() const = 0;
  // The server's end for the one client that will connect with `key`. All others are turned away.
  // It takes messages of at most `most_bytes`.
  virtual absl::StatusOr<std::shared_ptr<UcxLink>> Await(uint64_t key, int64_t most_bytes) = 0;
  virtual bool reaches_cuda() const = 0;
};

// Whether this process's settings let payloads go to and from the server's GPU. Both ends need
// that. With any other scheme, UCX finds no way there from a client that leaves out the GPU's
// transports.
inline bool UcxMayReachGpu() {
  const char* const scheme = std::getenv("UCX_RNDV_SCHEME");
  return scheme != nullptr && std::string_view(scheme) == "get_zcopy";
}

// A host that is loopback keeps all of UCX's sockets there. Port 0 takes a free one.
absl::StatusOr<std::unique_ptr<UcxListener>> ListenForUcx(const std::string& host, int port);
// It does not wait for the server.
absl::StatusOr<std::unique_ptr<UcxLink>> ConnectByUcx(const std::string& host, int port,
                                                      uint64_t key);

}  // namespace attnd::dataplane
