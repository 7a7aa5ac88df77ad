#include "tests/conformance/step_route.h"

#include <algorithm>
#include <numeric>

#include "attnd/pool.h"
#include "attnd/tensor.h"
#include "kernels/api/plan.h"
#include "kernels/base/status_macros.h"
#include "server/rpc/convert/enums.h"

namespace attnd::test {
namespace {

using Bytes = std::vector<uint8_t>;

int64_t PagesOf(const Sample& sample) {
  const Problem& problem = sample.problem;
  return std::ssize(sample.pages.before[0].k) / problem.page_size / problem.kv_heads /
         problem.key_dim / SizeOf(problem.kv_dtype());
}

v1::PoolSpec SpecOf(const Sample& sample, const std::string& device) {
  const Problem& problem = sample.problem;
  v1::PoolSpec spec;
  spec.set_owner(v1::PAGE_OWNER_CALLER);
  spec.set_dtype(rpc::ToWire(rpc::kPoolDTypes, problem.kv_dtype()));
  spec.set_device(device);
  v1::LayerGroup& group = *spec.add_groups();
  group.add_layers(0);
  group.set_kv_heads(problem.kv_heads);
  group.set_key_dim(problem.key_dim);
  group.set_value_dim(problem.value_dim);
  group.set_v_in_k(problem.v_in_k);
  group.set_page_size(problem.page_size);
  group.set_pages(PagesOf(sample));
  group.mutable_key_scales()->Assign(problem.key_scales.begin(), problem.key_scales.end());
  if (!problem.v_in_k) {
    group.mutable_value_scales()->Assign(problem.value_scales.begin(), problem.value_scales.end());
  }
  return spec;
}

// Turns [pages, outer, inner, vector] into [pages, inner, outer, vector]. A device keeps a head's
// tokens together, and the wire a token's heads.
template <typename To, typename From>
To Transposed(const From& from, int64_t pages, int64_t outer, int64_t inner) {
  const int64_t bytes = std::ssize(from) / (pages * outer * inner);
  To to(from.size(), 0);
  for (int64_t i = 0; i < pages * outer * inner; ++i) {
    const int64_t target = (i / inner / outer * inner + i % inner) * outer + i / inner % outer;
    std::copy_n(from.begin() + i * bytes, bytes, to.begin() + target * bytes);
  }
  return to;
}

v1::StepRequest ToStep(const Sample& sample) {
  const Problem& problem = sample.problem;
  const reference::Pages& pages = sample.pages;
  v1::AttendRequest attend = ToRequest(sample);
  v1::StepRequest step;
  step.mutable_q()->Swap(attend.mutable_q());
  step.mutable_options()->Swap(attend.mutable_options());
  step.set_want_lse(sample.want_lse);

  int64_t width = 0;
  for (const Sequence& sequence : problem.sequences) {
    width = std::max<int64_t>(width, CeilDiv(sequence.keys, problem.page_size));
  }
  std::vector<int32_t> table(problem.sequences.size() * width, -1);
  for (int i = 0; i < std::ssize(problem.sequences); ++i) {
    const Sequence& sequence = problem.sequences[i];
    std::copy_n(pages.table->begin() + sequence.first_page,
                CeilDiv(sequence.keys, problem.page_size), table.begin() + i * width);
    v1::StepSequence& wire = *step.mutable_batch()->add_sequences();
    wire.set_queries(sequence.queries);
    wire.set_keys(sequence.keys);
    if (attend.sequences(i).has_query_position()) wire.set_query_position(sequence.query_position);
    if (sequence.mask_keys > 0) *wire.mutable_mask() = attend.sequences(i).mask();
  }
  v1::GroupTables& tables = *step.mutable_batch()->add_tables();
  *tables.mutable_block_table() = client::FromInts({std::ssize(problem.sequences), width}, table);
  if (pages.slots.empty()) return step;

  const int64_t tokens = std::ssize(pages.slots);
  std::vector<int64_t> slots(tokens);
  std::ranges::transform(pages.slots, slots.begin(), &Slot::index);
  *tables.mutable_slots() = client::FromInts({tokens}, slots);
  const auto tensor = [&](const Bytes& data, int64_t dim) {
    return client::MakeTensor(step.q().dtype(), {tokens, problem.kv_heads, dim},
                              {data.begin(), data.end()});
  };
  *step.mutable_k() = tensor(pages.new_k, problem.key_dim);
  if (!problem.v_in_k) *step.mutable_v() = tensor(pages.new_v, problem.value_dim);
  return step;
}

}  // namespace

bool FitsAStep(const Problem& problem) {
  return std::ranges::all_of(problem.sequences, [](const Sequence& sequence) {
    return sequence.cache == 0 && sequence.key_position == 0;
  });
}

absl::StatusOr<v1::Execution> StepThrough(const client::Client& client, Sample& sample,
                                          const v1::Placement& placement) {
  const Problem& problem = sample.problem;
  ATTND_ASSIGN(const client::Lease lease, client::Lease::Open(client));
  ATTND_ASSIGN(const client::Pool pool,
               client::Pool::Create(lease, SpecOf(sample, placement.device())));
  const int64_t count = PagesOf(sample);
  std::vector<int64_t> pages(count);
  std::iota(pages.begin(), pages.end(), 0);
  const auto to_wire = [&](const Bytes& data, int64_t dim) {
    if (data.empty()) return v1::Tensor();
    return client::MakeTensor(
        pool.spec().dtype(), {count * problem.page_size, problem.kv_heads, dim},
        Transposed<std::string>(data, count, problem.kv_heads, problem.page_size));
  };
  const reference::CacheBytes& before = sample.pages.before[0];
  ATTND_TRY(pool.WritePages(0, pages, to_wire(before.k, problem.key_dim),
                            to_wire(before.v, problem.value_dim)));

  v1::StepRequest step = ToStep(sample);
  step.mutable_batch()->set_pool(pool.handle());
  *step.mutable_batch()->mutable_placement() = placement;
  ATTND_ASSIGN(const v1::StepResponse response, client.Step(step));
  TakeOutputs(response.out(), response.lse(), sample);

  ATTND_ASSIGN(const v1::ReadPagesResponse held, pool.ReadPages(0, pages));
  const auto from_wire = [&](const v1::Tensor& tensor) {
    return Transposed<Bytes>(tensor.data(), count, problem.page_size, problem.kv_heads);
  };
  ATTND_TRY(reference::CompareCache(problem.kv_dtype(), {from_wire(held.k()), from_wire(held.v())},
                                    sample.pages.after[0]));
  return response.execution();
}

}  // namespace attnd::test
