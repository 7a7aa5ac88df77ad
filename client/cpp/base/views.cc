#include "client/cpp/base/views.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "absl/strings/str_join.h"
#include "attnd/tensor.h"
#include "client/cpp/base/cuda.h"

namespace attnd::client {
namespace {

// Two views of one shape, with the dimensions that are adjacent in both joined.
struct Layout {
  struct Axis {
    int64_t size;
    int64_t from;  // The strides.
    int64_t to;
  };

  Layout(const TensorView& from, const TensorView& to) : run(ElementSize(from.dtype)) {
    for (size_t i = from.shape.size(); i-- > 0;) {
      const Axis axis = {from.shape[i], from.strides[i], to.strides[i]};
      if (axis.size == 0) run = 0;
      if (axis.size == 1) continue;
      const Axis inner = axes.empty() ? Axis{run, 1, 1} : axes.back();
      if (axis.from == inner.size * inner.from && axis.to == inner.size * inner.to) {
        (axes.empty() ? run : axes.back().size) *= axis.size;
      } else {
        axes.push_back(axis);
      }
    }
  }

  int64_t run;                        // In bytes.
  absl::InlinedVector<Axis, 3> axes;  // Innermost first.
};

template <typename Visit>
void Walk(std::span<const Layout::Axis> axes, char* from, char* to, const Visit& visit) {
  if (axes.empty()) return visit(from, to);
  const Layout::Axis& axis = axes.back();
  for (int64_t i = 0; i < axis.size; ++i) {
    Walk(axes.first(axes.size() - 1), from + i * axis.from, to + i * axis.to, visit);
  }
}

absl::Status CopyOnGpu(const TensorView& from, const TensorView& to, Layout layout) {
  void* const stream = (from.gpu == TensorView::kHost ? to : from).stream;
  // The driver takes the longest dimension, and a loop the others.
  std::ranges::sort(layout.axes, std::greater(), &Layout::Axis::size);
  if (layout.axes.empty()) layout.axes.push_back({1, 0, 0});
  const Layout::Axis rows = layout.axes[0];
  absl::Status status;
  Walk(std::span(layout.axes).subspan(1), from.data, to.data, [&](char* source, char* target) {
    status.Update(
        cuda::CopyRows(source, rows.from, target, rows.to, layout.run, rows.size, stream));
  });
  if (from.gpu != to.gpu) status.Update(cuda::synchronize(stream));
  return status;
}

// The first byte of a view, and the one after its last.
std::pair<const char*, const char*> ExtentOf(const TensorView& view) {
  std::pair<const char*, const char*> extent = {view.data, view.data + ElementSize(view.dtype)};
  for (size_t i = 0; i < view.shape.size(); ++i) {
    (view.strides[i] < 0 ? extent.first : extent.second) += (view.shape[i] - 1) * view.strides[i];
  }
  return extent;
}

bool Overlap(const TensorView& one, const TensorView& other) {
  if (one.bytes() == 0 || other.bytes() == 0) return false;
  const auto [begin, end] = ExtentOf(one);
  const auto [others_begin, others_end] = ExtentOf(other);
  return begin < others_end && others_begin < end;
}

absl::Status CheckView(const TensorView& view, int gpu) {
  int64_t bytes = ElementSize(view.dtype);
  bool sound = bytes > 0 && !view.shape.empty() && view.strides.size() == view.shape.size();
  for (const int64_t size : view.shape) {
    sound = sound && size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes);
  }
  if (!sound || (bytes > 0 && view.data == nullptr)) {
    return Refuse("a view needs a type, data, and a size and a stride for each dimension");
  }
  if (view.gpu != TensorView::kHost && view.gpu != gpu) {
    return Refuse("a call's tensors are on two GPUs, but may be on one");
  }
  if (view.gpu == TensorView::kHost || bytes == 0 || view.shape.back() == 1 ||
      view.strides.back() == ElementSize(view.dtype)) {
    return absl::OkStatus();
  }
  return Refuse("on a GPU, a tensor's last dimension must be dense");
}

}  // namespace

TensorView TensorView::Dense(v1::DataType dtype, const Sizes& shape, const void* data) {
  TensorView view = {dtype, shape, shape, const_cast<char*>(static_cast<const char*>(data))};
  uint64_t stride = ElementSize(dtype);  // It may wrap, but such a shape is refused.
  for (size_t i = shape.size(); i-- > 0; stride *= shape[i]) view.strides[i] = stride;
  return view;
}

