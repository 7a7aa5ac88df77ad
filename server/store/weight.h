// A weight or a table: first an upload on the host, and then its form on a device.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/api/backend.h"
#include "server/store/leases/lease.h"
#include "server/store/leases/quota.h"

namespace attnd::store {

struct WeightSpec {
  DType dtype = DType::kF32;
  std::vector<int32_t> shape;  // Two sizes, or for a table one to three.
  bool bias = false;
  bool table = false;
  std::string device;

  int32_t rows() const { return shape.front(); }    // A weight's outputs.
  int32_t columns() const { return shape.back(); }  // A weight's inputs.
  int64_t matrix_bytes() const {
    return std::accumulate(shape.begin(), shape.end(), int64_t{SizeOf(dtype)}, std::multiplies());
  }
  int64_t upload_bytes() const { return matrix_bytes() + (bias ? rows() * SizeOf(dtype) : 0); }
};

// Destroying it may block.
class StoredWeight {
 public:
  // It is charged to `kept` throughout, and its upload to `staged` until that is finished.
  static absl::StatusOr<std::unique_ptr<StoredWeight>> Begin(WeightSpec spec,
                                                             std::shared_ptr<Device> device,
                                                             Identity& owner, Clock::duration idle,
                                                             Quota& kept, Quota& staged);
  StoredWeight(WeightSpec spec, std::shared_ptr<Device> device, Identity& owner,
               Clock::duration idle, Quota& kept, Quota& staged);

  // These two block, and are for one thread at a time. After DATA_LOSS it holds no memory, and is
  // of no more use.
  absl::Status Append(int64_t offset, std::string_view data);
  absl::Status Finish(uint32_t checksum);

  bool finished() const { return finished_; }
  // Once it is finished, one of these is not null.
  const Weight* packed() const { return packed_.get(); }
  template <typename Element = float>
  const Element* table() const {
    return table_ == nullptr ? nullptr : static_cast<const Element*>(table_->data());
  }

  const WeightSpec spec;
  const int64_t bytes;  // Of the device's memory.
  // Until it is finished, the store drops it when this expires.
  const std::shared_ptr<Lease> upload;

  // Set once, by the store.
  Handle handle = 0;
  std::shared_ptr<Lease> lease;

 private:
  absl::Status MoveToDevice();
  void Unstage();

  const std::shared_ptr<Device> device_;
  Charge charge_;
  Charge staged_charge_;
  std::unique_ptr<char[]> staged_;  // NOLINT(modernize-avoid-c-arrays): it is not to be cleared.
  int64_t received_ = 0;
  uint32_t checksum_ = 0;
  std::unique_ptr<Weight> packed_;
  std::unique_ptr<Buffer> table_;
  std::atomic<bool> finished_ = false;
};

// One call's use of a weight. It keeps the memory, and keeps the lease and the upload alive.
class WeightUse {
 public:
  explicit WeightUse(std::shared_ptr<StoredWeight> weight)
      : weight_(std::move(weight)), lease_(weight_->lease), upload_(weight_->upload) {}

  StoredWeight& weight() const { return *weight_; }

 private:
  std::shared_ptr<StoredWeight> weight_;
  LeaseHold lease_;
  LeaseHold upload_;
};

}  // namespace attnd::store
