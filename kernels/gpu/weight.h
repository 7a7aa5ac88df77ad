// Weights in a GPU's memory, and their packing on the way there.
#pragma once

#include <memory>
#include <mutex>

#include "kernels/api/backend.h"
#include "kernels/gpu/kernels/packed_weight.h"
#include "kernels/gpu/resources.h"

namespace attnd::gpu {

// A caller's weight, read as the bytes of its packed form: the slabs, and then the bias.
struct WeightSource {
  DType dtype;
  int32_t outputs;
  int32_t inputs;
  const void* weight = nullptr;
  const void* bias = nullptr;

  int64_t row_bytes() const { return int64_t{inputs} * SizeOf(dtype); }
  int32_t slabs() const { return CeilDiv<int64_t>(row_bytes(), PackedWeight::kRowBytes); }
  int32_t rows() const { return RoundUp(outputs, PackedWeight::kOutputStep); }
  int64_t slab_bytes() const { return int64_t{slabs()} * rows() * PackedWeight::kRowBytes; }
  int64_t bytes() const { return slab_bytes() + rows() * int64_t{sizeof(float)}; }

  // `begin` and `size` are multiples of PackedWeight::kRowBytes.
  void Read(char* to, int64_t begin, int64_t size) const;
};

// Weights come from the stream-ordered pool, as an inline one lasts for a single call, and freeing
// it must not wait for the whole device. Thread-safe.
class WeightMemory {
 public:
  static absl::StatusOr<std::shared_ptr<WeightMemory>> Open(int device);

  // The device must be the current one.
  absl::StatusOr<void*> Allocate(int64_t bytes, StreamHandle stream);
  // Nothing may be using it.
  void Free(void* memory, int64_t bytes);

 private:
  absl::Status FreeAndTrim(void* memory, int64_t bytes);

  int device_ = 0;
  Stream stream_;  // Only frees.
  std::mutex mutex_;
  int64_t idle_bytes_ = 0;  // Freed, and neither used again nor given back to the driver.
};

class DeviceWeight final : public Weight {
 public:
  // Takes `data`, which is from `memory` and holds source.bytes().
  DeviceWeight(std::shared_ptr<WeightMemory> memory, void* data, const WeightSource& source);
  DeviceWeight(const DeviceWeight&) = delete;
  DeviceWeight& operator=(const DeviceWeight&) = delete;
  ~DeviceWeight() override { memory_->Free(data_, bytes_); }

  int64_t bytes() const override { return bytes_; }
  char* data() const { return data_; }
  const PackedWeight& packed() const { return packed_; }

 private:
  std::shared_ptr<WeightMemory> memory_;
  char* data_;
  int64_t bytes_;
  PackedWeight packed_;
};

}  // namespace attnd::gpu
