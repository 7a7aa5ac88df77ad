// Tells ThreadSanitizer how gRPC and Abseil order their threads. Debian's builds of them are not
// instrumented, and synchronise by atomics and futexes, which it cannot see. These definitions take
// the place of the libraries', and call them.
#include <cstdlib>
#include <cstring>

#include <dlfcn.h>
#include <grpc/grpc.h>
#include <sanitizer/tsan_interface.h>

#include "absl/synchronization/mutex.h"

namespace {

// Calls the library's function of the same name as `kOurs`. A method takes its object first.
template <auto kOurs, typename Result = void, typename... Arguments>
Result CallLibrary(Arguments... arguments) {
  static void* const theirs = [] {
    const auto ours = kOurs;
    void* address = nullptr;
    std::memcpy(static_cast<void*>(&address), static_cast<const void*>(&ours), sizeof(address));
    Dl_info symbol{};
    if (dladdr(address, &symbol) == 0 || symbol.dli_sname == nullptr) std::abort();
    return dlsym(RTLD_NEXT, symbol.dli_sname);
  }();
  return reinterpret_cast<Result (*)(Arguments...)>(theirs)(arguments...);
}

template <auto kOurs, typename Result, typename... Limit>
Result WaitUnlocked(absl::CondVar* condition, absl::Mutex* mutex, Limit... limit) {
  struct Relock {
    ~Relock() { __tsan_acquire(mutex); }
    absl::Mutex* mutex;
  } const relock{mutex};
  __tsan_release(mutex);
  return CallLibrary<kOurs, Result>(condition, mutex, limit...);
}

// A completion comes after its own operation, and after the peer's that it answers. Which that was
// is not known here, so it is put after all operations so far. Handlers that overlap stay
// unordered, and so do the server's own threads.
char operations;

grpc_event Completed(grpc_event event) {
  if (event.type != GRPC_QUEUE_TIMEOUT) __tsan_acquire(&operations);
  return event;
}

}  // namespace

// Every lock of gRPC's is one of these.
void absl::Mutex::Lock() {
  CallLibrary<&Mutex::Lock>(this);
  __tsan_acquire(this);
}

bool absl::Mutex::TryLock() {
  const bool locked = CallLibrary<&Mutex::TryLock, bool>(this);
  if (locked) __tsan_acquire(this);
  return locked;
}

void absl::Mutex::Unlock() {
  __tsan_release(this);
  CallLibrary<&Mutex::Unlock>(this);
}

void absl::CondVar::Wait(Mutex* mu) { WaitUnlocked<&CondVar::Wait, void>(this, mu); }

bool absl::CondVar::WaitWithTimeout(Mutex* mu, Duration timeout) {
  return WaitUnlocked<&CondVar::WaitWithTimeout, bool>(this, mu, timeout);
}

bool absl::CondVar::WaitWithDeadline(Mutex* mu, Time deadline) {
  return WaitUnlocked<&CondVar::WaitWithDeadline, bool>(this, mu, deadline);
}

// From an operation to its completion, gRPC passes closures through lock-free queues.
grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  __tsan_release(&operations);
  return CallLibrary<grpc_call_start_batch, grpc_call_error>(call, ops, nops, tag, reserved);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* cq, gpr_timespec deadline,
                                      void* reserved) {
  return Completed(CallLibrary<grpc_completion_queue_next, grpc_event>(cq, deadline, reserved));
}

grpc_event grpc_completion_queue_pluck(grpc_completion_queue* cq, void* tag, gpr_timespec deadline,
                                       void* reserved) {
  return Completed(
      CallLibrary<grpc_completion_queue_pluck, grpc_event>(cq, tag, deadline, reserved));
}
