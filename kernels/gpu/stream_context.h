// The stream, pinned buffers and device memory that one call in flight uses.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stop_token>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/gpu/kernels/domains.h"
#include "kernels/gpu/resources.h"

namespace attnd::gpu {

// Polls while the thread has a core to itself, and otherwise sleeps. The event must allow that.
Error Await(const Event& event);

// Copies pass through a ring of pinned chunks, so that the host fills or drains one chunk while the
// copy engine moves another. Memory that is pinned itself is copied directly, in pieces of the same
// size, so that other calls' copies can pass. Not thread-safe.
class StreamContext {
 public:
  static absl::StatusOr<std::unique_ptr<StreamContext>> Open(bool high_priority, bool poison);

  bool high_priority() const { return high_priority_; }
  StreamHandle stream() const { return stream_.get(); }

  // Host memory that kernels can reach. For a small call, that is quicker than any copy.
  static constexpr int64_t kWindowBytes = 128 << 10;
  static constexpr int64_t kWindowAlignment = 128;
  // Lasts until Reset. The caller sees to it that all fit, each rounded up to the alignment.
  void* AllocateInWindow(int64_t bytes);
  // kWindowAlignment further bytes of such memory, in which a kernel can report bad input.
  void* report() const { return static_cast<char*>(window_.get()) + kWindowBytes; }

  // A call that needs no more than this does not ask the driver for memory.
  static constexpr int64_t kArenaBytes = int64_t{16} << 20;

  // The memory lasts until Reset. Never returns null.
  absl::StatusOr<void*> Allocate(int64_t bytes);
  // Allocates and fills. The copy completes on stream(). `host` has been read when this returns,
  // unless it is pinned: then it is in use until Reset.
  absl::StatusOr<void*> Upload(const void* host, int64_t bytes, const std::stop_token& stop);
  // The same into memory of the caller's.
  absl::Status CopyIn(void* device, const void* host, int64_t bytes, const std::stop_token& stop);
  // The same, with fill(piece, offset, size) making the bytes. Pieces start at multiples of 2 MiB.
  absl::Status Send(void* device, int64_t bytes, const std::stop_token& stop,
                    absl::FunctionRef<void(char*, int64_t, int64_t)> fill);
  // Blocks until `host` is complete.
  absl::Status Download(void* host, const void* device, int64_t bytes, const std::stop_token& stop);
  // The same, with drain(piece, offset, size) taking the bytes.
  absl::Status Receive(const void* device, int64_t bytes, const std::stop_token& stop,
                       absl::FunctionRef<void(const char*, int64_t, int64_t)> drain);

  // One launch's ticket counts, a word for each domain, which are zero when the stream reaches
  // them. If the launch changes any, call UseTickets.
  absl::StatusOr<uint32_t*> TakeTickets();
  void UseTickets() { tickets_used_ = true; }
  // Raises every count to kCancelled. The copy engine needs no free multiprocessor.
  void CancelTickets();

  // Waits for all that is on stream().
  Error Drain();

  // Frees the call's device memory, in stream order. It first waits for direct copies, which a
  // call that has failed may have left in flight.
  void Reset();

  // Marks on the call's timeline.
  Event began;
  Event uploaded;
  Event launched;
  Event finished;
  std::array<Event, 2> piece_ended;  // For the pieces that are in flight.

 private:
  static constexpr int64_t kChunkBytes = int64_t{2} << 20;
  static constexpr int64_t kTicketCounts = 16 * kMaxDomains;
  struct Chunk {
    PinnedMemory memory;
    Event copied;
  };

  absl::Status CopyDirectly(void* to, const void* from, int64_t bytes, ATTND_GPU(MemcpyKind) kind,
                            const std::stop_token& stop);
  absl::Status FillTickets(uint32_t count);

  bool high_priority_ = false;
  bool poison_ = false;
  Stream stream_;
  std::array<Chunk, 4> chunks_;
  size_t next_chunk_ = 0;
  bool copied_directly_ = false;  // Since Reset.
  PinnedMemory window_;
  int64_t window_used_ = 0;
  DeviceMemory arena_;
  int64_t arena_used_ = 0;
  std::vector<void*> allocations_;
  DeviceMemory tickets_;
  int64_t tickets_taken_ = 0;
  bool tickets_used_ = true;
};

}  // namespace attnd::gpu
