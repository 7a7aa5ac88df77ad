#include "server/rpc/convert/projection_requests.h"

#include <cmath>

#include "server/rpc/convert/requests.h"

namespace attnd::rpc {
namespace {

using store::StoredWeight;
using store::WeightSpec;

constexpr int32_t kDefaultTile = 128;
constexpr int64_t kMostTile = 1 << 12;
constexpr int64_t kMostCacheBytes = int64_t{1} << 50;

absl::StatusOr<const StoredWeight*> FindFinished(const char* field, store::Handle handle,
                                                 bool table, Operands& operands) {
  if (handle == 0) return Invalid(field, " is missing");
  ATTND_ASSIGN(const StoredWeight* const weight, operands.WeightOf(handle));
  if (weight->spec.table != table) {
    return Invalid(field, " is ", handle, ", which is ",
                   table ? "a weight, but must be a table" : "a table, but must be a weight");
  }
  if (!weight->finished()) return Unmet(field, " is ", handle, ", whose upload is not finished");
  return weight;
}

Projection ProjectionOf(const WeightSpec& weight, int32_t tokens, bool batch_invariant) {
  return {weight.dtype, std::max(tokens, 1), weight.columns(), weight.rows(), batch_invariant};
}

absl::StatusOr<WeightSpec> ReadInlineWeight(const v1::ProjectRequest& request, Operands& operands,
                                            engine::WeightOperand& operand) {
  const v1::Tensor& weight = request.inline_weight();
  ATTND_ASSIGN(const DType dtype, ReadEnum("inline_weight.dtype", weight.dtype(), kDTypes));
  ATTND_TRY(CheckShape("inline_weight", weight, SizeOf(dtype),
                       {{"outputs", 1, kMaxFeatures}, {"inputs", 1, kMaxFeatures}}));
  auto& given = operand.emplace<engine::InlineWeight>();
  ATTND_ASSIGN(given.weight, operands.OnHost("inline_weight", weight));
  if (request.has_bias()) {
    ATTND_TRY(CheckType("bias", request.bias(), weight.dtype(), "the weight's"));
    ATTND_TRY(
        CheckShape("bias", request.bias(), SizeOf(dtype), {Exactly("outputs", weight.shape(0))}));
    ATTND_ASSIGN(given.bias, operands.OnHost("bias", request.bias()));
  }
  return WeightSpec{.dtype = dtype,
                    .shape = {weight.shape().begin(), weight.shape().end()},
                    .device = request.options().device()};
}

absl::StatusOr<WeightSpec> ReadResidentWeight(const v1::ProjectRequest& request, Operands& operands,
                                              engine::WeightOperand& operand) {
  if (request.has_bias()) {
    return Invalid("bias is set, but only inline_weight takes one: a resident weight has its own");
  }
  ATTND_ASSIGN(const StoredWeight* const weight,
               FindFinished("weight", request.weight(), false, operands));
  const std::string& device = request.options().device();
  if (!device.empty() && device != weight->spec.device) {
    return Invalid("options.device is \"", device, "\", but the weight is on ",
                   weight->spec.device);
  }
  operand = weight->packed();
  return weight->spec;
}

// Reads a fused step's weights and tables against the layer that it runs on.
class FusedReader {
 public:
  FusedReader(const v1::FusedStep& wire, Operands& operands, StepInputs& step)
      : wire_(wire), operands_(operands), batch_(step.batch), problem_(step.options) {}

  absl::StatusOr<const StoredWeight*> Find(const char* field, store::Handle handle, bool table) {
    ATTND_ASSIGN(const StoredWeight* const weight, FindFinished(field, handle, table, operands_));
    const WeightSpec& spec = weight->spec;
    const std::string& device = batch_.selection.pool->spec.device;
    if (spec.device != device) {
      return Invalid(field, " is on ", spec.device, ", but the pool is on ", device);
    }
    if ((!table || spec.shape.size() == 3) && spec.dtype != problem_.dtype) {
      return Invalid(field, " is ", std::string(NameOf(spec.dtype)), ", but fused.hidden is ",
                     std::string(NameOf(problem_.dtype)));
    }
    return weight;
  }

