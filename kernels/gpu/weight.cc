#include "kernels/gpu/weight.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/api/elements.h"
#include "kernels/base/status_macros.h"
#include "kernels/gpu/memory.h"

namespace attnd::gpu {
namespace {

constexpr int kRowBytes = PackedWeight::kRowBytes;
constexpr int kChunkBytes = PackedWeight::kChunkBytes;

// Beyond this, freed weights go back to the driver, so that other processes can have their memory.
constexpr int64_t kMostIdleBytes = int64_t{256} << 20;

void ReadRow(const WeightSource& source, int64_t slab, int32_t output, char* to) {
  if (output >= source.outputs) {
    std::memset(to, 0, kRowBytes);
    return;
  }
  const char* from =
      static_cast<const char*>(source.weight) + output * source.row_bytes() + slab * kRowBytes;
  std::array<char, kRowBytes> padded;
  if (const int64_t left = source.row_bytes() - slab * kRowBytes; left < kRowBytes) {
    std::fill(std::copy_n(from, left, padded.begin()), padded.end(), 0);
    from = padded.data();
  }
  for (int chunk = 0; chunk < kRowBytes / kChunkBytes; ++chunk) {
    std::memcpy(to + PackedWeight::ChunkOffset(output, chunk), from + chunk * kChunkBytes,
                kChunkBytes);
  }
}

float BiasOf(const WeightSource& source, int64_t output) {
  if (source.bias == nullptr || output >= source.outputs) return 0;
  const auto load = [&](auto aligned) {
    std::memcpy(&aligned, ElementAt(source.dtype, source.bias, output), sizeof(aligned));
    return aligned;
  };
  if (source.dtype == DType::kF32) return load(float{});
  const uint16_t bits = load(uint16_t{});
  return LoadElement(source.dtype, &bits, 0);
}

}  // namespace

void WeightSource::Read(char* to, int64_t begin, int64_t size) const {
  const int64_t end = begin + size;
  const int64_t bias_begin = slab_bytes();
  int64_t slab = begin / kRowBytes / rows();
  int32_t output = begin / kRowBytes % rows();
  int64_t at = begin;
  for (; at < std::min(end, bias_begin); at += kRowBytes) {
    ReadRow(*this, slab, output, to + (at - begin));
    if (++output < rows()) continue;
    output = 0;
    ++slab;
  }
  for (; at < end; at += sizeof(float)) {
    const float value = BiasOf(*this, (at - bias_begin) / int64_t{sizeof(float)});
    std::memcpy(to + (at - begin), &value, sizeof(value));
  }
}

absl::StatusOr<std::shared_ptr<WeightMemory>> WeightMemory::Open(int device) {
  auto memory = std::make_shared<WeightMemory>();
  memory->device_ = device;
  // HIP has four hardware queues for each priority. Kernels and their stream contexts take the
  // ordinary ones, and a fifth stream would make two of them wait for each other.
  ATTND_GPU_CHECK(Create(memory->stream_, /*high_priority=*/true));
  return memory;
}

absl::StatusOr<void*> WeightMemory::Allocate(int64_t bytes, StreamHandle stream) {
  void* memory = nullptr;
  ATTND_GPU_TRY(MallocAsync(&memory, bytes, stream));
  const std::lock_guard lock(mutex_);
  idle_bytes_ -= std::min(idle_bytes_, bytes);
  return memory;
}

// The device has failed if this does, and the next call reports that.
void WeightMemory::Free(void* memory, int64_t bytes) { FreeAndTrim(memory, bytes).IgnoreError(); }

absl::Status WeightMemory::FreeAndTrim(void* memory, int64_t bytes) {
  ATTND_GPU_TRY(SetDevice(device_));
  ATTND_GPU_TRY(FreeAsync(memory, stream_.get()));
  // Other streams may use the memory once the free is known to have happened.
  ATTND_GPU_TRY(StreamSynchronize(stream_.get()));
  {
    const std::lock_guard lock(mutex_);
    idle_bytes_ += bytes;
    if (idle_bytes_ <= kMostIdleBytes) return absl::OkStatus();
    idle_bytes_ = 0;
  }
  return TrimPool(device_);
}

DeviceWeight::DeviceWeight(std::shared_ptr<WeightMemory> memory, void* data,
                           const WeightSource& source)
    : memory_(std::move(memory)),
      data_(static_cast<char*>(data)),
      bytes_(source.bytes()),
      packed_{.data = data_, .slabs = source.slabs(), .rows = source.rows()} {
  if (source.bias != nullptr) packed_.bias = reinterpret_cast<float*>(data_ + source.slab_bytes());
}

}  // namespace attnd::gpu
