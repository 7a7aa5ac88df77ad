// Turns a type, or a small count, into a constant for a kernel's templates.
#pragma once

#include "kernels/api/dtype.h"
#include "kernels/base/host_device.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

// These two call body.operator()<type>().
template <typename Body>
ATTND_SHARED void WithFloatType(DType type, Body body) {
  if (type == DType::kF32) return body.template operator()<DType::kF32>();
  if (type == DType::kF16) return body.template operator()<DType::kF16>();
  return body.template operator()<DType::kBF16>();
}

template <typename Body>
ATTND_SHARED void WithType(DType type, Body body) {
  if (type == DType::kFp8) return body.template operator()<DType::kFp8>();
  if (type == DType::kInt8) return body.template operator()<DType::kInt8>();
  return WithFloatType(type, body);
}

// Calls body.operator()<count>(), for a count from 1 to Most.
template <int Most, typename Body>
ATTND_SHARED void WithCount(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return WithCount<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

// Calls body.operator()<rows>(), for a decode panel.
template <typename Body>
ATTND_SHARED void WithRows(const Panel& panel, int64_t lanes, Body body) {
  if (panel.line_keys == lanes) return body.template operator()<1>();
  if (panel.line_keys == lanes / 2) return body.template operator()<2>();
  return body.template operator()<kDecodePanelRows>();
}

// Calls body.operator()<type, rows>(). With Bf16Queries, the type is bf16, fp8 or int8.
template <bool Bf16Queries = false, typename Body>
void WithShape(const Panel& panel, int64_t lanes, DType type, Body body) {
  WithType(type, [&]<DType Type>() {
    if constexpr (!Bf16Queries || (Type != DType::kF32 && Type != DType::kF16)) {
      WithRows(panel, lanes, [&]<int Rows>() { body.template operator()<Type, Rows>(); });
    }
  });
}

}  // namespace attnd::cpu
