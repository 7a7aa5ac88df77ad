#include "server/rpc/convert/pool_requests.h"

#include <cmath>
#include <limits>

namespace attnd::rpc {
namespace {

constexpr double kLeastTtl = 0.1;
constexpr double kMostTtl = 86400;
constexpr double kDefaultTtl = 60;

// `refusal` says why there may be none, or is null.
absl::StatusOr<std::vector<float>> ReadScales(const Field& field,
                                              const google::protobuf::RepeatedField<float>& scales,
                                              const store::GroupSpec& group, const char* refusal) {
  if (scales.empty()) return std::vector<float>();
  if (refusal != nullptr) return Invalid(field.str(), " must be empty, as ", refusal);
  const int64_t count = std::ssize(group.layers) * group.kv_heads;
  ATTND_TRY(CheckCount(field, scales.size(), count, count));
  for (int i = 0; i < scales.size(); ++i) {
    // The reciprocal of a subnormal number may be infinite.
    if (std::isnormal(scales[i]) && scales[i] > 0) continue;
    return Invalid(field[i].str(), " is ", scales[i], ", but must be positive, finite and normal");
  }
  return std::vector<float>(scales.begin(), scales.end());
}

// `group` has all but its scales, and its pages hold `dtype`.
absl::Status ReadScaling(const Field& field, const v1::LayerGroup& wire, DType dtype,
                         store::GroupSpec& group) {
  if (wire.mla_record() &&
      (dtype != DType::kFp8 || !group.v_in_k || group.value_dim != MlaRecord::kLatent ||
       group.key_dim != MlaRecord::kLatent + MlaRecord::kRotary)) {
    return Invalid(field.str(),
                   ".mla_record is set, so the group must be fp8, with v_in_k, key_dim 576 and "
                   "value_dim 512");
  }
  const char* unscaled = wire.mla_record() ? "mla_record is set" : nullptr;
  if (!IsQuantized(dtype)) unscaled = "the group is neither fp8 nor int8";
  ATTND_ASSIGN(group.key_scales,
               ReadScales(field.Dot("key_scales"), wire.key_scales(), group, unscaled));
  ATTND_ASSIGN(group.value_scales, ReadScales(field.Dot("value_scales"), wire.value_scales(), group,
                                              group.v_in_k ? "v_in_k is set" : unscaled));
  if (group.key_scales.empty() && group.value_scales.empty()) {
    if (IsQuantized(dtype)) {
      group.scaling = wire.mla_record() ? Scaling::kMlaRecord : Scaling::kByToken;
    }
    return absl::OkStatus();
  }
  // The side that has none gets scales of 1, which would round int8 to whole numbers.
  const bool both = !group.key_scales.empty() && (group.v_in_k || !group.value_scales.empty());
  if (both || dtype == DType::kFp8) return absl::OkStatus();
  return Invalid(field.Dot(group.key_scales.empty() ? "key_scales" : "value_scales").str(),
                 " is empty, but an int8 group needs both kinds of scales, or neither for a scale "
                 "for each token and head");
}

absl::StatusOr<store::GroupSpec> ReadGroup(const Field& field, const v1::LayerGroup& wire,
                                           const store::PoolSpec& pool) {
  const Field layers = field.Dot("layers");
  ATTND_TRY(CheckCount(layers, wire.layers_size(), 1, kMaxLayers));
  for (int i = 0; i < wire.layers_size(); ++i) {
    ATTND_TRY(InRange(layers[i], wire.layers(i), 0, kMaxLayers - 1));
  }
  ATTND_TRY(InRange(field.Dot("kv_heads"), wire.kv_heads(), 1, kMaxHeads));
  ATTND_TRY(InRange(field.Dot("key_dim"), wire.key_dim(), 1, kMaxHeadDim));
  ATTND_TRY(InRange(field.Dot("value_dim"), wire.value_dim(), 1,
                    wire.v_in_k() ? wire.key_dim() : kMaxHeadDim));
  ATTND_TRY(InRange(field.Dot("page_size"), wire.page_size(), 1, kMaxTokens));
  ATTND_TRY(InRange(field.Dot("pages"), wire.pages(), 1, std::numeric_limits<int32_t>::max()));
  ATTND_TRY(InRange(field.Dot("window_left"), wire.window_left(), 0, kMaxPosition));
  ATTND_TRY(InRange(field.Dot("rewind_tokens"), wire.rewind_tokens(), 0, kMaxPosition));
  if (wire.rewind_tokens() != 0 && !wire.has_window_left()) {
    return Invalid(field.str(), ".rewind_tokens is ", wire.rewind_tokens(),
                   ", but must be 0 without window_left");
  }
  store::GroupSpec group{.layers = {wire.layers().begin(), wire.layers().end()},
                         .kv_heads = static_cast<int32_t>(wire.kv_heads()),
                         .key_dim = static_cast<int32_t>(wire.key_dim()),
                         .value_dim = static_cast<int32_t>(wire.value_dim()),
                         .v_in_k = wire.v_in_k(),
                         .page_size = static_cast<int32_t>(wire.page_size()),
                         .pages = static_cast<int32_t>(wire.pages()),
                         .rewind_tokens = wire.rewind_tokens()};
  if (wire.has_window_left()) group.window_left = wire.window_left();
  if (wire.dtype() != v1::DATA_TYPE_UNSPECIFIED) {
    ATTND_ASSIGN(group.dtype, ReadEnum(field.Dot("dtype"), wire.dtype(), kPoolDTypes));
  }
  ATTND_TRY(ReadScaling(field, wire, pool.TypeOf(group), group));
  return group;
}

}  // namespace

absl::StatusOr<store::Clock::duration> ReadTtl(const char* field, bool present, double seconds) {
  const double ttl = present ? seconds : kDefaultTtl;
  if (ttl >= kLeastTtl && ttl <= kMostTtl) {
    return std::chrono::round<store::Clock::duration>(Seconds(ttl));
  }
  return Invalid(field, " is ", ttl, ", but must be ", kLeastTtl, " to ", kMostTtl);
}

absl::StatusOr<store::PoolSpec> ReadPoolSpec(const v1::PoolSpec& wire) {
  store::PoolSpec spec{.device = wire.device()};
  ATTND_ASSIGN(spec.server_pages, ReadEnum("spec.owner", wire.owner(), kPageOwners));
  ATTND_ASSIGN(spec.dtype, ReadEnum("spec.dtype", wire.dtype(), kPoolDTypes));
  const Field groups = "spec.groups";
  ATTND_TRY(CheckCount(groups, wire.groups_size(), 1, kMaxLayers));
  std::vector<int32_t> layers;
  for (int i = 0; i < wire.groups_size(); ++i) {
    ATTND_ASSIGN(store::GroupSpec group, ReadGroup(groups[i], wire.groups(i), spec));
    layers.insert(layers.end(), group.layers.begin(), group.layers.end());
    spec.groups.push_back(std::move(group));
  }
  ATTND_TRY(CheckDistinct("spec.groups", "layer", std::move(layers)));
  return spec;
}

absl::StatusOr<store::WriteOrder> ReadOrder(const v1::WriteOrder& order, const store::Pool& pool) {
  if (order.number() == 0) return Invalid("order.number is 0, but a write's must be at least 1");
  if (pool.spec.server_pages && order.writer() != 0) {
    return Invalid("order.writer is ", order.writer(),
                   ", but must be 0, as the pool's pages are the server's");
  }
  return store::WriteOrder{order.number(), order.writer()};
}

absl::Status CheckOwner(const store::Pool& pool, bool server_pages) {
  if (pool.spec.server_pages == server_pages) return absl::OkStatus();
  return Unmet("pool ", pool.handle, " has ", EnumName(ToWire(kPageOwners, !server_pages)),
               ", but the call needs ", EnumName(ToWire(kPageOwners, server_pages)));
}

absl::Status CheckPages(const v1::WritePagesRequest& request, const store::PoolSpec& pool,
                        const store::GroupSpec& group, int64_t pages) {
  const int64_t tokens = pages * group.page_size;
  ATTND_TRY(CheckKeysAndValues(request, group, tokens, StoredKeySize(group), pool.TypeOf(group),
                               WhoseType(group)));
  const auto check = [&](const char* name, bool kept, bool present, const v1::Tensor& scales) {
    if (present && !kept) {
      return Invalid(name, " is set, but the layer's group keeps no such scales: send what ",
                     "ReadPages gives, from a pool that was created with the same scales");
    }
    if (!kept) return absl::OkStatus();
    if (!present) {
      return Invalid(name, " is missing, but the layer's group keeps a scale for each token and ",
                     "head: send the scales that ReadPages gives, or for pages that have none, ",
                     "create the pool with key_scales and value_scales of 1");
    }
    ATTND_TRY(CheckType(name, scales, v1::DATA_TYPE_F32, "a scale's"));
    return CheckShape(name, scales, sizeof(float),
                      {Exactly("tokens", tokens), Exactly("heads", group.kv_heads)});
  };
  const bool scaled = group.scaling == Scaling::kByToken;
  ATTND_TRY(check("k_scales", scaled, request.has_k_scales(), request.k_scales()));
  return check("v_scales", scaled && !group.v_in_k, request.has_v_scales(), request.v_scales());
}

absl::StatusOr<std::vector<int32_t>> ReadPageList(
    const Field& field, const google::protobuf::RepeatedField<int64_t>& pages,
    const store::GroupSpec& group) {
  ATTND_TRY(CheckCount(field, pages.size(), 0, kMaxTokens / group.page_size));
  for (int i = 0; i < pages.size(); ++i) ATTND_TRY(InRange(field[i], pages[i], 0, group.pages - 1));
  return std::vector<int32_t>(pages.begin(), pages.end());
}

}  // namespace attnd::rpc
