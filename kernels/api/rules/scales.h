// The scale that a cache keeps for one vector, or for one group of an MlaRecord. Every device
// stores the same bits.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/api/dtype.h"
#include "kernels/base/host_device.h"

namespace attnd {

// `largest` is the vector's largest magnitude, or NaN if it has one. Its scale brings that to the
// type's last code. A vector that is not finite gets NaN, which then shows in what attends to it.
ATTND_SHARED float TokenScaleOf(DType type, float largest) {
  if (!(largest <= FLT_MAX)) return NAN;
  return fmaxf(largest / (type == DType::kFp8 ? 448.0F : 127.0F), FLT_MIN);
}

}  // namespace attnd
