#include "kernels/cpu/host/memory.h"

#include <fstream>
#include <limits>
#include <string>

#include <sys/mman.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"

namespace attnd::cpu {
namespace {

class Mapping final : public Buffer {
 public:
  Mapping(void* start, size_t length, void* data) : start_(start), length_(length), data_(data) {}
  ~Mapping() override { munmap(start_, length_); }
  void* data() const override { return data_; }

 private:
  void* start_;
  size_t length_;
  void* data_;
};

// Linux would map more than this, and then kill the process that touches it.
int64_t AvailableBytes() {
  std::ifstream info("/proc/meminfo");
  std::string name;
  for (int64_t kib = 0; info >> name >> kib;
       info.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (name == "MemAvailable:") return kib * 1024;
  }
  return int64_t{sysconf(_SC_PHYS_PAGES)} * getpagesize();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Buffer>> AllocateResident(
    int64_t bytes, const std::function<void(std::byte*)>& place) {
  const bool huge = bytes >= kHugePageBytes;
  if (const int64_t available = huge ? AvailableBytes() : bytes; bytes > available) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the host has ", available, " bytes available, and ", bytes, " are needed"));
  }
  const int64_t page = getpagesize();
  const size_t alignment = huge ? kHugePageBytes : page;
  const size_t length = bytes + alignment;
  void* start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return absl::ResourceExhaustedError("the host is out of memory");
  void* data = start;
  size_t space = length;
  std::align(alignment, bytes, data, space);
  auto mapping = std::make_unique<Mapping>(start, length, data);
  // Where the system refuses, small pages serve.
  if (huge) madvise(data, bytes, MADV_HUGEPAGE);
  if (place) place(static_cast<std::byte*>(data));
  for (int64_t at = 0; at < bytes; at += page) static_cast<volatile char*>(data)[at] = 0;
  return mapping;
}

}  // namespace attnd::cpu
