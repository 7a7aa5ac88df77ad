// Merges the results of attending the same queries to different keys.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "attnd/view.h"

namespace attnd::client {

// Give each part its sequences' true positions, and give the sinks to one part only.
class Merger {
 public:
  // Fails when the part's type or shape differs from the first one's.
  absl::Status Add(const v1::AttendResponse& part);

  // Has `out` and `lse`. The parts are summed in float64, and rounded once.
  v1::AttendResponse Result() const;

  // The same on views. Write leaves out an `lse` that is absent.
  absl::Status Add(const TensorView& out, const TensorView& lse);
  absl::Status Write(const TensorView& out, const TensorView& lse) const;

 private:
  v1::DataType dtype_ = v1::DATA_TYPE_UNSPECIFIED;
  std::vector<int64_t> shape_;
  std::vector<double> out_;
  std::vector<double> lse_;
};

}  // namespace attnd::client
