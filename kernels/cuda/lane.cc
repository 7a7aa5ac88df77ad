#include "kernels/cuda/lane.h"

#include <algorithm>
#include <cstring>

#include "kernels/api/plan.h"
#include "kernels/api/status_macros.h"

namespace attnd::cuda {

absl::StatusOr<std::unique_ptr<Lane>> Lane::Open(bool urgent, bool poison) {
  auto lane = std::make_unique<Lane>();
  lane->poison_ = poison;
  lane->urgent_ = urgent;
  ATTND_CUDA_TRY(Create(lane->stream_, urgent));
  ATTND_CUDA_TRY(Create(lane->window_, kWindowBytes));
  ATTND_CUDA_TRY(Create(lane->arena_, kArenaBytes));
  ATTND_CUDA_TRY(Create(lane->zeros_, kZeroWords * sizeof(uint32_t)));
  for (Event* event : {&lane->began, &lane->uploaded, &lane->launched, &lane->finished}) {
    ATTND_CUDA_TRY(Create(*event));
  }
  for (Chunk& chunk : lane->chunks_) {
    ATTND_CUDA_TRY(Create(chunk.memory, kChunkBytes));
    ATTND_CUDA_TRY(Create(chunk.copied));
  }
  return lane;
}

absl::StatusOr<void*> Lane::Allocate(int64_t bytes) {
  const int64_t size = std::max<int64_t>(bytes, 1);
  void* memory = static_cast<char*>(arena_.get()) + arena_used_;
  // A memory checker sees the bounds of separate allocations only.
  if (!poison_ && size <= kArenaBytes - arena_used_) {
    arena_used_ += RoundUp<int64_t>(size, 256);
    return memory;
  }
  ATTND_CUDA_TRY(cudaMallocAsync(&memory, size, stream()));
  allocations_.push_back(memory);
  if (poison_) ATTND_CUDA_TRY(cudaMemsetAsync(memory, 0xff, size, stream()));
  return memory;
}

absl::Status Lane::CopyIn(void* device, const void* host, int64_t bytes,
                          const std::stop_token& stop) {
  for (int64_t offset = 0; offset < bytes; offset += kChunkBytes) {
    if (stop.stop_requested()) return absl::CancelledError("stopped while copying the inputs");
    const int64_t size = std::min(kChunkBytes, bytes - offset);
    const Chunk& chunk = chunks_[next_chunk_++ % chunks_.size()];
    ATTND_CUDA_TRY(cudaEventSynchronize(chunk.copied.get()));
    std::memcpy(chunk.memory.get(), static_cast<const char*>(host) + offset, size);
    ATTND_CUDA_TRY(cudaMemcpyAsync(static_cast<char*>(device) + offset, chunk.memory.get(), size,
                                   cudaMemcpyHostToDevice, stream()));
    ATTND_CUDA_TRY(cudaEventRecord(chunk.copied.get(), stream()));
  }
  return absl::OkStatus();
}

absl::StatusOr<void*> Lane::Upload(const void* host, int64_t bytes, const std::stop_token& stop) {
  ATTND_ASSIGN(void* device, Allocate(bytes));
  ATTND_TRY(CopyIn(device, host, bytes, stop));
  return device;
}

// They are copied in, as a memset would wait for a multiprocessor.
absl::StatusOr<uint32_t*> Lane::Zeros() {
  if (soiled_) {
    const std::array<uint32_t, kZeroWords> zeros{};
    ATTND_TRY(CopyIn(zeros_.get(), zeros.data(), sizeof(zeros), {}));
    soiled_ = false;
  }
  return static_cast<uint32_t*>(zeros_.get());
}

absl::Status Lane::Download(void* host, const void* device, int64_t bytes,
                            const std::stop_token& stop) {
  const int64_t pieces = CeilDiv(bytes, kChunkBytes);
  const auto size_of = [&](int64_t piece) {
    return std::min(kChunkBytes, bytes - piece * kChunkBytes);
  };
  int64_t requested = 0;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    if (stop.stop_requested()) return absl::CancelledError("stopped while copying the outputs");
    for (; requested < std::min(pieces, piece + std::ssize(chunks_)); ++requested) {
      const Chunk& chunk = chunks_[requested % chunks_.size()];
      ATTND_CUDA_TRY(cudaMemcpyAsync(chunk.memory.get(),
                                     static_cast<const char*>(device) + requested * kChunkBytes,
                                     size_of(requested), cudaMemcpyDeviceToHost, stream()));
      ATTND_CUDA_TRY(cudaEventRecord(chunk.copied.get(), stream()));
    }
    const Chunk& chunk = chunks_[piece % chunks_.size()];
    ATTND_CUDA_TRY(cudaEventSynchronize(chunk.copied.get()));
    std::memcpy(static_cast<char*>(host) + piece * kChunkBytes, chunk.memory.get(), size_of(piece));
  }
  return absl::OkStatus();
}

void Lane::Reset() {
  for (void* memory : allocations_) cudaFreeAsync(memory, stream());
  allocations_.clear();
  arena_used_ = 0;
}

}  // namespace attnd::cuda