  absl::Status CountHeads(const WeightSpec& qkv, const WeightSpec& out) {
    const int64_t keys_and_values =
        int64_t{problem_.kv_heads} * (problem_.key_dim + problem_.value_dim);
    const int64_t heads = (qkv.rows() - keys_and_values) / problem_.key_dim;
    if (heads < 1 || heads > kMaxHeads || heads % problem_.kv_heads != 0 ||
        heads * problem_.key_dim + keys_and_values != qkv.rows()) {
      return Invalid("fused.qkv_weight has ", qkv.rows(), " outputs, but must have Hq * ",
                     problem_.key_dim, " + ", keys_and_values, ", where Hq is a multiple of ",
                     problem_.kv_heads, " from 1 to ", kMaxHeads);
    }
    problem_.q_heads = static_cast<int32_t>(heads);
    return CheckOut(out, problem_.value_dim);
  }

  // In place of CountHeads. `q_up` may be null.
  absl::StatusOr<engine::LatentProjections> ReadLatent(const WeightSpec& down,
                                                       const StoredWeight* q_up,
                                                       const WeightSpec& out) {
    const int32_t latent = problem_.value_dim;
    ATTND_ASSIGN(const StoredWeight* const k_up,
                 Find("fused.latent.k_up", wire_.latent().k_up(), true));
    ATTND_ASSIGN(const StoredWeight* const v_up,
                 Find("fused.latent.v_up", wire_.latent().v_up(), true));
    const std::vector<int32_t>& k = k_up->spec.shape;
    const std::vector<int32_t>& v = v_up->spec.shape;
    if (k.size() != 3 || k[0] > kMaxHeads || k[1] != latent || k[2] > kMaxHeadDim) {
      return Invalid("fused.latent.k_up has shape ", ShapeOf(k_up->spec), ", but must have [Hq, ",
                     latent, ", N], with Hq at most ", kMaxHeads, " and N at most ", kMaxHeadDim);
    }
    if (v.size() != 3 || v[0] != k[0] || v[1] > kMaxHeadDim || v[2] != latent) {
      return Invalid("fused.latent.v_up has shape ", ShapeOf(v_up->spec), ", but must have [", k[0],
                     ", V, ", latent, "], with V at most ", kMaxHeadDim);
    }
    problem_.q_heads = k[0];
    const LatentSizes sizes{q_up == nullptr ? 0 : q_up->spec.columns(), k[2], v[1]};
    if (const int64_t width = sizes.QueryWidth(problem_);
        q_up != nullptr && q_up->spec.rows() != width) {
      return Invalid("fused.latent.q_weight has ", q_up->spec.rows(), " outputs, but ", k[0],
                     " heads of size ", width / k[0], " make ", width);
    }
    if (const int64_t width = sizes.DownWidth(problem_); down.rows() != width) {
      return Invalid("fused.qkv_weight has ", down.rows(), " outputs, but must have ",
                     width - problem_.key_dim, q_up == nullptr ? " for q" : " for q's latent",
                     " and ", problem_.key_dim, " for the key");
    }
    if (q_up == nullptr && wire_.q_norm() != 0) {
      return Invalid("fused.q_norm is for q's latent, but fused.latent.q_weight is missing");
    }
    ATTND_TRY(CheckOut(out, sizes.output_dim));
    return engine::LatentProjections{sizes, k_up->table<void>(), v_up->table<void>()};
  }

