#include "kernels/cpu/host/home_memory.h"

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <thread>

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/host/memory.h"

// The system is called directly, as hwloc binds nothing once it is given a topology to assume.
namespace attnd::cpu {
namespace {

class NodeMask {
 public:
  explicit NodeMask(std::span<const int> nodes) : words_(std::ranges::max(nodes) / 64 + 1) {
    for (const int node : nodes) words_[node / 64] |= uint64_t{1} << (node % 64);
  }
  const uint64_t* data() const { return words_.data(); }
  size_t limit() const { return words_.size() * 64 + 1; }  // Linux reads one bit fewer.

 private:
  std::vector<uint64_t> words_;
};

// A buffer whose segments count as bound for as long as it lives.
class CountedBuffer final : public Buffer {
 public:
  CountedBuffer(std::shared_ptr<std::atomic<int64_t>> total, int64_t wanted)
      : total_(std::move(total)), segments_(wanted) {
    if (total_->fetch_add(wanted) + wanted > HomeMemory::kMostBoundSegments) {
      *total_ -= std::exchange(segments_, 0);
    }
  }
  ~CountedBuffer() override { *total_ -= segments_; }

  bool may_bind() const { return segments_ > 0; }
  void* data() const override { return memory->data(); }

  std::unique_ptr<Buffer> memory;

 private:
  std::shared_ptr<std::atomic<int64_t>> total_;
  int64_t segments_;
};

std::span<std::byte> PagesOf(std::byte* data, const Segment& segment) {
  const int64_t page = getpagesize();
  return {data + RoundUp(segment.offset, page),
          data + RoundUp(segment.offset + segment.bytes, page)};
}

// Beside pages of 64 KiB, a huge one has 512 MiB, and would take whole layers to one node.
void KeepPagesSmall(std::span<std::byte> pages) {
  if (getpagesize() > 4096) madvise(pages.data(), pages.size(), MADV_NOHUGEPAGE);
}

// Homes that share a segment take turns at stretches of a huge page.
void Touch(std::byte* data, std::span<const Segment> segments, int32_t home) {
  const size_t page = getpagesize();
  for (const Segment& segment : segments) {
    const int32_t turn = home - segment.homes.first;
    if (turn < 0 || turn >= segment.homes.count) continue;
    const std::span<std::byte> pages = PagesOf(data, segment);
    for (size_t at = 0; at < pages.size(); at += page) {
      if ((&pages[at] - data) / kHugePageBytes % segment.homes.count != turn) continue;
      static_cast<volatile std::byte&>(pages[at]) = {};
    }
  }
}

}  // namespace

absl::Status BindToNodes(std::span<std::byte> pages, std::span<const int> nodes) {
  // With MPOL_BIND, a full node would get the process killed.
  const int64_t mode = nodes.size() == 1 ? MPOL_PREFERRED : MPOL_INTERLEAVE;
  const NodeMask mask(nodes);
  if (syscall(SYS_mbind, pages.data(), pages.size(), mode, mask.data(), mask.limit(), 0L) == 0) {
    return absl::OkStatus();
  }
  const std::string reason = std::generic_category().message(errno);
  return absl::FailedPreconditionError(
      absl::StrCat("mbind to NUMA node ", absl::StrJoin(nodes, ","), " failed: ", reason));
}

HomeMemory::HomeMemory(std::vector<NumaNode> homes, Binder bind)
    : homes_(std::move(homes)), bind_(std::move(bind)), refusal_(TryBinding()) {}

absl::Status HomeMemory::TryBinding() const {
  if (homes_.empty()) return absl::OkStatus();
  int mode = MPOL_DEFAULT;
  if (syscall(SYS_get_mempolicy, &mode, nullptr, 0L, nullptr, 0L) == 0 && mode != MPOL_DEFAULT &&
      mode != MPOL_LOCAL) {
    return absl::FailedPreconditionError(
        "the process has a NUMA memory policy of its own, which decides where a head's pages lie");
  }
  ATTND_ASSIGN(const std::unique_ptr<Buffer> page, AllocateResident(getpagesize()));
  for (const NumaNode& home : homes_) {
    const absl::Status bound =
        bind_({static_cast<std::byte*>(page->data()), static_cast<size_t>(getpagesize())},
              {&home.number, 1});
    if (bound.ok()) continue;
    return absl::FailedPreconditionError(
        absl::StrCat(bound.message(), ". A head's pages are placed by first touch, and may move"));
  }
  return absl::OkStatus();
}

std::vector<int> HomeMemory::NodesOf(Homes homes) const {
  std::vector<int> nodes;
  for (const NumaNode& home : std::span(homes_).subspan(homes.first, homes.count)) {
    nodes.push_back(home.number);
  }
  return nodes;
}

absl::StatusOr<std::unique_ptr<Buffer>> HomeMemory::Allocate(
    int64_t bytes, std::span<const Segment> segments) const {
  if (homes_.empty() || segments.empty()) return AllocateResident(bytes);
  auto buffer =
      std::make_unique<CountedBuffer>(bound_segments_, refusal_.ok() ? std::ssize(segments) : 0);
  const auto place = [&](std::byte* data) {
    if (buffer->may_bind()) {
      Bind(data, segments);
    } else {
      KeepPagesSmall(PagesOf(data, {.bytes = bytes}));
    }
    TouchFromHomes(data, segments);
  };
  ATTND_ASSIGN(buffer->memory, AllocateResident(bytes, place));
  return buffer;
}

void HomeMemory::Bind(std::byte* data, std::span<const Segment> segments) const {
  for (const Segment& segment : segments) {
    const std::span<std::byte> pages = PagesOf(data, segment);
    if (pages.empty()) continue;
    if (!bind_(pages, NodesOf(segment.homes)).ok() || segment.homes.count > 1) {
      KeepPagesSmall(pages);
    }
  }
}

void HomeMemory::TouchFromHomes(std::byte* data, std::span<const Segment> segments) const {
  std::vector<std::jthread> threads;
  for (int32_t home = 0; home < std::ssize(homes_); ++home) {
    try {
      threads.emplace_back([=, this] {
        PinThisThread(homes_[home].cpus);
        Touch(data, segments, home);
      });
    } catch (const std::system_error&) {
      return;  // With no thread to be had, the caller touches the rest.
    }
  }
}

void HomeMemory::Interleaving(const std::function<void()>& work) const {
  const bool asks = !homes_.empty() && refusal_.ok();
  if (asks) {
    const NodeMask mask(NodesOf({0, static_cast<int32_t>(homes_.size())}));
    syscall(SYS_set_mempolicy, int64_t{MPOL_INTERLEAVE}, mask.data(), mask.limit());
  }
  const absl::Cleanup restore = [asks] {
    if (asks) syscall(SYS_set_mempolicy, int64_t{MPOL_DEFAULT}, nullptr, 0L);
  };
  work();
}

}  // namespace attnd::cpu
