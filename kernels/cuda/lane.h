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
  static absl::StatusOr<std::unique_ptr<Lane>> Open(bool poison);

  cudaStream_t stream() const { return stream_.get(); }

  // The memory lasts until Reset. Never returns null.
  absl::StatusOr<void*> Allocate(int64_t bytes);
  // Allocates and fills. Returns once `host` has been read; the copy completes on stream().
  absl::StatusOr<void*> Upload(const void* host, int64_t bytes, const std::stop_token& stop);
  // Blocks until `host` is complete.
  absl::Status Download(void* host, const void* device, int64_t bytes, const std::stop_token& stop);
  // Sets every byte of a word through the copy engine, which needs no free multiprocessor.
  absl::Status Overwrite(uint32_t* device, uint8_t byte);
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

  absl::Status CopyIn(void* device, const void* host, int64_t bytes);

  bool poison_ = false;
  Stream stream_;
  std::array<Chunk, 4> chunks_;
  size_t next_chunk_ = 0;
  std::vector<void*> allocations_;
};

}  // namespace attnd::cuda
