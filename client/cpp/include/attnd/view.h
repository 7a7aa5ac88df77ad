// Tensors that stay in the caller's memory.
#pragma once

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "attnd/v1/attnd.pb.h"

namespace attnd::client {

// It owns nothing. One that has no type stands for a tensor that is absent.
struct TensorView {
  using Sizes = absl::InlinedVector<int64_t, 3>;
  static constexpr int kHost = -1;

  // Row-major, on the host.
  static TensorView Dense(v1::DataType dtype, const Sizes& shape, const void* data);
  // Of an inline tensor that is well formed.
  static TensorView Of(const v1::Tensor& tensor);

  explicit operator bool() const { return dtype != v1::DATA_TYPE_UNSPECIFIED; }
  int64_t bytes() const;
  int64_t rows() const { return shape.empty() ? 0 : shape[0]; }
  // Keeps [begin, end) of one dimension. An absent tensor stays absent.
  TensorView Slice(int axis, int64_t begin, int64_t end) const;

  v1::DataType dtype = v1::DATA_TYPE_UNSPECIFIED;
  Sizes shape;
  Sizes strides;  // In bytes. On a GPU, the last dimension must be dense.
  char* data = nullptr;
  // For memory of a GPU's primary context: its CUDA ordinal, and the CUstream that orders the
  // tensor's use. Inputs are read after that stream's earlier work, and outputs are written before
  // its later work.
  int gpu = kHost;
  void* stream = nullptr;
};

// The tensors of Attend or of a step, as in attnd.proto, on the host or on one GPU. A fused
// step's hidden states stand as `q`. `out` is needed with `q`, unless a Select keeps its result,
// and may overlap the inputs. After a failed call, the outputs may hold anything.
struct Tensors {
  TensorView q;
  TensorView k;
  TensorView v;
  TensorView out;
  TensorView lse;  // If it is wanted.
  TensorView indices;
  TensorView bias;
  TensorView weights;  // Select's.
};

// Pages as in ReadPagesResponse, on the host. Those that their group lacks are absent.
struct PageTensors {
  TensorView k;
  TensorView v;
  TensorView k_scales;
  TensorView v_scales;
};

// The same for Project. `weight` and `bias` are absent with a resident weight.
struct ProjectionTensors {
  TensorView x;
  TensorView weight;
  TensorView bias;
  TensorView y;
};

}  // namespace attnd::client
