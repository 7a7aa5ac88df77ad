// cuDNN knows attention by its pattern of operations, so their order and types are not free.
#include "kernels/nvidia/cudnn/graph.h"

#include <numeric>
#include <vector>

#include "kernels/base/status_macros.h"

namespace attnd::cudnn {
namespace {

using Sizes = std::array<int64_t, 4>;  // Sequences, heads, rows, columns.

constexpr int64_t kRows = 2;
constexpr int64_t kColumns = 3;
constexpr int64_t kFirstId = 1;

struct Tensor {
  Descriptor descriptor;
  Sizes sizes;
};

Sizes DenseStrides(const Sizes& sizes) {
  return {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1};
}

Descriptor Describe(int64_t index, cudnnDataType_t type, const Sizes& sizes, const Sizes& strides) {
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, kFirstId + index)
      .Set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
      .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, int64_t{16})
      .SetAll(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, std::span(sizes))
      .SetAll(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, std::span(strides));
}

Tensor List(Operand operand, cudnnDataType_t type, int64_t entries) {
  const Sizes sizes = {entries, 1, 1, 1};
  return {Describe(operand, type, sizes, DenseStrides(sizes)).Finalize(), sizes};
}

Tensor Scalar(Operand operand) {
  const Sizes ones = {1, 1, 1, 1};
  return {Describe(operand, CUDNN_DATA_FLOAT, ones, ones)
              .Set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, true)
              .Finalize(),
          ones};
}

// One of kQ to kLse, stored as [tokens, heads, dim].
Tensor Ragged(Operand operand, cudnnDataType_t type, Sizes sizes) {
  const auto [sequences, heads, tokens, dim] = sizes;
  Sizes strides = {tokens * heads * dim, dim, heads * dim, 1};
  if (operand == kK) {  // It is multiplied transposed.
    std::swap(sizes[kRows], sizes[kColumns]);
    std::swap(strides[kRows], strides[kColumns]);
  }
  const Tensor starts =
      List(static_cast<Operand>(kQStarts + operand), CUDNN_DATA_INT64, sequences + 1);
  return {Describe(operand, type, sizes, strides)
              .Link(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC, {starts.descriptor})
              .Finalize(),
          sizes};
}

class Graph {
 public:
  // A result that is never stored.
  Tensor Temporary(cudnnDataType_t type, const Sizes& sizes) {
    return {Describe(next_index_++, type, sizes, DenseStrides(sizes))
                .Set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, true)
                .Finalize(),
            sizes};
  }

  // The product covers each sequence's own queries, and its keys along `key_side`.
  void Multiply(const Tensor& a, const Tensor& b, const Tensor& product, const Tensor& queries,
                Descriptor::Attribute key_side, const Tensor& keys) {
    const Descriptor how =
        Descriptor(CUDNN_BACKEND_MATMUL_DESCRIPTOR)
            .Set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
            .Finalize();
    operations_.push_back(
        Descriptor(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
            .Link(CUDNN_ATTR_OPERATION_MATMUL_DESC, {how})
            .Link(CUDNN_ATTR_OPERATION_MATMUL_ADESC, {a.descriptor})
            .Link(CUDNN_ATTR_OPERATION_MATMUL_BDESC, {b.descriptor})
            .Link(CUDNN_ATTR_OPERATION_MATMUL_CDESC, {product.descriptor})
            .Link(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, {queries.descriptor})
            .Link(key_side, {keys.descriptor})
            .Finalize());
  }

  // Applies `mode` to each element of one, two or three inputs, in arithmetic of `type`.
  void MapInto(const Tensor& result, cudnnPointwiseMode_t mode, cudnnDataType_t type,
               const std::vector<Tensor>& inputs, int64_t axis = -1) {
    constexpr std::array kInputs = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                    CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                    CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
    Descriptor how(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    how.Set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
        .Set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, type);
    if (axis >= 0) how.Set(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, axis);
    Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    operation.Link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, {how.Finalize()})
        .Link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, {result.descriptor});
    for (size_t i = 0; i < inputs.size(); ++i) operation.Link(kInputs[i], {inputs[i].descriptor});
    operations_.push_back(operation.Finalize());
  }

  Tensor Map(cudnnPointwiseMode_t mode, const std::vector<Tensor>& inputs,
             cudnnDataType_t type = CUDNN_DATA_FLOAT, int64_t axis = -1) {
    Tensor result = Temporary(type, inputs.front().sizes);
    MapInto(result, mode, type, inputs, axis);
    return result;
  }

  Tensor IndexAlong(int64_t axis, const Tensor& like) {
    return Map(CUDNN_POINTWISE_GEN_INDEX, {like}, CUDNN_DATA_INT32, axis);
  }

  Tensor ReduceRows(cudnnReduceTensorOp_t mode, const Tensor& input) {
    Sizes sizes = input.sizes;
    sizes[kColumns] = 1;
    Tensor result = Temporary(CUDNN_DATA_FLOAT, sizes);
    const Descriptor how =
        Descriptor(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
            .Set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
            .Set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, mode)
            .Finalize();
    operations_.push_back(Descriptor(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
                              .Link(CUDNN_ATTR_OPERATION_REDUCTION_DESC, {how})
                              .Link(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, {input.descriptor})
                              .Link(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, {result.descriptor})
                              .Finalize());
    return result;
  }

  Descriptor Finalize(cudnnHandle_t handle) const {
    return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
        .Link(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations_)
        .Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
        .Finalize();
  }

 private:
  std::vector<Descriptor> operations_;
  int64_t next_index_ = kOperands;
};

