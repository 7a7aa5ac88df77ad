#include "kernels/gpu/stream_context.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/api/plan.h"
#include "kernels/base/spin.h"
#include "kernels/base/status_macros.h"
#include "kernels/gpu/pinned.h"

namespace attnd::gpu {

Error Await(const Event& event) {
  // Waking takes well under a hundredth of this.
  constexpr std::chrono::milliseconds kLongestSpin(20);
  Error error = kSuccess;
  // Each query takes the driver's lock, and a profiler records it, so they thin out as time passes.
  constexpr int kWaitedPerPause = 32;
  const auto start = std::chrono::steady_clock::now();
  auto next_query = start;
  const auto ended = [&] {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_query) return false;
    next_query = now + (now - start) / kWaitedPerPause;
    error = ATTND_GPU(EventQuery)(event.get());
    if (error != ATTND_GPU(ErrorNotReady)) return true;
    Forget(error);
    return false;
  };
  if (ThisThreadsSpinner().Until(ended, kLongestSpin)) return error;
  return ATTND_GPU(EventSynchronize)(event.get());
}

absl::StatusOr<std::unique_ptr<StreamContext>> StreamContext::Open(bool high_priority,
                                                                   bool poison) {
  auto context = std::make_unique<StreamContext>();
  context->poison_ = poison;
  context->high_priority_ = high_priority;
  ATTND_GPU_CHECK(Create(context->stream_, high_priority));
  ATTND_GPU_CHECK(Create(context->window_, kWindowBytes + kWindowAlignment));
  ATTND_GPU_CHECK(Create(context->arena_, kArenaBytes));
  ATTND_GPU_CHECK(Create(context->tickets_, kTicketCounts * sizeof(uint32_t)));
  for (Event* event : {&context->began, &context->uploaded, &context->launched}) {
    ATTND_GPU_CHECK(Create(*event));
  }
  ATTND_GPU_CHECK(Create(context->finished, true));
  for (Event& event : context->piece_ended) ATTND_GPU_CHECK(Create(event, true));
  for (Chunk& chunk : context->chunks_) {
    ATTND_GPU_CHECK(Create(chunk.memory, kChunkBytes));
    ATTND_GPU_CHECK(Create(chunk.copied, true));
  }
  return context;
}

absl::StatusOr<void*> StreamContext::Allocate(int64_t bytes) {
  const int64_t size = std::max<int64_t>(bytes, 1);
  void* memory = static_cast<char*>(arena_.get()) + arena_used_;
  // A memory checker sees the bounds of separate allocations only.
  if (!poison_ && size <= kArenaBytes - arena_used_) {
    arena_used_ += RoundUp<int64_t>(size, 256);
    return memory;
  }
  ATTND_GPU_TRY(MallocAsync(&memory, size, stream()));
  allocations_.push_back(memory);
  if (poison_) ATTND_GPU_TRY(MemsetAsync(memory, 0xff, size, stream()));
  return memory;
}

void* StreamContext::AllocateInWindow(int64_t bytes) {
  void* memory = static_cast<char*>(window_.get()) + window_used_;
  window_used_ += RoundUp(bytes, kWindowAlignment);
  if (poison_) std::memset(memory, 0xff, bytes);
  return memory;
}

// The chunks lend only their events.
absl::Status StreamContext::CopyDirectly(void* to, const void* from, int64_t bytes,
                                         ATTND_GPU(MemcpyKind) kind, const std::stop_token& stop) {
  copied_directly_ = true;
  for (int64_t offset = 0; offset < bytes; offset += kChunkBytes) {
    if (stop.stop_requested()) return absl::CancelledError("stopped while copying");
    const Chunk& chunk = chunks_[next_chunk_++ % chunks_.size()];
    ATTND_GPU_CHECK(Await(chunk.copied));
    ATTND_GPU_TRY(MemcpyAsync(static_cast<char*>(to) + offset,
                              static_cast<const char*>(from) + offset,
                              std::min(kChunkBytes, bytes - offset), kind, stream()));
    ATTND_GPU_TRY(EventRecord(chunk.copied.get(), stream()));
  }
  return absl::OkStatus();
}

absl::Status StreamContext::CopyIn(void* device, const void* host, int64_t bytes,
                                   const std::stop_token& stop) {
  if (IsPinned(host, bytes)) {
    return CopyDirectly(device, host, bytes, ATTND_GPU(MemcpyHostToDevice), stop);
  }
  return Send(device, bytes, stop, [&](char* piece, int64_t offset, int64_t size) {
    std::memcpy(piece, static_cast<const char*>(host) + offset, size);
  });
}

