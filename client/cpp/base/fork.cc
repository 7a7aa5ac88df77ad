#include "client/cpp/base/fork.h"

#include <cstring>
#include <map>
#include <mutex>

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"

namespace attnd::client {
namespace {

struct Mapping {
  int64_t size;
  void* snapshot = MAP_FAILED;
};

constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constinit std::atomic<pid_t> this_process = 0;
constinit std::mutex mappings_mutex;

std::map<void*, Mapping>& Mappings() {
  static auto* const mappings = new std::map<void*, Mapping>;
  return *mappings;
}

void BeforeFork() {
  mappings_mutex.lock();
  for (auto& [memory, mapping] : Mappings()) {
    mapping.snapshot = mmap(nullptr, mapping.size, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping.snapshot != MAP_FAILED) std::memcpy(mapping.snapshot, memory, mapping.size);
  }
}

void AfterForkInParent() {
  for (const auto& [memory, mapping] : Mappings()) {
    if (mapping.snapshot != MAP_FAILED) munmap(mapping.snapshot, mapping.size);
  }
  mappings_mutex.unlock();
}

void AfterForkInChild() {
  this_process = getpid();
  for (const auto& [memory, mapping] : Mappings()) {
    const auto& [size, snapshot] = mapping;
    // Without memory for a copy, the child must still not write to its parent's.
    if (mremap(snapshot, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, memory) == MAP_FAILED) {
      mprotect(memory, size, PROT_READ);
    }
  }
  Mappings().clear();
  mappings_mutex.unlock();
}

}  // namespace

// Each step asks several times, and getpid is a system call.
pid_t OwningProcess::Current() {
  [[maybe_unused]] static const int watching = [] {
    this_process = getpid();
    return pthread_atfork(BeforeFork, AfterForkInParent, AfterForkInChild);
  }();
  return this_process;
}

absl::Status OwningProcess::Check() const {
  if (!inherited()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the client belongs to process ", pid_, ": a forked process must make a client of its own"));
}

void CopyOnFork(void* memory, int64_t size) {
  const std::lock_guard lock(mappings_mutex);
  Mappings()[memory] = {size};
}

void StopCopying(void* memory) {
  const std::lock_guard lock(mappings_mutex);
  Mappings().erase(memory);
}

}  // namespace attnd::client
