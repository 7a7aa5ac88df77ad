#include "client/cpp/transport/fork.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include <dlfcn.h>
#include <fcntl.h>
#include <grpc/fork.h>
#include <grpc/grpc.h>
#include <grpcpp/grpcpp.h>
#include <pthread.h>
#include <sys/mman.h>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace attnd::client {
namespace {

// gRPC reads this setting once, from the environment, which is safe to change only before main.
// Only 1.51 is known to leave it to the program to call its fork handlers.
bool EnableForkSupport() noexcept {
  constexpr char kVariable[] = "GRPC_ENABLE_FORK_SUPPORT";
  if (std::getenv(kVariable) != nullptr || !grpc::Version().starts_with("1.51.")) return false;
  setenv(kVariable, "1", 1);
  const bool in_time = grpc_is_initialized() == 0;
  unsetenv(kVariable);
  return in_time;
}

const bool kForkSupport = EnableForkSupport();

// A GrpcSection holds this lock shared, and a fork holds it exclusively.
pthread_rwlock_t gate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
thread_local int section_depth = 0;
thread_local bool gate_closed = false;
thread_local bool grpc_paused = false;
bool grpc_usable = true;
bool forked = false;

// The function that gives a forked child its own poller. gRPC 1.51 stores only one, and opening the
// first channel overwrites it with the function of a poller that carries no calls.
using ResetPoller = void (*)();
ResetPoller reset_poller = nullptr;
void (*set_reset_poller)(ResetPoller) = nullptr;

struct Mappings {
  struct Entry {
    int64_t size;
    int file;
  };

  std::mutex mutex;
  std::map<void*, Entry> entries;
};

Mappings& SharedMappings() {
  static auto* const mappings = new Mappings;
  return *mappings;
}

std::vector<std::filesystem::path> List(const char* folder) {
  std::vector<std::filesystem::path> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator each(folder, error), end; each != end;
       each.increment(error)) {
    paths.push_back(each->path());
  }
  return paths;
}

// grpc_prefork would wait forever for the threads of the program's own gRPC server or callbacks.
bool RunsOtherGrpcThreads() {
  return std::ranges::any_of(List("/proc/self/task"), [](const std::filesystem::path& thread) {
    std::string name;
    std::ifstream(thread / "comm") >> name;
    return name.starts_with("grpcpp_") || name.starts_with("nexting_") ||
           name.starts_with("grpc_health");
  });
}

void BeforeFork() {
  const timespec deadline = absl::ToTimespec(absl::Now() + absl::Seconds(5));
  gate_closed = pthread_rwlock_timedwrlock(&gate, &deadline) == 0;
  grpc_paused = gate_closed && reset_poller != nullptr && grpc_usable && !RunsOtherGrpcThreads();
  if (grpc_paused) grpc_prefork();
  SharedMappings().mutex.lock();
}

void AfterForkInParent() {
  SharedMappings().mutex.unlock();
  if (grpc_paused) grpc_postfork_parent();
  if (gate_closed) pthread_rwlock_unlock(&gate);
}

// Returns whether gRPC has started threads and a poller of the child's own.
bool RestartGrpc() {
  const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
  std::vector<int> inherited;
  for (const auto& path : List("/proc/self/fd")) inherited.push_back(std::stoi(path.filename()));
  const size_t threads = List("/proc/self/task").size();
  set_reset_poller(reset_poller);
  grpc_postfork_child();
  // It has closed the parent's sockets, but an inherited channel may still write to their numbers.
  for (const int number : inherited) {
    if (fcntl(number, F_GETFD) < 0) dup3(null, number, O_CLOEXEC);
  }
  close(null);
  return List("/proc/self/task").size() > threads;
}

void AfterForkInChild() {
  Mappings& mappings = SharedMappings();
  for (const auto& [memory, entry] : mappings.entries) {
    constexpr int kFlags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mmap(memory, entry.size, PROT_READ | PROT_WRITE, kFlags, entry.file, 0) == MAP_FAILED) {
      mprotect(memory, entry.size, PROT_READ);
    }
    close(entry.file);
  }
  mappings.entries.clear();
  mappings.mutex.unlock();
  gate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
  forked = true;
  grpc_usable = grpc_paused && RestartGrpc();
}

// It also keeps gRPC initialised, so that no fork happens while gRPC is shutting down.
bool WatchForks() {
  const bool first = grpc_is_initialized() == 0;
  grpc_init();
  // grpc_core::Fork has no public header.
  void* const get = dlsym(RTLD_DEFAULT, "_ZN9grpc_core4Fork30GetResetChildPollingEngineFuncEv");
  void* const set = dlsym(RTLD_DEFAULT, "_ZN9grpc_core4Fork30SetResetChildPollingEngineFuncEPFvvE");
  if (kForkSupport && first && get != nullptr && set != nullptr) {
    reset_poller = reinterpret_cast<ResetPoller (*)()>(get)();
    set_reset_poller = reinterpret_cast<void (*)(ResetPoller)>(set);
  }
  if (kForkSupport) {
    // With fork support, closing the last channel edits a static list in gRPC. One of gRPC's
    // threads may do that after exit has destroyed the list, so this channel stays. It never
    // connects.
    [[maybe_unused]] static const auto* const idle = new std::shared_ptr<grpc::Channel>(
        grpc::CreateChannel("unix:/dev/null", grpc::InsecureChannelCredentials()));
  }
  return pthread_atfork(BeforeFork, AfterForkInParent, AfterForkInChild) == 0;
}

}  // namespace

absl::Status OwningProcess::Check() const {
  if (!inherited()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the client belongs to process ", pid_, ": a forked process must make a client of its own"));
}

GrpcSection::GrpcSection() {
  [[maybe_unused]] static const bool watching = WatchForks();
  if (section_depth++ == 0) pthread_rwlock_rdlock(&gate);
}

GrpcSection::~GrpcSection() {
  if (--section_depth == 0) pthread_rwlock_unlock(&gate);
}

GrpcSection::Break::Break() : depth_(std::exchange(section_depth, 0)) {
  if (depth_ > 0) pthread_rwlock_unlock(&gate);
}

GrpcSection::Break::~Break() {
  if (depth_ > 0) pthread_rwlock_rdlock(&gate);
  section_depth = depth_;
}

absl::Status CheckGrpcUsable() {
  if (grpc_usable) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "gRPC could not be restarted in this forked process: fork before the first call, or exec");
}

bool IsForkedChild() { return forked; }

absl::Status PrivatizeOnFork(void* memory, int64_t size, int file) {
  const int copy = fcntl(file, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) return absl::ResourceExhaustedError("no descriptor is left for shared memory");
  const std::lock_guard lock(SharedMappings().mutex);
  SharedMappings().entries[memory] = {size, copy};
  return absl::OkStatus();
}

void StopPrivatizing(void* memory) {
  const std::lock_guard lock(SharedMappings().mutex);
  if (const auto entry = SharedMappings().entries.extract(memory)) close(entry.mapped().file);
}

}  // namespace attnd::client