  absl::StatusOr<HeadRules> ReadHeadRules(const std::optional<engine::LatentProjections>& latent) {
    HeadRules rules{.norm_epsilon = wire_.norm_epsilon(), .interleaved = wire_.interleaved()};
    ATTND_ASSIGN(rules.q_norm, ReadNorm("fused.q_norm", wire_.q_norm(),
                                        latent ? latent->sizes.query_latent : problem_.key_dim));
    ATTND_ASSIGN(rules.k_norm, ReadNorm("fused.k_norm", wire_.k_norm(),
                                        latent ? problem_.value_dim : problem_.key_dim));
    const bool norms = wire_.q_norm() != 0 || wire_.k_norm() != 0;
    if (norms ? !std::isfinite(rules.norm_epsilon) || rules.norm_epsilon < 0
              : rules.norm_epsilon != 0) {
      return Invalid("fused.norm_epsilon is ", rules.norm_epsilon, ", but must be ",
                     norms ? "finite and not negative" : "0, as there is no norm");
    }
    if (wire_.rotary() != 0) {
      ATTND_TRY(ReadRotary(rules));
    } else if (rules.interleaved) {
      return Invalid("fused.interleaved is set, but fused.rotary is missing");
    }
    return rules;
  }

 private:
  static std::string ShapeOf(const WeightSpec& spec) {
    return absl::StrCat("[", absl::StrJoin(spec.shape, ", "), "]");
  }

  absl::Status CheckOut(const WeightSpec& out, int32_t head_dim) const {
    const int64_t width = int64_t{problem_.q_heads} * head_dim;
    if (out.columns() == width) return absl::OkStatus();
    return Invalid("fused.out_weight has ", out.columns(), " inputs, but ", problem_.q_heads,
                   " heads of size ", head_dim, " make ", width);
  }

  absl::StatusOr<const float*> ReadNorm(const char* field, store::Handle handle, int32_t dim) {
    if (handle == 0) return nullptr;
    ATTND_ASSIGN(const StoredWeight* const table, Find(field, handle, true));
    const WeightSpec& spec = table->spec;
    if (spec.shape.size() == 1 && spec.columns() == dim) return table->table();
    return Invalid(field, " has shape ", ShapeOf(spec), ", but must have [", dim, "]");
  }

  absl::Status ReadRotary(HeadRules& rules) {
    ATTND_ASSIGN(const StoredWeight* const table, Find("fused.rotary", wire_.rotary(), true));
    const WeightSpec& spec = table->spec;
    if (spec.shape.size() != 2 || spec.columns() % 2 != 0 || spec.columns() > problem_.key_dim) {
      return Invalid("fused.rotary has shape ", ShapeOf(spec),
                     ", but must have [positions, R], with R even and at most ", problem_.key_dim);
    }
    if (const int32_t width = problem_.key_dim - problem_.value_dim;
        wire_.has_latent() && spec.columns() != width) {
      return Invalid("fused.rotary has shape ", ShapeOf(spec), ", but the group's keys have ",
                     width, " elements after their latent");
    }
    const store::Positions& positions = batch_.positions;
    if (positions.lowest < 0 || positions.highest >= spec.rows()) {
      return Invalid(positions.given ? "batch.positions has" : "batch.sequences has a query at",
                     " position ", positions.lowest < 0 ? positions.lowest : positions.highest,
                     ", but fused.rotary has positions 0 to ", spec.rows() - 1);
    }
    rules.rotary = table->table();
    rules.rotary_dim = spec.columns();
    return absl::OkStatus();
  }

