#include "server/rpc/convert/requests.h"

#include <array>
#include <cmath>

#include "kernels/base/status_macros.h"

namespace attnd::rpc {
namespace {

using Sequences = google::protobuf::RepeatedPtrField<v1::Sequence>;

// Checks q, k or v by itself and against q's type.
absl::Status CheckHeads(const Field& field, bool present, const v1::Tensor& tensor,
                        const v1::Tensor& q) {
  if (!present) return Invalid(field.str(), " is missing");
  ATTND_ASSIGN(const DType dtype, ReadEnum(field.Dot("dtype"), tensor.dtype(), kDTypes));
  ATTND_TRY(CheckType(field, tensor, q.dtype(), "q's"));
  return CheckShape(
      field, tensor, SizeOf(dtype),
      {{"tokens", 0, kMaxTokens}, {"heads", 1, kMaxHeads}, {"head size", 1, kMaxHeadDim}});
}

absl::Status ReadValues(const v1::AttendRequest& request, Problem& problem) {
  problem.v_in_k = request.has_v_dim_in_k();
  if (problem.v_in_k) {
    ATTND_TRY(InRange("v_dim_in_k", request.v_dim_in_k(), 1, problem.key_dim));
    problem.value_dim = static_cast<int32_t>(request.v_dim_in_k());
    return absl::OkStatus();
  }
  const v1::Tensor& k = request.k();
  const v1::Tensor& v = request.v();
  ATTND_TRY(CheckHeads("v", request.has_v(), v, request.q()));
  if (v.shape(0) != k.shape(0))
    return Invalid("v has ", v.shape(0), " tokens, but k has ", k.shape(0));
  if (v.shape(1) != k.shape(1))
    return Invalid("v has ", v.shape(1), " heads, but k has ", k.shape(1));
  problem.value_dim = static_cast<int32_t>(v.shape(2));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> ReadPerHead(const char* field,
                                               const google::protobuf::RepeatedField<float>& values,
                                               int32_t heads, bool may_be_minus_infinity) {
  if (!values.empty() && values.size() != heads) {
    return Invalid(field, " has ", values.size(), " entries, but q has ", heads, " heads");
  }
  for (int i = 0; i < values.size(); ++i) {
    if (std::isfinite(values[i]) || (may_be_minus_infinity && values[i] < 0)) continue;
    return Invalid(field, "[", i, "] is ", values[i], ", but must be finite",
                   may_be_minus_infinity ? " or -inf" : "");
  }
  return std::vector<float>(values.begin(), values.end());
}

absl::StatusOr<std::optional<int64_t>> ReadRule(const char* field, bool present, int64_t value,
                                                int64_t least) {
  if (!present) return std::nullopt;
  if (value >= least) return value;
  return Invalid(field, " is ", value, ", but must be at least ", least, "; omit it for no limit");
}

absl::Status ReadPositions(const Field& field, const v1::Sequence& wire, Sequence& sequence) {
  ATTND_TRY(InRange(field.Dot("key_position"), wire.key_position(), -kMaxPosition, kMaxPosition));
  ATTND_TRY(
      InRange(field.Dot("query_position"), wire.query_position(), -kMaxPosition, kMaxPosition));
  sequence.key_position = wire.key_position();
  sequence.query_position = wire.has_query_position()
                                ? wire.query_position()
                                : sequence.key_position + sequence.keys - sequence.queries;
  return absl::OkStatus();
}

absl::Status ReadSequences(const Sequences& sequences, Problem& problem) {
  const Field list = "sequences";
  ATTND_TRY(CheckCount(list, sequences.size(), 0, kMaxSequences));
  int64_t mask_bytes = 0;
  for (const v1::Sequence& wire : sequences) {
    const Field field = list[std::ssize(problem.sequences)];
    ATTND_TRY(InRange(field.Dot("queries"), wire.queries(), 0, kMaxTokens - problem.query_rows()));
    ATTND_TRY(InRange(field.Dot("keys"), wire.keys(), 0, kMaxTokens - problem.key_rows()));
    Sequence& sequence =
        problem.Append(static_cast<int32_t>(wire.queries()), static_cast<int32_t>(wire.keys()));
    ATTND_TRY(ReadPositions(field, wire, sequence));
    if (problem.lists && sequence.key_position < 0) {
      return Invalid(field.Dot("key_position").str(), " is ", sequence.key_position,
                     ", but must not be negative with indices");
    }
    if (wire.has_mask()) ATTND_TRY(ReadMask(field.Dot("mask"), wire.mask(), sequence, mask_bytes));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadOptions(const v1::AttentionOptions& options, Problem& problem) {
  PositionRules& rules = problem.rules;
  rules.causal = options.causal();
  ATTND_ASSIGN(rules.window_left, ReadRule("options.window_left", options.has_window_left(),
                                           options.window_left(), 0));
  ATTND_ASSIGN(rules.window_right, ReadRule("options.window_right", options.has_window_right(),
                                            options.window_right(), 0));
  ATTND_ASSIGN(rules.chunk, ReadRule("options.chunk", options.has_chunk(), options.chunk(), 1));

  problem.scale =
      options.has_scale() ? options.scale() : static_cast<float>(1 / std::sqrt(problem.key_dim));
  if (!std::isfinite(problem.scale)) {
    return Invalid("options.scale is ", problem.scale, ", but must be finite");
  }
  if (options.has_softcap()) {
    if (!std::isfinite(options.softcap()) || options.softcap() <= 0) {
      return Invalid("options.softcap is ", options.softcap(),
                     ", but must be positive and finite; omit it for no cap");
    }
    problem.softcap = options.softcap();
  }
  ATTND_ASSIGN(problem.sinks, ReadPerHead("options.sinks", options.sinks(), problem.q_heads, true));
  ATTND_ASSIGN(problem.alibi_slopes,
               ReadPerHead("options.alibi_slopes", options.alibi_slopes(), problem.q_heads, false));
  ATTND_ASSIGN(problem.precision, ReadEnum("options.precision", options.precision(), kPrecisions));
  problem.batch_invariant = options.batch_invariant();
  if (!options.has_index_block()) return absl::OkStatus();
  if (!problem.lists) return Invalid("options.index_block is set, but indices is missing");
  ATTND_TRY(InRange("options.index_block", options.index_block(), 1, kMaxTokens));
  problem.lists->block = static_cast<int32_t>(options.index_block());
  return absl::OkStatus();
}

absl::StatusOr<KeyLists> ReadLists(const v1::Tensor& indices, int64_t rows, int32_t kv_heads) {
  ATTND_TRY(CheckType("indices", indices, v1::DATA_TYPE_I32, "an index list's"));
  const Dimension tokens = Exactly("tokens", rows);
  const Dimension entries{"entries", 1, kMaxTokens};
  if (indices.shape_size() < 3) {
    ATTND_TRY(CheckShape("indices", indices, sizeof(int32_t), {tokens, entries}));
    return KeyLists{static_cast<int32_t>(indices.shape(1))};
  }
  const int32_t heads = indices.shape(1) == 1 ? 1 : kv_heads;
  ATTND_TRY(CheckShape("indices", indices, sizeof(int32_t),
                       {tokens, Exactly("KV heads", heads), entries}));
  return KeyLists{.entries = static_cast<int32_t>(indices.shape(2)), .heads = heads};
}

absl::StatusOr<Bias> ReadBias(const v1::Tensor& bias, const Problem& problem,
                              std::span<const Sequence> sequences) {
  Bias read{.elements = 1};
  ATTND_ASSIGN(read.dtype, ReadEnum("bias.dtype", bias.dtype(), kDTypes));
  if (read.dtype != DType::kF32 && read.dtype != problem.dtype) {
    return Invalid("bias.dtype is ", EnumName(bias.dtype()), ", but must be DATA_TYPE_F32 or q's");
  }
  int32_t queries = 0;
  int32_t keys = 0;
  for (const Sequence& sequence : sequences) {
    queries = std::max(queries, sequence.queries);
    if (sequence.queries > 0) keys = std::max(keys, sequence.keys);
  }
  // A batch that announces a step has no sequences of its own.
  std::array all = {sequences.empty() ? Dimension{"sequences", 0, kMaxSequences}
                                      : Exactly("sequences", std::ssize(sequences)),
                    Exactly("heads", problem.q_heads), Dimension{"queries", queries, kMaxTokens},
                    Dimension{"keys", keys, kMaxTokens}};
  const int rank = std::min<int>(bias.shape_size(), all.size());
  const auto dimensions = absl::MakeSpan(all).last(rank);
  for (int i = 0; i < rank; ++i) {
    if (bias.shape(i) == 1) dimensions[i] = Exactly(dimensions[i].name, 1);
  }
  ATTND_TRY(CheckShape("bias", bias, SizeOf(read.dtype), dimensions));
  const std::array strides = {&read.key_stride, &read.query_stride, &read.head_stride,
                              &read.sequence_stride};
  // An empty bias is never read, and the product of its other sizes could overflow.
  if (std::ranges::count(bias.shape(), 0) > 0) return Bias{read.dtype};
  for (int i = 0; i < rank; ++i) {
    const int64_t size = bias.shape(rank - 1 - i);
    if (size > 1) *strides[i] = read.elements;
    read.elements *= size;
  }
  return read;
}

absl::Status ReadMask(const Field& field, const v1::Tensor& mask, Sequence& sequence,
                      int64_t& mask_bytes) {
  if (mask.dtype() != v1::DATA_TYPE_BOOL) {
    return Invalid(field.str(), ".dtype is ", EnumName(mask.dtype()),
                   ", but must be DATA_TYPE_BOOL");
  }
  ATTND_TRY(CheckShape(field, mask, 1,
                       {Exactly("queries", sequence.queries), {"keys", 0, sequence.keys}}));
  sequence.mask_keys = static_cast<int32_t>(mask.shape(1));
  sequence.mask_offset = mask_bytes;
  mask_bytes += int64_t{sequence.queries} * sequence.mask_keys;
  return absl::OkStatus();
}

absl::StatusOr<Problem> ReadProblem(const v1::AttendRequest& request) {
  const v1::Tensor& q = request.q();
  const v1::Tensor& k = request.k();
  ATTND_TRY(CheckHeads("q", request.has_q(), q, q));
  ATTND_TRY(CheckHeads("k", request.has_k(), k, q));
  if (q.shape(1) % k.shape(1) != 0) {
    return Invalid("k has ", k.shape(1), " heads, which does not divide q's ", q.shape(1));
  }
  if (k.shape(2) != q.shape(2)) {
    return Invalid("k has head size ", k.shape(2), ", but q has ", q.shape(2));
  }
  Problem problem{.dtype = FromWire(kDTypes, q.dtype()).value_or(DType::kF32),
                  .q_heads = static_cast<int32_t>(q.shape(1)),
                  .kv_heads = static_cast<int32_t>(k.shape(1)),
                  .key_dim = static_cast<int32_t>(q.shape(2))};
  ATTND_TRY(ReadValues(request, problem));
  if (request.has_indices()) {
    ATTND_ASSIGN(problem.lists, ReadLists(request.indices(), q.shape(0), problem.kv_heads));
  }
  ATTND_TRY(ReadOptions(request.options(), problem));
  ATTND_TRY(ReadSequences(request.sequences(), problem));
  if (problem.sequences.empty()) {
    problem.Append(static_cast<int32_t>(q.shape(0)), static_cast<int32_t>(k.shape(0)));
  }
  if (problem.query_rows() != q.shape(0)) {
    return Invalid("sequences have ", problem.query_rows(), " queries, but q has ", q.shape(0));
  }
  if (problem.key_rows() != k.shape(0)) {
    return Invalid("sequences have ", problem.key_rows(), " keys, but k has ", k.shape(0));
  }
  if (request.has_bias()) {
    ATTND_ASSIGN(const Bias bias, ReadBias(request.bias(), problem, problem.sequences));
    if (bias.elements > 0) problem.bias = bias;
  }
  return problem;
}

absl::StatusOr<Problem> ReadProblem(const v1::ExplainPlanRequest& request) {
  ATTND_ASSIGN(const DType dtype, ReadEnum("dtype", request.dtype(), kDTypes));
  ATTND_TRY(InRange("q_heads", request.q_heads(), 1, kMaxHeads));
  ATTND_TRY(InRange("kv_heads", request.kv_heads(), 1, kMaxHeads));
  ATTND_TRY(InRange("key_dim", request.key_dim(), 1, kMaxHeadDim));
  ATTND_TRY(InRange("value_dim", request.value_dim(), 1, kMaxHeadDim));
  if (request.q_heads() % request.kv_heads() != 0) {
    return Invalid("kv_heads is ", request.kv_heads(), ", which does not divide q_heads, ",
                   request.q_heads());
  }
  if (request.sequences().empty()) return Invalid("sequences is empty, but must have an entry");
  Problem problem{.dtype = dtype,
                  .q_heads = static_cast<int32_t>(request.q_heads()),
                  .kv_heads = static_cast<int32_t>(request.kv_heads()),
                  .key_dim = static_cast<int32_t>(request.key_dim()),
                  .value_dim = static_cast<int32_t>(request.value_dim())};
  ATTND_TRY(ReadOptions(request.options(), problem));
  ATTND_TRY(ReadSequences(request.sequences(), problem));
  return problem;
}

absl::StatusOr<engine::Placement> ReadPlacement(const v1::Placement& placement) {
  ATTND_ASSIGN(const auto mapping, ReadEnum("placement.mapping", placement.mapping(), kMappings));
  return engine::Placement{placement.device(), placement.kernel(), mapping};
}

}  // namespace attnd::rpc
