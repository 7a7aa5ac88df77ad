// The memory that decode needs later, since hardware cannot guess which page comes next.
#pragma once

#include <cstdint>

#include "kernels/base/host_device.h"

namespace attnd::cpu {

// A place in a list of pieces of memory, which the products move on as they read. Requests then
// flow at an even pace.
struct Upcoming {
  static constexpr int kPieceBytes = 128;
  static constexpr int kRunPieces = 2;  // The pieces that are requested together.
  static constexpr int kRunBytes = kRunPieces * kPieceBytes;
  static constexpr int64_t kRunCredit = 1 << 24;
  // The list also has this many entries before `pieces`.
  static constexpr int kBehind = 128;

  // Returns whether a run is due after reading this many more bytes.
  ATTND_SHARED bool Earn(int64_t bytes) { return (credit += bytes * pace) >= 0; }

  // Returns the run that is due.
  ATTND_SHARED const char* const* TakeRun() {
    credit -= kRunCredit;
    pieces += kRunPieces;
    return pieces - kRunPieces;
  }

  const char* const* pieces;
  int64_t pace;  // The credit for each byte that is read.
  bool repeats;  // Whether each piece is requested again, after kBehind / 2 and kBehind others.
  int64_t credit = -kRunCredit;
};

}  // namespace attnd::cpu
