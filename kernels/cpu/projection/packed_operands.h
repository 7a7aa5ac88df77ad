// How a projection's weight and x lie in memory. Both are cut into blocks of kBlockInputs inputs,
// so that all that a tile needs of one block is a single run of bytes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <stop_token>

#include "kernels/api/backend.h"
#include "kernels/cpu/host/thread_pool.h"
#include "kernels/cpu/projection/shared_packing.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

// The inputs of the block that starts at input `first`.
inline int32_t DepthAt(int32_t first, int32_t inputs) {
  return std::min(kBlockInputs, inputs - first);
}

// The bias in f32, and then the weight in its own type as [block][panel][depth][panel_outputs]. The
// last panel is padded with zeros, and so is an absent bias. A panel is one column of the device's
// widest vectors, and so a whole number of columns of any narrower vectors.
struct WeightLayout {
  DType dtype;
  int32_t outputs;
  int32_t inputs;
  int32_t panel_outputs;

  int64_t padded_outputs() const { return RoundUp(outputs, panel_outputs); }
  int64_t bias_bytes() const {
    return RoundUp<int64_t>(padded_outputs() * SizeOf(DType::kF32), kCacheLine);
  }
  int64_t bytes() const { return bias_bytes() + padded_outputs() * inputs * SizeOf(dtype); }
  // Bytes from one input of an output to the next.
  int64_t pitch() const { return int64_t{panel_outputs} * SizeOf(dtype); }
  // The offset of an output's first element in the block that starts at input `first`.
  int64_t OffsetOf(int32_t first, int32_t output) const {
    const int64_t within = output % panel_outputs;
    const int64_t element =
        first * padded_outputs() + (output - within) * DepthAt(first, inputs) + within;
    return bias_bytes() + element * SizeOf(dtype);
  }
};

class PackedWeight final : public Weight {
 public:
  // Implements Device::Pack.
  static absl::StatusOr<std::unique_ptr<Weight>> Make(const MicroKernels& micro,
                                                      const WeightLayout& layout,
                                                      const void* weight, const void* bias);

  PackedWeight(const WeightLayout& layout, std::unique_ptr<Buffer> buffer)
      : layout_(layout), buffer_(std::move(buffer)), data_(static_cast<char*>(buffer_->data())) {}

  int64_t bytes() const override { return layout_.bytes(); }
  const WeightLayout& layout() const { return layout_; }
  const float* bias() const { return reinterpret_cast<const float*>(data_); }
  const char* At(int32_t first, int32_t output) const {
    return data_ + layout_.OffsetOf(first, output);
  }

 private:
  WeightLayout layout_;
  std::unique_ptr<Buffer> buffer_;
  const char* data_;
};

// x in f32, as [block][strip][depth][tokens of the strip]. Only the last strip may be short.
class PackedInputs {
 public:
  static int64_t BytesOf(const Projection& projection) {
    return int64_t{projection.tokens} * projection.inputs * SizeOf(DType::kF32);
  }

  // `memory` has the size BytesOf(projection).
  PackedInputs(const Projection& projection, float* memory)
      : projection_(projection), data_(memory) {}

  // Every worker calls this first. It returns what SharedPacking::Share does.
  bool Fill(const MicroKernels& micro, std::span<const char* const> rows, SharedPacking& packing,
            Worker& worker, const std::stop_token& stop) const;

  // The address of the strip that starts at `token`, in the block that starts at input `first`.
  float* At(int32_t first, int32_t token) const {
    return data_ + int64_t{first} * projection_.tokens +
           int64_t{token} * DepthAt(first, projection_.inputs);
  }

 private:
  void FillStrip(const MicroKernels& micro, std::span<const char* const> rows, int32_t token,
                 int32_t first) const;

  const Projection& projection_;
  float* const data_;
};

}  // namespace attnd::cpu
