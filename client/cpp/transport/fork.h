// What fork() does to the library. A child must leave alone all that it inherits, as the sockets,
// leases and regions are still its parent's, and it must be able to make clients of its own.
#pragma once

#include <cstdint>
#include <utility>

#include <unistd.h>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace attnd::client {

// The process that made an object.
class OwningProcess {
 public:
  bool inherited() const { return pid_ != getpid(); }
  // FAILED_PRECONDITION in any other process.
  absl::Status Check() const;

 private:
  pid_t pid_ = getpid();
};

// Never destroys an inherited object whose destructor would use the parent's sockets or threads.
template <typename T>
void Abandon(T object) {
  union Kept {
    ~Kept() {}  // NOLINT(modernize-use-equals-default): a default one would be deleted.
    T object;
  } const kept{std::move(object)};
}

// Marks a stretch in which a thread uses gRPC. gRPC survives a fork only while no thread is inside
// it, so fork() waits for these to end. They may nest.
class GrpcSection {
 public:
  // A longer wait must be cut into slices, each followed by a Break.
  static constexpr absl::Duration kSlice = absl::Milliseconds(50);

  // Leaves the calling thread's sections for as long as it lives.
  class Break {
   public:
    Break();
    Break(const Break&) = delete;
    Break& operator=(const Break&) = delete;
    ~Break();

   private:
    const int depth_;
  };

  GrpcSection();
  GrpcSection(const GrpcSection&) = delete;
  GrpcSection& operator=(const GrpcSection&) = delete;
  ~GrpcSection();
};

// FAILED_PRECONDITION in a child whose gRPC still shares its parent's poller.
absl::Status CheckGrpcUsable();

// Whether this process was forked from one that had used gRPC through the library.
bool IsForkedChild();

// Gives each later child a private mapping in place of this shared one, until StopPrivatizing.
// `file` is duplicated.
absl::Status PrivatizeOnFork(void* memory, int64_t size, int file);
void StopPrivatizing(void* memory);

}  // namespace attnd::client
