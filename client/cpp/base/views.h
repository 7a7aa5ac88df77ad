// Walking, copying and checking views.
#pragma once

#include <array>

#include "attnd/view.h"
#include "client/cpp/base/errors.h"

namespace attnd::client {

// The inputs, and then the outputs.
inline constexpr std::array kMembers = {&Tensors::q,       &Tensors::k,    &Tensors::v,
                                        &Tensors::indices, &Tensors::bias, &Tensors::weights,
                                        &Tensors::out,     &Tensors::lse};
// Places in kMembers.
enum Member : uint8_t { kQ, kK, kV, kIndices, kBias, kWeights, kOut, kLse };
inline constexpr size_t kInputs = kOut;

// One of the views that are on a GPU, if any is.
const TensorView& PlaceOf(const Tensors& tensors);

// The size of each stretch of adjacent bytes.
int64_t RunBytes(const TensorView& view);
inline bool IsDense(const TensorView& view) { return RunBytes(view) == view.bytes(); }
// Visits those stretches in row-major order.
void ForEachRun(const TensorView& view, absl::FunctionRef<void(char*, int64_t)> visit);

// The two have one type and shape. A copy within a GPU is only enqueued, on the stream of `from`.
absl::Status Copy(const TensorView& from, const TensorView& to);

// Makes `tensor` that type and shape, and gives a view of its zeros.
TensorView Allocate(v1::DataType dtype, const TensorView::Sizes& shape, v1::Tensor& tensor);

// Copies a view from anywhere into `tensor`, and gives a view of that.
absl::StatusOr<TensorView> CopyInto(const TensorView& view, v1::Tensor& tensor);

// A copy of a view on the host.
v1::Tensor MessageOf(const TensorView& view);

// Accepts a view of that type and shape.
absl::Status CheckShape(const char* name, const TensorView& view, v1::DataType dtype,
                        const TensorView::Sizes& shape);

// Accepts views that are sound, and on at most one GPU.
absl::Status CheckViews(const Tensors& tensors);

// Checks the views, and runs `call` on them. A call that is split
// or sent again reads its inputs after it has written some output, so an output that overlaps one
// is replaced, and filled at the end.
absl::StatusOr<v1::Execution> WithSafeOutputs(
    const Tensors& tensors, absl::FunctionRef<absl::StatusOr<v1::Execution>(const Tensors&)> call);

}  // namespace attnd::client
