// Validates the requests on leases, pools, pages and sequences.
#pragma once

#include <vector>

#include "kernels/base/status_macros.h"
#include "server/rpc/convert/checks.h"
#include "server/store/kv/pool.h"

namespace attnd::rpc {

absl::StatusOr<store::Clock::duration> ReadTtl(const char* field, bool present, double seconds);
absl::StatusOr<store::PoolSpec> ReadPoolSpec(const v1::PoolSpec& wire);
absl::StatusOr<store::WriteOrder> ReadOrder(const v1::WriteOrder& order, const store::Pool& pool);

// That the pages of `pool` are the server's, or the caller's.
absl::Status CheckOwner(const store::Pool& pool, bool server_pages);

absl::StatusOr<std::vector<int32_t>> ReadPageList(
    const Field& field, const google::protobuf::RepeatedField<int64_t>& pages,
    const store::GroupSpec& group);

// What errors call the type of a group's pages.
inline const char* WhoseType(const store::GroupSpec& group) {
  return group.dtype ? "its group's" : "the pool's";
}

// That `request` has all that the group keeps of so many pages, and no more.
absl::Status CheckPages(const v1::WritePagesRequest& request, const store::PoolSpec& pool,
                        const store::GroupSpec& group, int64_t pages);

// The last size of K when its pages travel.
inline int64_t StoredKeySize(const store::GroupSpec& group) {
  return group.scaling == Scaling::kMlaRecord ? sizeof(MlaRecord) : group.key_dim;
}

// That `request` has K, and V unless it lies in K, as [tokens, Hkv, D] of `whose` type, `dtype`.
template <typename Request>
absl::Status CheckKeysAndValues(const Request& request, const store::GroupSpec& group,
                                int64_t tokens, int64_t key_size, DType dtype, const char* whose) {
  const auto check = [&](const char* name, bool present, const v1::Tensor& tensor, int64_t dim) {
    if (!present) return Invalid(name, " is missing");
    ATTND_TRY(CheckType(name, tensor, ToWire(kPoolDTypes, dtype), whose));
    return CheckShape(
        name, tensor, SizeOf(dtype),
        {Exactly("tokens", tokens), Exactly("heads", group.kv_heads), Exactly("head size", dim)});
  };
  ATTND_TRY(check("k", request.has_k(), request.k(), key_size));
  if (!group.v_in_k) return check("v", request.has_v(), request.v(), group.value_dim);
  return request.has_v() ? Invalid("v is set, but must be absent, as the layer's group has v_in_k")
                         : absl::OkStatus();
}

// That a list names nothing twice.
template <typename T>
absl::Status CheckDistinct(const Field& field, const char* kind, std::vector<T> values) {
  const std::optional<T> repeat = FindRepeat(std::move(values));
  if (!repeat) return absl::OkStatus();
  return Invalid(field.str(), " names ", kind, " ", *repeat, " twice, but may name it once");
}

}  // namespace attnd::rpc
