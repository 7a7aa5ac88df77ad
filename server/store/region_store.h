// Registers, finds and unmaps clients' regions.
#pragma once

#include <functional>

#include "server/store/registry.h"

namespace attnd::store {

class RegionStore {
 public:
  explicit RegionStore(Registry& registry) : registry_(registry) {}

  // `map` is not called for a retry.
  absl::StatusOr<std::shared_ptr<Region>> Add(
      const Request& request, const std::function<absl::StatusOr<RegionMemory>()>& map);
  absl::StatusOr<std::shared_ptr<Region>> Find(const Identity& caller, Handle handle);
  void Unregister(const Identity& caller, Handle handle);

 private:
  Registry& registry_;
};

}  // namespace attnd::store
