#include "client/cpp/base/fork.h"

#include <cstring>
#include <map>
#include <mutex>

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"

namespace attnd::client {
namespace {

struct Mapping {
  int64_t size;
  int file;
  Inherit how;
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
    if (mapping.how != Inherit::kSnapshot) continue;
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
    const auto& [size, file, how, snapshot] = mapping;
    const void* const own =
        snapshot != MAP_FAILED
            ? mremap(snapshot, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, memory)
            : mmap(memory, size, kReadWrite, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file, 0);
    if (own == MAP_FAILED) mprotect(memory, size, PROT_READ);
    close(file);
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

absl::Status PrivatizeOnFork(void* memory, int64_t size, int file, Inherit how) {
  if (how == Inherit::kShared) return absl::OkStatus();
  const int copy = fcntl(file, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) return absl::ResourceExhaustedError("no descriptor is left for shared memory");
  const std::lock_guard lock(mappings_mutex);
  Mappings()[memory] = {size, copy, how};
  return absl::OkStatus();
}

void StopPrivatizing(void* memory) {
  const std::lock_guard lock(mappings_mutex);
  if (const auto entry = Mappings().extract(memory)) close(entry.mapped().file);
}

}  // namespace attnd::client
