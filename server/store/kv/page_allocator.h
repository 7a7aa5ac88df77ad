// Counts the references to one layer group's pages.
#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace attnd::store {

// Nothing but the constructor allocates.
class PageAllocator {
 public:
  static constexpr int64_t kBytesPerPage = 2 * sizeof(int32_t);

  explicit PageAllocator(int32_t pages) : references_(pages), free_(pages) {
    std::iota(free_.rbegin(), free_.rend(), 0);
  }

  int64_t free_pages() const { return std::ssize(free_); }
  bool shared(int32_t page) const { return references_[page] > 1; }

  // A page must be free.
  int32_t Take() {
    const int32_t page = free_.back();
    free_.pop_back();
    references_[page] = 1;
    return page;
  }
  void Share(int32_t page) { ++references_[page]; }
  void Drop(int32_t page) {
    if (--references_[page] == 0) free_.push_back(page);
  }

 private:
  std::vector<int32_t> references_;
  std::vector<int32_t> free_;
};

}  // namespace attnd::store
