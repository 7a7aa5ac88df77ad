// Finds the bytes of one call's tensors, in the request, in regions or in the store.
#pragma once

#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "server/rpc/convert/checks.h"
#include "server/store/store.h"

namespace attnd::rpc {

// The tensors must have passed CheckShape. The pointers are good until Release.
class Operands {
 public:
  Operands(store::Store& store, store::Identity& caller) : store_(store), caller_(caller) {}

  store::Identity& caller() const { return caller_; }

  // A tensor that the server itself reads. A client can change a region at any time, so what must
  // be valid is copied first and checked then.
  absl::StatusOr<const void*> OnHost(const Field& field, const v1::Tensor& tensor);

  // The tensors that a device reads and writes: all on the host, or all on one GPU. Outputs come
  // after all inputs.
  absl::StatusOr<const void*> Input(const char* name, const v1::Tensor& tensor);
  absl::StatusOr<void*> Output(const char* name, const v1::RegionSlice& slice, int64_t bytes);
  absl::Status OutputInResponse(const char* name, int64_t bytes);

  // Its upload may be unfinished.
  absl::StatusOr<store::StoredWeight*> WeightOf(store::Handle handle);

  // Null for a handle of 0.
  absl::StatusOr<const Signal*> EventOf(store::Handle region);

  // The GPU that holds the device's tensors, or empty.
  std::string_view gpu() const { return gpu_; }
  Memory memory() const { return gpu_.empty() ? Memory::kHost : Memory::kDevice; }
  int64_t bytes_in_host_regions() const;
  // That `device`, which errors call `field`, can reach them.
  absl::Status CheckDevice(const char* field, const std::string& device) const;

  // Lets go of the regions and the weights.
  void Release() {
    extents_.clear();
    uses_.clear();
    weights_.clear();
  }

 private:
  struct Extent {
    char* data;
    int64_t bytes;
    const store::RegionMemory* memory;
  };

  absl::StatusOr<const store::RegionUse*> Use(store::Handle handle);
  absl::StatusOr<Extent> Locate(const Field& field, const v1::RegionSlice& slice);
  absl::Status Place(const char* name, int64_t bytes, std::string_view gpu);

  store::Store& store_;
  store::Identity& caller_;
  absl::InlinedVector<store::RegionUse, 2> uses_;
  absl::InlinedVector<store::WeightUse, 5> weights_;
  absl::InlinedVector<Extent, 5> extents_;
  const char* first_placed_ = nullptr;
  std::string_view gpu_;
};

}  // namespace attnd::rpc
