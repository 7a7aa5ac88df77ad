// Keeps gRPC polling its sockets for a short while after a step, since the next layer's follows
// soon. Waking a thread that sleeps takes up to 100 us in a virtual machine.
#pragma once

#include <chrono>

namespace attnd::rpc {

// Until `time` from now, no thread of this process sleeps in epoll_wait. Thread-safe.
void KeepPolling(std::chrono::microseconds time);

}  // namespace attnd::rpc
