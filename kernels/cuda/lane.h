// The stream, pinned buffers and device memory that one call in flight uses.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stop_token>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/resources.h"

namespace attnd::cuda {

// Copies pass through a ring of pinned chunks, so that the host fills or drains one chunk while the
// copy engine moves another. Not thread-safe.
class Lane {
 public:
  static absl::StatusOr<std::unique_ptr<Lane>> Open(bool urgent, bool poison);

  bool urgent() const { return urgent_; }
  bool poisons() const { return poison_; }
  cudaStream_t stream() const { return stream_.get(); }

  // Host memory that kernels can reach. For a small call, that is quicker than any copy.
  static constexpr int64_t kWindowBytes = 128 << 10;
  char* window() const { return static_cast<char*>(window_.get()); }

  // A call that needs no more than this does not ask the driver for memory.
  static constexpr int64_t kArenaBytes = int64_t{16} << 20;

  // The memory lasts until Reset. Never returns null.
  absl::StatusOr<void*> Allocate(int64_t bytes);
  // Allocates and fills. Returns once `host` has been read; the copy completes on stream().
  absl::StatusOr<void*> Upload(const void* host, int64_t bytes, const std::stop_token& stop);
  // The same into memory of the caller's.
  absl::Status CopyIn(void* device, const void* host, int64_t bytes, const std::stop_token& stop);
  // Words that are zero when the stream reaches them, once for each call. Unless the call's kernels
  // leave them so, it must call Soil.
  static constexpr int64_t kZeroWords = 16;
  absl::StatusOr<uint32_t*> Zeros();
  void Soil() { soiled_ = true; }
  // Blocks until `host` is complete.
  absl::Status Download(void* host, const void* device, int64_t bytes, const std::stop_token& stop);
  // Frees the call's device memory, in stream order.
  void Reset();

  // Marks on the call's timeline.
  Event began;
  Event uploaded;
  Event launched;
  Event finished;

 private:
  static constexpr int64_t kChunkBytes = int64_t{2} << 20;
  struct Chunk {
    PinnedMemory memory;
    Event copied;
  };

  bool urgent_ = false;
  bool poison_ = false;
  Stream stream_;
  std::array<Chunk, 4> chunks_;
  size_t next_chunk_ = 0;
  PinnedMemory window_;
  DeviceMemory arena_;
  int64_t arena_used_ = 0;
  std::vector<void*> allocations_;
  DeviceMemory zeros_;
  bool soiled_ = true;
};

}  // namespace attnd::cuda
