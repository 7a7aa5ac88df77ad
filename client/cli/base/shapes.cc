#include "client/cli/base/shapes.h"

#include "attnd/tensor.h"
#include "client/cli/base/failure.h"
#include "client/cli/base/names.h"

namespace attnd::cli {

double ProjectionShape::bytes() const {
  return static_cast<double>(tokens * (inputs + outputs) + inputs * outputs) *
         client::ElementSize(dtype);
}

v1::DataType Paging::StoredType(v1::DataType dtype) const {
  const v1::DataType stored = kv_dtype.value_or(dtype);
  if (stored == dtype || stored == v1::DATA_TYPE_FP8 || stored == v1::DATA_TYPE_INT8) return stored;
  throw Failure("--kv-dtype is ", NameOf(StoredTypes(), stored),
                ", but must be fp8, int8 or q's type, ", NameOf(DataTypes(), dtype));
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
