// Where each caller's rows lie in the tensors of an attention launch that several callers share.
#pragma once

#include <span>

#include "kernels/api/operation.h"

namespace attnd {

// The callers' rows lie end to end in each tensor.
struct DenseTensors {
  char* q = nullptr;
  char* k = nullptr;
  char* v = nullptr;  // Not used when V lies in K.
  char* out = nullptr;
  char* lse = nullptr;

  static int64_t BytesFor(const TensorBytes& bytes) {
    return bytes.q + bytes.k + bytes.v + bytes.outputs();
  }
  // In one buffer of the host. lse comes first, since it may need a wider alignment than the
  // others.
  static DenseTensors In(void* buffer, const TensorBytes& bytes) {
    char* const lse = static_cast<char*>(buffer);
    char* const q = lse + bytes.lse;
    return {q, q + bytes.q, q + bytes.q + bytes.k, q + bytes.q + bytes.k + bytes.v, lse};
  }

  void LendTo(const Problem& problem, Tensors& tensors) const {
    tensors.q = q;
    tensors.k = k;
    tensors.v = problem.v_in_k ? k : v;
    tensors.out = out;
    tensors.lse = reinterpret_cast<float*>(lse);
  }

  // These call copy(to, from, bytes) for each caller's part of each tensor, unless it is empty.
  template <typename Copy>
  void ForEachInput(std::span<const AttentionRows> callers, const Copy& copy) const {
    DenseTensors next = *this;
    const auto gather = [&](char*& to, const void* from, int64_t bytes) {
      if (bytes > 0) copy(to, from, bytes);
      to += bytes;
    };
    for (const AttentionRows& caller : callers) {
      gather(next.q, caller.q, caller.bytes.q);
      gather(next.k, caller.k, caller.bytes.k);
      gather(next.v, caller.v, caller.bytes.v);
    }
  }
  template <typename Copy>
  void ForEachOutput(std::span<const AttentionRows> callers, const Copy& copy) const {
    DenseTensors next = *this;
    const auto scatter = [&](void* to, char*& from, int64_t bytes) {
      if (to != nullptr && bytes > 0) copy(to, from, bytes);
      from += bytes;
    };
    for (const AttentionRows& caller : callers) {
      scatter(caller.out, next.out, caller.bytes.out);
      scatter(caller.lse, next.lse, caller.bytes.lse);
    }
  }
};

}  // namespace attnd
