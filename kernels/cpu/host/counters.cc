#include "kernels/cpu/host/counters.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <string>
#include <system_error>

#include <linux/perf_event.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/host/memory.h"

namespace attnd::cpu {
namespace {

// Linux passes shared counters on every few milliseconds.
constexpr uint64_t kMostUncountedNs = 1'000'000'000;
// More than any core's own caches hold.
constexpr int64_t kProbeBytes = 4 << 20;
// Enough to outlast another program's turn at the counters.
constexpr int kMostProbes = 16;

// UNIMPLEMENTED where there is nothing that an operator could change.
absl::Status Refusal(int error) {
  const std::string failure =
      absl::StrCat("perf_event_open failed (", std::generic_category().message(error), ")");
  if (error == EACCES || error == EPERM) {
    int level = 0;
    std::ifstream("/proc/sys/kernel/perf_event_paranoid") >> level;
    return absl::PermissionDeniedError(
        level > 2 ? absl::StrCat(failure, ": kernel.perf_event_paranoid is ", level,
                                 ", but must be 2 or less")
                  : absl::StrCat(failure, ": a container's seccomp profile may forbid it"));
  }
  if (error == ENOSYS) {
    return absl::UnimplementedError(absl::StrCat(failure, ": the kernel or emulator lacks it"));
  }
  if (error == ENOENT || error == ENODEV || error == EOPNOTSUPP) {
    return absl::UnimplementedError(
        absl::StrCat(failure, ": there are no cache counters, as in many virtual machines"));
  }
  return absl::FailedPreconditionError(failure);
}

// A large machine's events would take most of the usual 1,024 from the server's sockets.
void MakeRoomForFiles(size_t files) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur += std::min<rlim_t>(files, limit.rlim_max - limit.rlim_cur);
  setrlimit(RLIMIT_NOFILE, &limit);
}

absl::Status CauseTraffic() {
  ATTND_ASSIGN(const std::unique_ptr<Buffer> buffer, AllocateResident(kProbeBytes));
  auto* const bytes = static_cast<volatile char*>(buffer->data());
  for (int64_t at = 0; at < kProbeBytes; at += 64) bytes[at] = 1;
  return absl::OkStatus();
}

void RaiseTo(uint64_t& count, double bytes) {
  count = std::max(count, static_cast<uint64_t>(std::max(bytes, 0.0)));
}

}  // namespace

void Tally::Add(const Reading& reading, std::span<const CacheEvent> events) {
  const uint64_t enabled = reading.enabled_ns - last_.enabled_ns;
  const uint64_t running = reading.running_ns - last_.running_ns;
  if (running == 0) {
    starved_ = enabled > kMostUncountedNs;
    return;
  }
  // The model has stood in for a starved thread, and a moment says little of so long a time.
  const double scale = starved_ ? 1 : static_cast<double>(enabled) / static_cast<double>(running);
  last_.counts.resize(events.size());
  for (size_t i = 0; i < events.size(); ++i) {
    const double count = scale * static_cast<double>(reading.counts[i] - last_.counts[i]);
    hit_bytes_ += count * events[i].hit_bytes;
    miss_bytes_ += count * events[i].miss_bytes;
    has_counted_ = has_counted_ || count > 0;
  }
  starved_ = false;
  last_ = reading;
}

// Its events are one group, so that they count over the same times and may be subtracted.
class Counters::Thread {
 public:
  explicit Thread(int domain) : domain(domain) {}
  ~Thread() {
    for (const int file : files_) close(file);
  }

  // An emulator or a hypervisor may grant events that never count, so this makes some happen.
  absl::Status Open(std::span<const CacheEvent> events) {
    for (const CacheEvent& event : events) {
      perf_event_attr attributes{};
      attributes.size = sizeof(attributes);
      attributes.type = event.type;
      attributes.config = event.config;
      attributes.read_format =
          PERF_FORMAT_GROUP | PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING;
      attributes.disabled = files_.empty() ? 1 : 0;
      attributes.exclude_kernel = attributes.exclude_hv = 1;
      const int64_t leader = files_.empty() ? -1 : files_.front();
      const int64_t file =
          syscall(SYS_perf_event_open, &attributes, 0L, -1L, leader, PERF_FLAG_FD_CLOEXEC);
      if (file < 0) return Refusal(errno);
      files_.push_back(static_cast<int>(file));
    }
    if (ioctl(files_.front(), PERF_EVENT_IOC_ENABLE, 0) != 0) return Refusal(errno);
    for (int probe = 0; probe < kMostProbes && !tally.has_counted(); ++probe) {
      ATTND_TRY(CauseTraffic());
      ATTND_TRY(Update(events));
    }
    return absl::OkStatus();
  }

  absl::Status Update(std::span<const CacheEvent> events) {
    constexpr int kHeader = 3;  // The number of events, and the two times.
    std::vector<uint64_t> words(kHeader + events.size());
    const size_t bytes = words.size() * sizeof(uint64_t);
    if (read(files_.front(), words.data(), bytes) != static_cast<ssize_t>(bytes)) {
      return absl::UnavailableError("a worker's perf events could not be read");
    }
    tally.Add({words[1], words[2], {words.begin() + kHeader, words.end()}}, events);
    return absl::OkStatus();
  }

  const int domain;
  Tally tally;

 private:
  std::vector<int> files_;
};

Counters::Counters(const Host& host, absl::StatusOr<std::vector<CacheEvent>> events)
    : events_(std::move(events)),
      refusal_(events_.status()),
      counts_(host.topology.domains.size()) {
  for (const CoreSlot& slot : host.slots) threads_.push_back(std::make_unique<Thread>(slot.domain));
  if (events_.ok()) MakeRoomForFiles(events_->size() * threads_.size());
}

Counters::~Counters() = default;

void Counters::CountThisThread(size_t slot) {
  if (!events_.ok()) return;
  const absl::Status opened = threads_[slot]->Open(*events_);
  const std::lock_guard lock(mutex_);
  refusal_.Update(opened);
}

absl::StatusOr<std::vector<CacheCounts>> Counters::Read() {
  const std::lock_guard lock(mutex_);
  if (!refusal_.ok()) {
    threads_.clear();
    return refusal_;
  }
  std::vector<double> hits(counts_.size());
  std::vector<double> misses(counts_.size());
  for (const std::unique_ptr<Thread>& thread : threads_) ATTND_TRY(thread->Update(*events_));
  for (const std::unique_ptr<Thread>& thread : threads_) {
    if (!thread->tally.has_counted()) {
      return absl::UnavailableError(
          "a worker's perf events stay at zero: its core does not count them, or other programs "
          "hold the counters");
    }
    if (thread->tally.starved()) return absl::UnavailableError("other programs hold the counters");
    hits[thread->domain] += thread->tally.hit_bytes();
    misses[thread->domain] += thread->tally.miss_bytes();
  }
  // A difference of two counts can dip, as a miss is counted after its access.
  for (size_t domain = 0; domain < counts_.size(); ++domain) {
    RaiseTo(counts_[domain].hit_bytes, hits[domain]);
    RaiseTo(counts_[domain].miss_bytes, misses[domain]);
  }
  return counts_;
}

absl::StatusOr<std::vector<CacheEvent>> EventsToCount(const Host& host,
                                                      const BackendOptions& options) {
  if (!options.hardware_counters) return CountersAreOff();
  std::vector<CacheEvent> events = CacheEventsOf(host.processor);
  if (!events.empty()) return events;
  return absl::UnimplementedError(
      "the perf events of this processor's cache are not known: only those of A64FX, Intel, and "
      "AMD from Zen 3 on");
}

}  // namespace attnd::cpu
