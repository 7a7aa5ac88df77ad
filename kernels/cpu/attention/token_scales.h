// Where a tile's scales lie, in pages that are scaled by token.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

// It holds up to kMostStoredRows keys, and none with other pages.
class TokenScales {
 public:
  static constexpr int kLineScales = kCacheLine / sizeof(float);

  // The scales of keys that lie together.
  struct Run {
    const float* k;
    const float* v;
    int32_t count;

    ATTND_SHARED void Prefetch() const {
      for (int32_t i = 0; i < count; i += kLineScales) {
        __builtin_prefetch(k + i, 0, kIntoL1);
        __builtin_prefetch(v + i, 0, kIntoL1);
      }
    }
  };

  void Clear() { size_ = 0; }
  void Add(Run run) { runs_[size_++] = run; }

  ATTND_SHARED void Prefetch() const {
    for (const Run& run : std::span(runs_).first(size_)) run.Prefetch();
  }

  // Gives each key's two scales.
  void Read(float* k, float* v) const {
    for (Run run : std::span(runs_).first(size_)) {
      const auto copy = [&](int count) {
        std::memcpy(std::exchange(k, k + count), std::exchange(run.k, run.k + count),
                    count * sizeof(float));
        std::memcpy(std::exchange(v, v + count), std::exchange(run.v, run.v + count),
                    count * sizeof(float));
        run.count -= count;
      };
      while (run.count >= kLineScales) copy(kLineScales);
      while (run.count > 0) copy(1);
    }
  }

 private:
  std::array<Run, kMostStoredRows> runs_;
  size_t size_ = 0;
};

}  // namespace attnd::cpu
