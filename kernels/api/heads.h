// What a fused layer does to the heads of q and k between their projection and attention.
#pragma once

#include <cstdint>

#include "kernels/base/host_device.h"

namespace attnd {

// A head is first scaled to a root mean square of 1 and multiplied by its norm's weights, and then
// rotated. That is done in f32, and the result is rounded once. The tables are in the device's own
// memory, and a step whose table is null is off.
struct HeadRules {
  const float* q_norm = nullptr;  // [key_dim]
  const float* k_norm = nullptr;  // [key_dim]
  float norm_epsilon = 0;         // Added to the mean square.
  const float* rotary = nullptr;  // [positions, rotary_dim]: each pair's cosine, then each sine.
  int32_t rotary_dim = 0;         // Even. Elements from here on are not rotated.
  bool interleaved = false;       // Pair i is (2i, 2i + 1), and not (i, i + rotary_dim / 2).

  // Element `index` of a head at `position`. normed(i) gives element i before the rotation.
  template <typename Normed>
  ATTND_SHARED float Rotated(const Normed& normed, int32_t index, int32_t position) const {
    if (rotary == nullptr || index >= rotary_dim) return normed(index);
    const int32_t pairs = rotary_dim / 2;
    const bool second = interleaved ? index % 2 == 1 : index >= pairs;
    const int32_t pair = interleaved ? index / 2 : index - (second ? pairs : 0);
    const int32_t apart = interleaved ? 1 : pairs;
    const float* angles = rotary + int64_t{position} * rotary_dim;
    const float partner = second ? normed(index - apart) : -normed(index + apart);
    return normed(index) * angles[pair] + partner * angles[pairs + pair];
  }
};

}  // namespace attnd
