// The objects of one kind that leases own, by handle and by owner.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "server/store/leases/lease.h"

namespace attnd::store {

// An object's owners are its `lease`, and its `pool` if it has one. Not thread-safe.
template <typename T>
class HandleTable {
 public:
  using Objects = std::vector<std::shared_ptr<T>>;

  const absl::flat_hash_map<Handle, std::shared_ptr<T>>& all() const { return all_; }

  // Its handle must be new.
  void Add(const std::shared_ptr<T>& object) {
    ForEachEntry(*object, [this](const Entry& entry) { by_owner_.insert(entry); });
    all_.emplace(object->handle, object);
  }

  // Null if there is none.
  std::shared_ptr<T> Take(Handle handle) {
    auto node = all_.extract(handle);
    if (node.empty()) return nullptr;
    ForEachEntry(*node.mapped(), [this](const Entry& entry) { by_owner_.erase(entry); });
    return std::move(node.mapped());
  }

  // Its time does not grow with what others own.
  void TakeAllOf(const void* owner, Objects& taken) {
    const Entry first = EntryOf(owner, 0);
    while (true) {
      const auto next = by_owner_.lower_bound(first);
      if (next == by_owner_.end() || next->first != first.first) return;
      const Handle handle = by_owner_.extract(next).value().second;
      if (auto object = Take(handle)) taken.push_back(std::move(object));
    }
  }

 private:
  using Entry = std::pair<uintptr_t, Handle>;

  static Entry EntryOf(const void* owner, Handle handle) {
    return {reinterpret_cast<uintptr_t>(owner), handle};
  }

  template <typename Use>
  static void ForEachEntry(const T& object, const Use& use) {
    use(EntryOf(object.lease.get(), object.handle));
    if constexpr (requires { object.pool; }) use(EntryOf(object.pool.get(), object.handle));
  }

  absl::flat_hash_map<Handle, std::shared_ptr<T>> all_;
  absl::btree_set<Entry> by_owner_;
};

}  // namespace attnd::store
