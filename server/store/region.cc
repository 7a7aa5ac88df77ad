#include "server/store/region.h"

#include <algorithm>
#include <system_error>

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

namespace attnd::store {
namespace {

class Mapping final : public Buffer {
 public:
  explicit Mapping(std::span<char> bytes) : bytes_(bytes) {}
  ~Mapping() override { munmap(bytes_.data(), bytes_.size()); }
  void* data() const override { return bytes_.data(); }

 private:
  std::span<char> bytes_;
};

}  // namespace

// Touching a page past the end of a file, or a huge page that cannot be had, raises SIGBUS. The
// size is read after the seals, when it can no longer fall.
absl::StatusOr<RegionMemory> MapMemfd(int descriptor, int64_t size) {
  const int seals = fcntl(descriptor, F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
    return Invalid("the descriptor must be a memfd that is sealed with F_SEAL_SHRINK");
  }
  if ((seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE)) != 0) {
    return Invalid("the memfd is sealed against writing, but must be writable");
  }
  struct statfs system = {};
  if (fstatfs(descriptor, &system) != 0 || system.f_type != TMPFS_MAGIC) {
    return Invalid("the memfd has huge pages (MFD_HUGETLB), but must have ordinary ones");
  }
  struct stat file = {};
  if (fstat(descriptor, &file) != 0 || file.st_size < size) {
    return Invalid("size is ", size, ", but the memfd has ", file.st_size, " bytes");
  }
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) {
    const int error = errno;
    return absl::Status(
        error == ENOMEM ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInvalidArgument,
        "cannot map the memfd to read and write it: " + std::generic_category().message(error));
  }
  return RegionMemory{
      .buffer = std::make_unique<Mapping>(std::span(static_cast<char*>(data), size)), .size = size};
}

absl::StatusOr<RegionMemory> MapZeros(int64_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return Exhausted("the server cannot map ", size, " bytes");
  return RegionMemory{
      .buffer = std::make_unique<Mapping>(std::span(static_cast<char*>(data), size)), .size = size};
}

void Region::Fence(uint64_t generation, std::function<void()> done) {
  {
    const std::lock_guard lock(mutex_);
    generation_ = std::max(generation_, generation);
    if (!uses_.empty()) {
      fences_.push_back({next_serial_, std::move(done)});
      return;
    }
  }
  done();
}

RegionUse::RegionUse(std::shared_ptr<Region> region)
    : region_(std::move(region)), hold_(region_->lease) {
  const std::lock_guard lock(region_->mutex_);
  generation_ = region_->generation_;
  serial_ = region_->next_serial_++;
  region_->uses_.push_back(serial_);
}

RegionUse::~RegionUse() {
  if (region_ == nullptr) return;
  std::vector<Region::Waiter> passed;
  {
    const std::lock_guard lock(region_->mutex_);
    std::vector<uint64_t>& uses = region_->uses_;
    std::vector<Region::Waiter>& fences = region_->fences_;
    uses.erase(std::ranges::lower_bound(uses, serial_));
    const auto waiting = std::ranges::find_if(fences, [&](const Region::Waiter& fence) {
      return !uses.empty() && uses.front() < fence.before;
    });
    passed.assign(std::make_move_iterator(fences.begin()), std::make_move_iterator(waiting));
    fences.erase(fences.begin(), waiting);
  }
  for (const Region::Waiter& fence : passed) fence.done();
}

}  // namespace attnd::store