Tensor HidePadding(Graph& graph, const Tensor& scores, const Tensor& queries, const Tensor& keys) {
  const Tensor row = graph.IndexAlong(kRows, scores);
  const Tensor column = graph.IndexAlong(kColumns, scores);
  const Tensor is_query = graph.Map(CUDNN_POINTWISE_CMP_LT, {row, queries}, CUDNN_DATA_BOOLEAN);
  const Tensor is_key = graph.Map(CUDNN_POINTWISE_CMP_LT, {column, keys}, CUDNN_DATA_BOOLEAN);
  const Tensor both =
      graph.Map(CUDNN_POINTWISE_LOGICAL_AND, {is_query, is_key}, CUDNN_DATA_BOOLEAN);
  return graph.Map(CUDNN_POINTWISE_BINARY_SELECT, {scores, Scalar(kPaddingScore), both});
}

Tensor HideFuture(Graph& graph, const Tensor& scores, const Tensor& queries, const Tensor& keys) {
  const Tensor row = graph.IndexAlong(kRows, scores);
  const Tensor column = graph.IndexAlong(kColumns, scores);
  const Tensor moved = graph.Map(CUDNN_POINTWISE_ADD, {row, keys}, CUDNN_DATA_INT32);
  const Tensor diagonal = graph.Map(CUDNN_POINTWISE_SUB, {moved, queries}, CUDNN_DATA_INT32);
  const Tensor past = graph.Map(CUDNN_POINTWISE_CMP_GE, {diagonal, column}, CUDNN_DATA_BOOLEAN);
  return graph.Map(CUDNN_POINTWISE_BINARY_SELECT, {scores, Scalar(kFutureScore), past});
}

