#include "client/cli/base/shapes.h"

#include "attnd/tensor.h"
#include "client/cli/base/failure.h"
#include "client/cli/base/names.h"

namespace attnd::cli {

double Shape::Flops(int64_t queries) const {
  const int64_t pairs = queries * seq - (causal ? queries * (queries - 1) / 2 : 0);
  return 4 * static_cast<double>(pairs) * static_cast<double>(batch * heads * head_dim);
}

double ProjectionShape::bytes() const {
  return static_cast<double>(tokens * (inputs + outputs) + inputs * outputs) *
         client::ElementSize(dtype);
}

v1::DataType Paging::StoredType(v1::DataType dtype) const {
  const v1::DataType stored = kv_dtype.value_or(dtype);
  if (stored == dtype || stored == v1::DATA_TYPE_FP8 || stored == v1::DATA_TYPE_INT8) return stored;
  throw Failure("--kv-dtype is ", NameOf(kStoredTypes, stored),
                ", but must be fp8, int8 or q's type, ", NameOf(kDataTypes, dtype));
}

v1::PoolSpec PoolSpecFor(v1::PageOwner owner, const Shape& shape, const Paging& paging,
                         const std::string& device, int64_t layers, int64_t pages) {
  v1::PoolSpec spec;
  spec.set_owner(owner);
  spec.set_dtype(paging.StoredType(shape.dtype));
  spec.set_device(device);
  v1::LayerGroup& group = *spec.add_groups();
  for (int64_t layer = 0; layer < layers; ++layer) group.add_layers(layer);
  group.set_kv_heads(shape.kv_heads);
  group.set_key_dim(shape.head_dim);
  group.set_value_dim(shape.head_dim);
  group.set_page_size(paging.page_size);
  group.set_pages(pages);
  return spec;
}

v1::ExplainPlanRequest ExplainRequestFor(const Shape& shape, const v1::Placement& placement) {
  auto request = RequestFor<v1::ExplainPlanRequest>(shape, placement);
  request.set_dtype(shape.dtype);
  request.set_q_heads(shape.heads);
  request.set_kv_heads(shape.kv_heads);
  request.set_key_dim(shape.head_dim);
  request.set_value_dim(shape.head_dim);
  return request;
}

v1::ExplainProjectionRequest ExplainRequestFor(const ProjectionShape& shape) {
  v1::ExplainProjectionRequest request;
  request.set_dtype(shape.dtype);
  request.set_tokens(shape.tokens);
  request.set_inputs(shape.inputs);
  request.set_outputs(shape.outputs);
  return request;
}

}  // namespace attnd::cli
