// The sizes and types that a command line describes, and the requests that they become.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "attnd/v1/attnd.pb.h"

namespace attnd::cli {

// A batch of equal sequences.
struct Shape {
  double Flops(int64_t queries) const;  // Of attention for each sequence's last `queries` tokens.

  int64_t batch = 1;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t seq = 0;
  int64_t head_dim = 0;
  v1::DataType dtype = v1::DATA_TYPE_BF16;
  bool causal = false;
};

struct ProjectionShape {
  double bytes() const;  // Of x, the weight and y.

  int64_t tokens = 0;
  int64_t inputs = 0;
  int64_t outputs = 0;
  v1::DataType dtype = v1::DATA_TYPE_BF16;
};

// How a pool keeps K and V.
struct Paging {
  int64_t PagesFor(int64_t tokens) const { return tokens / page_size + (tokens % page_size > 0); }
  // For steps whose tensors have `dtype`.
  v1::DataType StoredType(v1::DataType dtype) const;

  int64_t page_size = 16;
  std::optional<v1::DataType> kv_dtype;
};

// A request for `shape` that lacks only its tensors or their sizes.
template <typename Request>
Request RequestFor(const Shape& shape, const v1::Placement& placement) {
  Request request;
  for (int64_t i = 0; i < shape.batch; ++i) {
    v1::Sequence& sequence = *request.add_sequences();
    sequence.set_queries(shape.seq);
    sequence.set_keys(shape.seq);
  }
  request.mutable_options()->set_causal(shape.causal);
  *request.mutable_placement() = placement;
  return request;
}

// A pool with one group of layers, for steps with the heads and type of `shape`.
v1::PoolSpec PoolSpecFor(v1::PageOwner owner, const Shape& shape, const Paging& paging,
                         const std::string& device, int64_t layers, int64_t pages);

v1::ExplainPlanRequest ExplainRequestFor(const Shape& shape, const v1::Placement& placement);
v1::ExplainProjectionRequest ExplainRequestFor(const ProjectionShape& shape);

}  // namespace attnd::cli