Graph AttentionGraph(const GraphShape& shape) {
  const cudnnDataType_t type = shape.dtype == DType::kF16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
  const auto by_query = [&](int64_t columns) {
    return Sizes{shape.sequences, shape.q_heads, shape.queries, columns};
  };
  const auto by_key = [&](int64_t columns) {
    return Sizes{shape.sequences, shape.kv_heads, shape.keys, columns};
  };
  const Tensor queries = List(kQueryCounts, CUDNN_DATA_INT32, shape.sequences);
  const Tensor keys = List(kKeyCounts, CUDNN_DATA_INT32, shape.sequences);

  Graph graph;
  Tensor scores = graph.Temporary(CUDNN_DATA_FLOAT, by_query(shape.keys));
  graph.Multiply(Ragged(kQ, type, by_query(shape.key_dim)), Ragged(kK, type, by_key(shape.key_dim)),
                 scores, queries, CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, keys);
  scores = graph.Map(CUDNN_POINTWISE_MUL, {scores, Scalar(kScale)});
  scores = HidePadding(graph, scores, queries, keys);
  if (shape.causal) scores = HideFuture(graph, scores, queries, keys);

  const Tensor top = graph.ReduceRows(CUDNN_REDUCE_TENSOR_MAX, scores);
  const Tensor probabilities =
      graph.Map(CUDNN_POINTWISE_EXP, {graph.Map(CUDNN_POINTWISE_SUB, {scores, top})});
  const Tensor sum = graph.ReduceRows(CUDNN_REDUCE_TENSOR_ADD, probabilities);
  graph.MapInto(Ragged(kLse, CUDNN_DATA_FLOAT, by_query(1)), CUDNN_POINTWISE_ADD, CUDNN_DATA_FLOAT,
                {top, graph.Map(CUDNN_POINTWISE_LOG, {sum})});
  const Tensor shares = graph.Temporary(type, scores.sizes);
  graph.MapInto(shares, CUDNN_POINTWISE_DIV, CUDNN_DATA_FLOAT, {probabilities, sum});
  graph.Multiply(shares, Ragged(kV, type, by_key(shape.value_dim)),
                 Ragged(kOut, type, by_query(shape.value_dim)), queries,
                 CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, keys);
  return graph;
}

// The engines that cuDNN proposes, its favourite first.
absl::StatusOr<std::vector<Descriptor>> EnginesFor(const Descriptor& graph) {
  constexpr int64_t kMost = 8;
  const Descriptor heuristic =
      Descriptor(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
          .Link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, {graph})
          .Set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, CUDNN_HEUR_MODE_A)
          .Finalize();
  ATTND_TRY(heuristic.status());
  std::vector<Descriptor> engines;
  std::array<cudnnBackendDescriptor_t, kMost> handles{};
  for (cudnnBackendDescriptor_t& handle : handles) {
    ATTND_TRY(engines.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).status());
    handle = engines.back().get();
  }
  int64_t count = 0;
  ATTND_TRY(ToStatus(FindLibrary()->get(heuristic.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                        CUDNN_TYPE_BACKEND_DESCRIPTOR, kMost, &count,
                                        static_cast<void*>(handles.data()))));
  engines.erase(engines.begin() + std::min(count, kMost), engines.end());
  return engines;
}

}  // namespace

absl::StatusOr<GraphPlan> GraphPlan::Compile(cudnnHandle_t handle, const GraphShape& shape) {
  const Descriptor graph = AttentionGraph(shape).Finalize(handle);
  ATTND_ASSIGN(const std::vector<Descriptor> engines, EnginesFor(graph));
  absl::Status failure = absl::InternalError("it has no engine for this shape");
  for (const Descriptor& engine : engines) {
    Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    plan.Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
        .Link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, {engine});
    failure = plan.Finalize().status();
    if (!failure.ok()) continue;
    int64_t bytes = 0;
    ATTND_TRY(ToStatus(FindLibrary()->get(plan.get(), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                                          CUDNN_TYPE_INT64, 1, nullptr, &bytes)));
    return GraphPlan(std::move(plan), bytes, shape.causal);
  }
  return failure;
}

absl::Status GraphPlan::Enqueue(cudnnHandle_t handle,
                                const std::array<const void*, kOperands>& operands,
                                void* workspace) const {
  std::vector<int64_t> ids(causal_ ? kOperands : kFutureScore);
  std::iota(ids.begin(), ids.end(), kFirstId);
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.SetAll(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, std::span<const int64_t>(ids))
      .SetAll(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
              std::span(operands).first(ids.size()))
      .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace);
  ATTND_TRY(pack.Finalize().status());
  return ToStatus(FindLibrary()->execute(handle, plan_.get(), pack.get()));
}

}  // namespace attnd::cudnn
