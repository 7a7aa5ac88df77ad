// Divides a worker's memory into arrays that start on cache lines.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/api/plan.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

class Scratch {
 public:
  static constexpr int64_t kLineFloats = 16;
  static constexpr int64_t kFloatBytes = sizeof(float);

  // An odd number of cache lines, so that a column's rows fall into different sets of the cache.
  static int64_t PitchFor(int64_t floats) {
    return (CeilDiv(floats, kLineFloats) | 1) * kLineFloats;
  }
  static int64_t BytePitchFor(int64_t bytes) {
    return PitchFor(CeilDiv(bytes, kFloatBytes)) * kFloatBytes;
  }

  // Calls lay_out(Scratch&) twice: to measure, and then with `memory` grown to fit.
  template <typename LayOut>
  static void Divide(std::vector<float>& memory, LayOut lay_out) {
    Scratch measured;
    lay_out(measured);
    const size_t floats = measured.used_ + kLineFloats;
    if (memory.size() < floats) memory.resize(floats);
    void* start = memory.data();
    size_t space = memory.size() * sizeof(float);
    Scratch scratch;
    scratch.base_ = static_cast<float*>(
        std::align(kLineFloats * sizeof(float), measured.used_ * sizeof(float), start, space));
    lay_out(scratch);
  }

  float* Take(int64_t floats) {
    float* start = base_ == nullptr ? nullptr : base_ + used_;
    used_ += RoundUp(floats, kLineFloats);
    return start;
  }

  char* TakeBytes(int64_t bytes) {
    return reinterpret_cast<char*>(Take(CeilDiv(bytes, kFloatBytes)));
  }

  // Gives the panel its arrays of one line.
  void TakeLines(Panel& panel, int64_t lanes) {
    for (float** line : {&panel.max, &panel.sum, &panel.decay, &panel.slope}) *line = Take(lanes);
    for (int32_t** line : {&panel.alibi_origin, &panel.key_begin, &panel.key_end}) {
      *line = reinterpret_cast<int32_t*>(Take(lanes));
    }
  }

 private:
  float* base_ = nullptr;
  size_t used_ = 0;
};

}  // namespace attnd::cpu
