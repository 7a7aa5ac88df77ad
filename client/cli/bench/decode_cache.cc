#include "client/cli/bench/decode_cache.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "attnd/tensor.h"
#include "client/cli/base/failure.h"
#include "client/cli/io/format.h"
#include "client/cpp/split/parts.h"

namespace attnd::cli {
namespace {

constexpr double kMaxLayers = 256;
constexpr int64_t kMaxPages = 1 << 26;
constexpr double kDrawnBytes = 4 << 20;  // The other pages are copied on the server.

// Powers of two, so that a stored value times its scale is exact in every type of q.
float ScaleOf(v1::DataType stored) {
  return stored == v1::DATA_TYPE_FP8 ? 0x1p-6F : stored == v1::DATA_TYPE_INT8 ? 0x1p-5F : 1;
}

double TokenBytes(const Shape& shape, v1::DataType stored, bool by_token) {
  const int64_t head = shape.head_dim * client::ElementSize(stored) + (by_token ? 4 : 0);
  return 2.0 * static_cast<double>(shape.kv_heads * head);
}

client::Pool CreatePool(const Session& session, const client::Lease& lease,
                        const v1::Device& device, const Shape& shape, const Paging& paging,
                        bool by_token) {
  const v1::DataType stored = paging.StoredType(shape.dtype);
  const int64_t pages = shape.batch * paging.PagesFor(shape.seq);
  const double token = TokenBytes(shape, stored, by_token);
  const double held = token * static_cast<double>(pages * paging.page_size);
  const double read = token * static_cast<double>(shape.batch * shape.seq);
  const auto free = static_cast<double>(device.max_pool_bytes() - device.pool_bytes());
  if (held > free) {
    throw Failure("one layer of the cache takes ", FormatBytes(held),
                  ", but --max-pool-bytes leaves ", FormatBytes(free), " on ", device.name());
  }
  if (pages > kMaxPages) throw Failure("the cache has ", pages, " pages, but may have ", kMaxPages);
  const double wanted = std::ceil(ColdBytes(device) / read);
  // Pools and weights also have a joint limit, which is at least the larger of their own.
  const int64_t joint = std::max(device.max_pool_bytes(), device.max_weight_bytes());
  const auto left = static_cast<double>(joint - device.pool_bytes() - device.weight_bytes());
  auto layers =
      static_cast<int>(std::max(1.0, std::min({wanted, kMaxLayers, free / held, left / held})));
  // The device may pad pages, or have less memory than the limit.
  for (;; layers /= 2) {
    v1::PoolSpec spec =
        PoolSpecFor(v1::PAGE_OWNER_CALLER, shape, paging, device.name(), layers, pages);
    if (client::IsQuantized(stored) && !by_token) {
      const std::vector<float> scales(layers * shape.kv_heads, ScaleOf(stored));
      spec.mutable_groups(0)->mutable_key_scales()->Assign(scales.begin(), scales.end());
      spec.mutable_groups(0)->mutable_value_scales()->Assign(scales.begin(), scales.end());
    }
    absl::StatusOr<client::Pool> pool = client::Pool::Create(lease, spec, session.call);
    if (layers == 1 || !absl::IsResourceExhausted(pool.status())) return ValueOf(std::move(pool));
  }
}

}  // namespace

DecodeCache::DecodeCache(const Session& session, const client::Lease& lease,
                         const v1::Device& device, const Shape& shape, const Paging& paging,
                         bool fixed_scales, std::mt19937_64& random)
    : shape_(shape),
      page_size_(paging.page_size),
      pages_each_(paging.PagesFor(shape.seq)),
      cold_bytes_(ColdBytes(device)),
      by_token_(client::IsQuantized(paging.StoredType(shape.dtype)) && !fixed_scales),
      pool_(CreatePool(session, lease, device, shape, paging, by_token_)),
      table_(shape.batch * pages_each_) {
  std::iota(table_.begin(), table_.end(), 0);
  std::ranges::shuffle(table_, random);
  Fill(session.call, random);
}

double DecodeCache::step_bytes() const {
  return TokenBytes(shape_, dtype(), by_token_) * static_cast<double>(shape_.batch * shape_.seq);
}

bool DecodeCache::cold() const {
  return static_cast<double>(layers()) * step_bytes() >= cold_bytes_;
}

void DecodeCache::Fill(const client::CallOptions& options, std::mt19937_64& random) {
  const double page_bytes =
      TokenBytes(shape_, dtype(), by_token_) * static_cast<double>(page_size_);
  const auto drawn =
      std::clamp<int64_t>(static_cast<int64_t>(kDrawnBytes / page_bytes), 1, std::ssize(table_));
  const int64_t rows = drawn * page_size_;
  v1::ReadPagesResponse pages;
  drawn_k_ = ValuesOf(*pages.mutable_k() = RandomStored(rows, random), v1::DATA_TYPE_F32);
  drawn_v_ = ValuesOf(*pages.mutable_v() = RandomStored(rows, random), v1::DATA_TYPE_F32);
  if (by_token_) {
    *pages.mutable_k_scales() = *pages.mutable_v_scales() =
        client::FromFloats(v1::DATA_TYPE_F32, {rows, shape_.kv_heads},
                           std::vector<float>(rows * shape_.kv_heads, ScaleOf(dtype())));
  }
  for (int64_t layer = 0; layer < layers(); ++layer) {
    Check(pool_.WritePages(layer, std::span(table_).first(drawn), pages, options));
  }
  std::vector<int64_t> sources;
  for (int64_t page = 0; page < std::ssize(table_); ++page) {
    origins_.push_back(page < drawn ? page : static_cast<int64_t>(random() % drawn));
    if (page >= drawn) sources.push_back(table_[origins_.back()]);
  }
  Check(pool_.CopyPages(0, sources, std::span(table_).subspan(drawn), options));
}

v1::Tensor DecodeCache::RandomStored(int64_t tokens, std::mt19937_64& random) const {
  return RandomNormal(dtype(), {tokens, shape_.kv_heads, shape_.head_dim}, random,
                      1 / ScaleOf(dtype()));
}

// Values that the pool stores exactly. Where it chooses the scales, each head of a token must have
// the type's last code.
v1::Tensor DecodeCache::RandomNew(int64_t tokens, std::mt19937_64& random) const {
  v1::Tensor stored = RandomStored(tokens, random);
  std::string& codes = *stored.mutable_data();
  const char last = dtype() == v1::DATA_TYPE_FP8 ? '\x7e' : '\x7f';
  if (by_token_ && dtype() == v1::DATA_TYPE_INT8) std::ranges::replace(codes, '\x80', '\x81');
  for (size_t head = 0; by_token_ && head < codes.size(); head += shape_.head_dim) {
    codes[head + random() % shape_.head_dim] = last;
  }
  return ValuesOf(stored, shape_.dtype);
}

v1::Tensor DecodeCache::ValuesOf(const v1::Tensor& stored, v1::DataType dtype) const {
  std::vector<float> values = client::ToFloats(stored);
  for (float& value : values) value *= ScaleOf(stored.dtype());
  return client::FromFloats(dtype, {stored.shape(0), shape_.kv_heads, shape_.head_dim}, values);
}

v1::StepRequest DecodeCache::MakeStep(int64_t queries, std::mt19937_64& random) {
  const int64_t rows = shape_.batch * queries;
  new_k_ = RandomNew(rows, random);
  new_v_ = RandomNew(rows, random);
  v1::StepRequest step;
  *step.mutable_q() = RandomNormal(shape_.dtype, {rows, shape_.heads, shape_.head_dim}, random);
  *step.mutable_k() = new_k_;
  *step.mutable_v() = new_v_;
  step.mutable_options()->set_causal(shape_.causal);

  v1::StepBatch& batch = *step.mutable_batch();
  batch.set_pool(pool_.handle());
  std::vector<int64_t> slots;
  for (int64_t i = 0; i < shape_.batch; ++i) {
    v1::StepSequence& sequence = *batch.add_sequences();
    sequence.set_queries(queries);
    sequence.set_keys(shape_.seq);
    for (int64_t key = shape_.seq - queries; key < shape_.seq; ++key) {
      slots.push_back(table_[i * pages_each_ + key / page_size_] * page_size_ + key % page_size_);
    }
  }
  v1::GroupTables& tables = *batch.add_tables();
  *tables.mutable_block_table() = client::FromInts(
      {shape_.batch, pages_each_}, std::vector<int32_t>(table_.begin(), table_.end()));
  *tables.mutable_slots() = client::FromInts({rows}, slots);
  return step;
}

SpotCheck::Token DecodeCache::Find(int64_t sequence, int64_t position) const {
  const int64_t queries = new_k_.shape(0) / shape_.batch;
  if (const int64_t fresh = position - (shape_.seq - queries); fresh >= 0) {
    return {new_k_, new_v_, sequence * queries + fresh};
  }
  const int64_t origin = origins_[sequence * pages_each_ + position / page_size_];
  return {drawn_k_, drawn_v_, origin * page_size_ + position % page_size_};
}

}  // namespace attnd::cli
