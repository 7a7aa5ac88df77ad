// Runs a kernel's workgroups on the CPU, one at a time, with a fiber for each lane.
//
// A wave's lanes run in turn, each up to the next instruction that needs them all. The wave goes on
// to its next barrier before any other starts, and the waves' order changes with the workgroup.
// That is as far apart as hardware may let them drift.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "tests/harness/fiber.h"

namespace attnd::harness {

inline constexpr int kLanes = 64;
inline constexpr int kMostThreads = 512;

enum class Instruction : uint8_t {
  kEnd,
  kBarrier,
  kMfmaF16,
  kMfmaBf16,
  kMfmaF32,
  kPermute,
  kFirstLane,
  kBallot
};

using Float4 = float __attribute__((vector_size(16)));

// What a wave's lanes give to an instruction and get from it. `in` and `out` are apart because one
// lane gives its next operands before another has taken its result.
struct Registers {
  struct {
    Instruction instruction[kLanes];
    uint64_t a[kLanes];
    uint64_t b[kLanes];
    Float4 c[kLanes];
  } in;
  struct {
    uint64_t value[kLanes];
    Float4 d[kLanes];
  } out;
};

struct Index {
  uint32_t x;
};

// All that is running. The lock of the runtime's stand-in guards it.
struct Running {
  Index thread;
  Index block;
  Index blocks;
  Fiber* lanes;  // Of the running wave. The scheduler comes after the last.
  Registers registers;
};
inline Running running;

inline int OwnLane() { return running.thread.x % kLanes; }

// Returns when the whole wave has executed it.
__attribute__((always_inline)) inline void Execute(Instruction instruction, uint64_t a = 0,
                                                   uint64_t b = 0) {
  const int lane = OwnLane();
  running.registers.in.instruction[lane] = instruction;
  running.registers.in.a[lane] = a;
  running.registers.in.b[lane] = b;
  ++running.thread.x;
  Switch(&running.lanes[lane], &running.lanes[lane + 1]);
}

// For lanes.
void AwaitWorkgroup(const char* file, int line);
void WatchLds(void* memory, size_t bytes);
void WatchAccess(const void* address, size_t bytes, bool is_store);

// Returns the first thing that the kernel did wrong, or nothing. `threads` is whole waves.
std::string RunGrid(uint32_t blocks, int threads, const std::function<void()>& kernel);

}  // namespace attnd::harness
