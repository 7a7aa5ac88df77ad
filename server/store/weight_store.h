// Makes, finds and frees weights and tables.
#pragma once

#include "server/store/registry.h"

namespace attnd::store {

class WeightStore {
 public:
  explicit WeightStore(Registry& registry) : registry_(registry) {}

  // The upload is dropped if it is not found for `idle` before it is finished. This belongs on the
  // housekeeper's thread.
  absl::StatusOr<Handle> BeginUpload(const Request& request, const WeightSpec& spec,
                                     Clock::duration idle);
  absl::StatusOr<WeightUse> Find(const Identity& caller, Handle handle);
  void Release(const Identity& caller, std::span<const Handle> handles);

  // The one thread that adds to uploads and finishes them.
  TaskQueue& loader() { return loader_; }

 private:
  absl::StatusOr<Handle> BeginUploadOn(DeviceQuota& target, const Request& request, WeightSpec spec,
                                       Clock::duration idle);

  Registry& registry_;
  TaskQueue loader_{1};
};

}  // namespace attnd::store
