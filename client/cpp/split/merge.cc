#include "attnd/merge.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "attnd/tensor.h"
#include "client/cpp/base/views.h"

namespace attnd::client {

absl::Status Merger::Add(const v1::AttendResponse& part) {
  constexpr double kEmpty = -std::numeric_limits<double>::infinity();
  const std::vector<float> out = ToFloats(part.out());
  const std::vector<float> lse = ToFloats(part.lse());
  const std::vector<int64_t> shape(part.out().shape().begin(), part.out().shape().end());
  if (!IsWellFormed(part.out(), 3) || out.size() != lse.size() * shape[2]) {
    return absl::InvalidArgumentError("a part's out and lse do not belong together");
  }
  if (shape_.empty()) {
    dtype_ = part.out().dtype();
    shape_ = shape;
    out_.assign(out.size(), 0);
    lse_.assign(lse.size(), kEmpty);
  }
  if (shape != shape_ || part.out().dtype() != dtype_ || lse.size() != lse_.size()) {
    return absl::InvalidArgumentError("the parts differ in type or shape");
  }

  const size_t dim = shape_[2];
  for (size_t row = 0; row < lse_.size(); ++row) {
    if (lse[row] == kEmpty) continue;
    const double top = std::max<double>(lse_[row], lse[row]);
    const double ours = std::exp(lse_[row] - top);
    const double theirs = std::exp(lse[row] - top);
    for (size_t i = row * dim; i < (row + 1) * dim; ++i) {
      out_[i] = (out_[i] * ours + out[i] * theirs) / (ours + theirs);
    }
    lse_[row] = top + std::log(ours + theirs);
  }
  return absl::OkStatus();
}

v1::AttendResponse Merger::Result() const {
  v1::AttendResponse result;
  if (shape_.empty()) return result;
  *result.mutable_out() = FromFloats(dtype_, shape_, std::vector<float>(out_.begin(), out_.end()));
  *result.mutable_lse() = FromFloats(v1::DATA_TYPE_F32, {shape_[0], shape_[1]},
                                     std::vector<float>(lse_.begin(), lse_.end()));
  return result;
}

absl::Status Merger::Add(const TensorView& out, const TensorView& lse) {
  v1::AttendResponse part;
  ATTND_TRY(CopyInto(out, *part.mutable_out()).status());
  ATTND_TRY(CopyInto(lse, *part.mutable_lse()).status());
  return Add(part);
}

absl::Status Merger::Write(const TensorView& out, const TensorView& lse) const {
  const v1::AttendResponse result = Result();
  ATTND_TRY(Copy(TensorView::Of(result.out()), out));
  return lse ? Copy(TensorView::Of(result.lse()), lse) : absl::OkStatus();
}

}  // namespace attnd::client