absl::Status StreamContext::Send(void* device, int64_t bytes, const std::stop_token& stop,
                                 absl::FunctionRef<void(char*, int64_t, int64_t)> fill) {
  for (int64_t offset = 0; offset < bytes; offset += kChunkBytes) {
    if (stop.stop_requested()) return absl::CancelledError("stopped while copying the inputs");
    const int64_t size = std::min(kChunkBytes, bytes - offset);
    const Chunk& chunk = chunks_[next_chunk_++ % chunks_.size()];
    ATTND_GPU_CHECK(Await(chunk.copied));
    fill(static_cast<char*>(chunk.memory.get()), offset, size);
    ATTND_GPU_TRY(MemcpyAsync(static_cast<char*>(device) + offset, chunk.memory.get(), size,
                              ATTND_GPU(MemcpyHostToDevice), stream()));
    ATTND_GPU_TRY(EventRecord(chunk.copied.get(), stream()));
  }
  return absl::OkStatus();
}

absl::StatusOr<void*> StreamContext::Upload(const void* host, int64_t bytes,
                                            const std::stop_token& stop) {
  ATTND_ASSIGN(void* device, Allocate(bytes));
  ATTND_TRY(CopyIn(device, host, bytes, stop));
  return device;
}

// They are copied in, as a memset would wait for a multiprocessor.
absl::Status StreamContext::FillTickets(uint32_t count) {
  std::array<uint32_t, kTicketCounts> counts{};
  counts.fill(count);
  return CopyIn(tickets_.get(), counts.data(), sizeof(counts), {});
}

absl::StatusOr<uint32_t*> StreamContext::TakeTickets() {
  if (tickets_taken_ == kTicketCounts) return absl::InternalError("a call has too many launches");
  if (tickets_taken_ == 0 && tickets_used_) {
    ATTND_TRY(FillTickets(0));
    tickets_used_ = false;
  }
  uint32_t* counts = static_cast<uint32_t*>(tickets_.get()) + tickets_taken_;
  tickets_taken_ += kMaxDomains;
  return counts;
}

void StreamContext::CancelTickets() {
  UseTickets();
  FillTickets(kCancelled).IgnoreError();
}

absl::Status StreamContext::Download(void* host, const void* device, int64_t bytes,
                                     const std::stop_token& stop) {
  if (IsPinned(host, bytes)) {
    ATTND_TRY(CopyDirectly(host, device, bytes, ATTND_GPU(MemcpyDeviceToHost), stop));
    return ToStatus(Await(chunks_[(next_chunk_ - 1) % chunks_.size()].copied),
                    "copying the outputs");
  }
  return Receive(device, bytes, stop, [&](const char* piece, int64_t offset, int64_t size) {
    std::memcpy(static_cast<char*>(host) + offset, piece, size);
  });
}

absl::Status StreamContext::Receive(const void* device, int64_t bytes, const std::stop_token& stop,
                                    absl::FunctionRef<void(const char*, int64_t, int64_t)> drain) {
  const int64_t pieces = CeilDiv(bytes, kChunkBytes);
  const auto size_of = [&](int64_t piece) {
    return std::min(kChunkBytes, bytes - piece * kChunkBytes);
  };
  int64_t requested = 0;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    if (stop.stop_requested()) return absl::CancelledError("stopped while copying the outputs");
    for (; requested < std::min(pieces, piece + std::ssize(chunks_)); ++requested) {
      const Chunk& chunk = chunks_[requested % chunks_.size()];
      ATTND_GPU_TRY(MemcpyAsync(chunk.memory.get(),
                                static_cast<const char*>(device) + requested * kChunkBytes,
                                size_of(requested), ATTND_GPU(MemcpyDeviceToHost), stream()));
      ATTND_GPU_TRY(EventRecord(chunk.copied.get(), stream()));
    }
    const Chunk& chunk = chunks_[piece % chunks_.size()];
    ATTND_GPU_CHECK(Await(chunk.copied));
    drain(static_cast<const char*>(chunk.memory.get()), piece * kChunkBytes, size_of(piece));
  }
  return absl::OkStatus();
}

Error StreamContext::Drain() {
  const Error error = ATTND_GPU(EventRecord)(finished.get(), stream());
  return error == kSuccess ? Await(finished) : error;
}

void StreamContext::Reset() {
  if (std::exchange(copied_directly_, false)) Forget(ATTND_GPU(StreamSynchronize)(stream()));
  for (void* memory : allocations_) Forget(ATTND_GPU(FreeAsync)(memory, stream()));
  allocations_.clear();
  arena_used_ = 0;
  window_used_ = 0;
  tickets_taken_ = 0;
}

}  // namespace attnd::gpu
