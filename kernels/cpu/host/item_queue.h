// The order in which workers take a plan's items.
#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

namespace attnd::cpu {

// A cache domain, which is one of the `near` from `first_near` on that share a home.
struct Domain {
  size_t index = 0;
  size_t first_near = 0;
  size_t near = 1;
};

// Hands out a plan's items. Thread-safe.
template <typename Item>
class ItemQueue {
 public:
  explicit ItemQueue(const std::vector<std::vector<Item>>& domains)
      : domains_(domains), taken_(domains.size()) {}

  // The next item of `domain`. Once that has none, another domain's, a near one first, since a cold
  // cache or far memory costs less than an idle core. Null when all are taken.
  const Item* Next(const Domain& domain) {
    const size_t rank = domain.index - domain.first_near;
    for (size_t tried = 0; tried < taken_.size(); ++tried) {
      const size_t step = tried < domain.near ? (rank + tried) % domain.near : tried;
      const size_t source = (domain.first_near + step) % taken_.size();
      const size_t index = taken_[source].fetch_add(1, std::memory_order_relaxed);
      if (index < domains_[source].size()) return &domains_[source][index];
    }
    return nullptr;
  }

 private:
  const std::vector<std::vector<Item>>& domains_;
  std::vector<std::atomic<size_t>> taken_;
};

}  // namespace attnd::cpu