  const v1::FusedStep& wire_;
  Operands& operands_;
  const store::Batch& batch_;
  Problem& problem_;
};

absl::Status ListQueryPositions(store::Batch& batch) {
  if (std::ssize(batch.positions.rows) == batch.queries()) return absl::OkStatus();
  ATTND_TRY(batch.charge.Add(batch.queries() * int64_t{sizeof(int32_t)}));
  batch.positions.rows.reserve(batch.queries());
  for (const Sequence& sequence : batch.sequences) {
    for (int32_t query = 0; query < sequence.queries; ++query) {
      batch.positions.Add(sequence.query_position + query);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<WeightSpec> ReadWeightSpec(const v1::WeightSpec& wire) {
  WeightSpec spec{.bias = wire.bias(), .table = wire.table(), .device = wire.device()};
  ATTND_ASSIGN(spec.dtype, ReadEnum("spec.dtype", wire.dtype(), kDTypes));
  if (spec.table && wire.shape_size() < 3 && spec.dtype != DType::kF32) {
    return Invalid("spec.dtype is ", EnumName(wire.dtype()), ", but a table's must be ",
                   EnumName(v1::DATA_TYPE_F32), " unless it has three dimensions");
  }
  if (spec.table && spec.bias) return Invalid("spec.bias is set, but a table has none");
  const Field shape = "spec.shape";
  ATTND_TRY(CheckCount(shape, wire.shape_size(), spec.table ? 1 : 2, spec.table ? 3 : 2));
  for (int i = 0; i < wire.shape_size(); ++i) {
    ATTND_TRY(InRange(shape[i], wire.shape(i), 1, kMaxFeatures));
    spec.shape.push_back(static_cast<int32_t>(wire.shape(i)));
  }
  // With two sizes, the bytes cannot overflow, and the quota refuses them.
  if (wire.shape_size() == 3) ATTND_TRY(CheckElements("spec", wire.shape()));
  return spec;
}

absl::StatusOr<ProjectInputs> ReadProject(const v1::ProjectRequest& request, Operands& operands) {
  if (!request.has_x()) return Invalid("x is missing");
  if (request.regions().has_lse()) return Invalid("regions.lse is set, but a projection has none");
  ProjectInputs inputs;
  ATTND_ASSIGN(inputs.wish, ReadWish(request.options()));
  ATTND_ASSIGN(const WeightSpec weight, request.has_inline_weight()
                                            ? ReadInlineWeight(request, operands, inputs.weight)
                                            : ReadResidentWeight(request, operands, inputs.weight));
  const v1::Tensor& x = request.x();
  ATTND_TRY(CheckType("x", x, ToWire(kDTypes, weight.dtype), "the weight's"));
  ATTND_TRY(
      CheckShape("x", x, SizeOf(weight.dtype),
                 {{"tokens", 0, kMaxTokens}, Exactly("the weight's inputs", weight.columns())}));
  ATTND_ASSIGN(inputs.rows.x, operands.Input("x", x));
  inputs.rows.tokens = static_cast<int32_t>(x.shape(0));
  inputs.rows.memory = operands.memory();
  inputs.projection = ProjectionOf(weight, inputs.rows.tokens, request.options().batch_invariant());
  ATTND_ASSIGN(inputs.projection.precision,
               ReadEnum("options.precision", request.options().precision(), kPrecisions));
  inputs.device = weight.device.empty() ? operands.gpu() : weight.device;
  ATTND_TRY(operands.CheckDevice(
      request.has_inline_weight() ? "options.device" : "the weight's device", inputs.device));
  return inputs;
}

absl::StatusOr<Projection> ReadProjection(const std::string& field,
                                          const v1::ExplainProjectionRequest& wire) {
  ATTND_ASSIGN(const DType dtype, ReadEnum((field + "dtype").c_str(), wire.dtype(), kDTypes));
  ATTND_TRY(InRange((field + "tokens").c_str(), wire.tokens(), 1, kMaxTokens));
  ATTND_TRY(InRange((field + "inputs").c_str(), wire.inputs(), 1, kMaxFeatures));
  ATTND_TRY(InRange((field + "outputs").c_str(), wire.outputs(), 1, kMaxFeatures));
  if (wire.topology().empty() && (wire.tile() != 0 || wire.has_cache_bytes())) {
    return Invalid(field, "tile or ", field, "cache_bytes is set, but they need a topology");
  }
  ATTND_ASSIGN(const Precision precision, ReadEnum((field + "options.precision").c_str(),
                                                   wire.options().precision(), kPrecisions));
  return Projection{.dtype = dtype,
                    .tokens = static_cast<int32_t>(wire.tokens()),
                    .inputs = static_cast<int32_t>(wire.inputs()),
                    .outputs = static_cast<int32_t>(wire.outputs()),
                    .batch_invariant = wire.options().batch_invariant(),
                    .precision = precision};
}

absl::StatusOr<engine::ProjectionPlacement> ReadWish(const v1::ProjectionOptions& options) {
  ATTND_ASSIGN(const auto order, ReadEnum("options.stationary", options.stationary(), kOrders));
  return engine::ProjectionPlacement{options.kernel(), order};
}

absl::StatusOr<engine::ImaginedDevice> ReadImaginedDevice(
    const v1::ExplainProjectionRequest& request) {
  const v1::ProjectionOptions& options = request.options();
  if (!options.device().empty() || !options.kernel().empty() || options.batch_invariant() ||
      options.precision() != v1::PRECISION_EXACT) {
    return Invalid("topology is set, so of the options only options.stationary may be");
  }
  ATTND_TRY(InRange("tile", request.tile(), 0, kMostTile));
  ATTND_TRY(InRange("cache_bytes", request.cache_bytes(), 0, kMostCacheBytes));
  engine::ImaginedDevice device{request.topology(), request.tile() == 0
                                                        ? kDefaultTile
                                                        : static_cast<int32_t>(request.tile())};
  if (request.has_cache_bytes()) device.cache_bytes = request.cache_bytes();
  return device;
}

absl::Status ReadFusedStep(const v1::StepRequest& request, Operands& operands, StepInputs& step) {
  const v1::FusedStep& wire = request.fused();
  store::Batch& batch = step.batch;
  FusedReader reader(wire, operands, step);
  ATTND_ASSIGN(const StoredWeight* const qkv,
               reader.Find("fused.qkv_weight", wire.qkv_weight(), false));
  ATTND_ASSIGN(const StoredWeight* const out,
               reader.Find("fused.out_weight", wire.out_weight(), false));
  engine::LayerProjections& layer = step.layer.fused.emplace();
  const StoredWeight* q_up = nullptr;
  if (const store::Handle handle = wire.latent().q_weight(); handle != 0) {
    ATTND_ASSIGN(q_up, reader.Find("fused.latent.q_weight", handle, false));
  }
  if (!wire.has_latent()) {
    ATTND_TRY(reader.CountHeads(qkv->spec, out->spec));
  } else if (request.options().has_scale()) {
    ATTND_ASSIGN(layer.latent, reader.ReadLatent(qkv->spec, q_up, out->spec));
  } else {
    return Invalid("options.scale is missing, but has no default with fused.latent");
  }
  ATTND_TRY(ReadOptions(request.options(), step.options));
  ATTND_TRY(CheckShape("fused.hidden", wire.hidden(), SizeOf(step.options.dtype),
                       {Exactly("the batch's queries", batch.queries()),
                        Exactly("qkv_weight's inputs", qkv->spec.columns())}));
  TokenRows& rows = layer.rows;
  rows.tokens = batch.queries();
  ATTND_ASSIGN(rows.x, operands.Input("fused.hidden", wire.hidden()));
  rows.memory = operands.memory();
  ATTND_TRY(ListQueryPositions(batch));
  layer.positions = batch.positions.rows;
  ATTND_ASSIGN(layer.heads, reader.ReadHeadRules(layer.latent));

  engine::ProjectionPlacement wish{.kernel = wire.projection_kernel(),
                                   .field = "fused.projection_kernel"};
  ATTND_ASSIGN(wish.order, ReadEnum("fused.stationary", wire.stationary(), kOrders));
  for (const StoredWeight* const weight : {qkv, q_up, out}) {
    if (weight == nullptr) continue;
    const Projection projection =
        ProjectionOf(weight->spec, rows.tokens, step.options.batch_invariant);
    ATTND_ASSIGN(auto planned, step.bound.Bind(projection, wish));
    layer.resident.push_back({std::move(planned), weight->packed()});
  }
  return absl::OkStatus();
}

}  // namespace attnd::rpc