TensorView TensorView::Of(const v1::Tensor& tensor) {
  return Dense(tensor.dtype(), {tensor.shape().begin(), tensor.shape().end()},
               tensor.data().data());
}

int64_t TensorView::bytes() const {
  if (!*this) return 0;
  int64_t bytes = ElementSize(dtype);
  for (const int64_t size : shape) bytes *= size;
  return bytes;
}

TensorView TensorView::Slice(int axis, int64_t begin, int64_t end) const {
  TensorView part = *this;
  if (!*this) return part;
  part.shape[axis] = end - begin;
  if (part.bytes() > 0) part.data += begin * strides[axis];
  return part;
}

const TensorView& PlaceOf(const Tensors& tensors) {
  return tensors.*std::ranges::max(kMembers, {}, [&](auto each) { return (tensors.*each).gpu; });
}

int64_t RunBytes(const TensorView& view) { return Layout(view, view).run; }

void ForEachRun(const TensorView& view, absl::FunctionRef<void(char*, int64_t)> visit) {
  const Layout layout(view, view);
  if (layout.run == 0) return;
  Walk(layout.axes, view.data, view.data, [&](char* run, char*) { visit(run, layout.run); });
}

absl::Status Copy(const TensorView& from, const TensorView& to) {
  ATTND_TRY(CheckShape("the target of a copy", to, from.dtype, from.shape));
  const Layout layout(from, to);
  if (layout.run == 0) return absl::OkStatus();
  if (const int gpu = std::max(from.gpu, to.gpu); gpu != TensorView::kHost) {
    return cuda::On(gpu, [&] { return CopyOnGpu(from, to, layout); });
  }
  Walk(layout.axes, from.data, to.data,
       [&](char* source, char* target) { std::memcpy(target, source, layout.run); });
  return absl::OkStatus();
}

TensorView Allocate(v1::DataType dtype, const TensorView::Sizes& shape, v1::Tensor& tensor) {
  const int64_t bytes = TensorView::Dense(dtype, shape, nullptr).bytes();
  tensor = MakeTensor(dtype, {shape.begin(), shape.end()}, std::string(bytes, 0));
  return TensorView::Of(tensor);
}

absl::StatusOr<TensorView> CopyInto(const TensorView& view, v1::Tensor& tensor) {
  TensorView copy = Allocate(view.dtype, view.shape, tensor);
  ATTND_TRY(Copy(view, copy));
  return copy;
}

v1::Tensor MessageOf(const TensorView& view) {
  v1::Tensor tensor;
  CopyInto(view, tensor).IgnoreError();
  return tensor;
}

absl::Status CheckShape(const char* name, const TensorView& view, v1::DataType dtype,
                        const TensorView::Sizes& shape) {
  if (view.dtype == dtype && view.shape == shape) return absl::OkStatus();
  return Refuse(name, " must be ", v1::DataType_Name(dtype), " [", absl::StrJoin(shape, ", "),
                "], but is ", v1::DataType_Name(view.dtype), " [", absl::StrJoin(view.shape, ", "),
                "]");
}

absl::Status CheckViews(const Tensors& tensors) {
  const int gpu = PlaceOf(tensors).gpu;
  for (const auto member : kMembers) {
    if (tensors.*member) ATTND_TRY(CheckView(tensors.*member, gpu));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Execution> WithSafeOutputs(
    const Tensors& tensors, absl::FunctionRef<absl::StatusOr<v1::Execution>(const Tensors&)> call) {
  ATTND_TRY(CheckViews(tensors));
  const TensorView& out = tensors.out;
  const TensorView& lse = tensors.lse;
  const auto is_read = [&](const TensorView& output) {
    return output && std::ranges::any_of(std::span(kMembers).first(kInputs), [&](auto input) {
             return tensors.*input && Overlap(output, tensors.*input);
           });
  };
  if (!is_read(out) && !is_read(lse)) return call(tensors);
  Tensors apart = tensors;
  v1::AttendResponse outputs;
  if (out) apart.out = Allocate(out.dtype, out.shape, *outputs.mutable_out());
  if (lse) apart.lse = Allocate(lse.dtype, lse.shape, *outputs.mutable_lse());
  ATTND_ASSIGN(v1::Execution execution, call(apart));
  ATTND_TRY(Copy(apart.out, out));
  ATTND_TRY(Copy(apart.lse, lse));
  return execution;
}

}  // namespace attnd::client
