// UCX's functions, and owners for its context and workers.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include <dlfcn.h>
#include <netinet/in.h>
#include <ucp/api/ucp.h>

#include "absl/status/statusor.h"

// Calls a function of the library, once a Context has been opened.
#define ATTND_UCX(name)                                                                        \
  ([] {                                                                                        \
    static const auto function =                                                               \
        reinterpret_cast<decltype(&(name))>(dlsym(::attnd::dataplane::ucx::Library(), #name)); \
    return function;                                                                           \
  }())

namespace attnd::dataplane::ucx {

// Null if it is not installed.
void* Library();

absl::Status ToStatus(ucs_status_t status, const char* doing);

struct Address {
  static absl::StatusOr<Address> Of(const std::string& host, int port);

  ucs_sock_addr_t get() const { return {reinterpret_cast<const sockaddr*>(&storage), size}; }

  sockaddr_storage storage{};
  socklen_t size = 0;
  bool loopback = false;
};

using Context = std::shared_ptr<ucp_context>;
// Unless `wants_gpu`, it makes no call to a GPU's driver, which could wait for a stream that waits
// for this thread.
absl::StatusOr<Context> OpenContext(const Address& address, bool wants_gpu);

// One thread at a time may use it, and any may wake it.
class Worker {
 public:
  // Connections that it makes show `key` to their listener.
  static absl::StatusOr<Worker> Open(const Context& context, uint64_t key);

  ucp_worker_h get() const { return worker_.get(); }
  // Until nothing more moves.
  void Progress() const;
  // Whether it has nothing to do, so that Sleep may follow.
  bool Arm() const;
  // Needs no lock.
  void Sleep(std::chrono::nanoseconds limit) const;
  void Wake() const;

 private:
  std::shared_ptr<ucp_worker> worker_;
  int events_ = -1;
};

}  // namespace attnd::dataplane::ucx
