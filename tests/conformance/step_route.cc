#include "tests/conformance/step_route.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include <gtest/gtest.h>

#include "attnd/pool.h"
#include "attnd/tensor.h"
#include "attnd/weight.h"
#include "client/cpp/split/parts.h"
#include "kernels/api/plan.h"
#include "kernels/base/status_macros.h"
#include "server/rpc/convert/enums.h"
#include "tests/support/channels.h"

namespace attnd::test {
namespace {

using Bytes = std::vector<uint8_t>;

int64_t PagesOf(const Sample& sample) {
  const Problem& problem = sample.problem;
  return std::ssize(sample.pages.before[0].k) / problem.page_size / problem.kv_heads /
         problem.key_bytes();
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
  group.set_mla_record(problem.scaling == Scaling::kMlaRecord);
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
  if (attend.has_indices()) step.mutable_indices()->Swap(attend.mutable_indices());
  if (attend.has_bias()) step.mutable_bias()->Swap(attend.mutable_bias());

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

// What a step has done.
struct Stepped {
  v1::StepResponse response;
  reference::CacheBytes held;
};

absl::StatusOr<v1::StepResponse> OnChannel(const client::Pool& pool,
                                           const client::ChannelOptions& wanted,
                                           const v1::StepRequest& step, v1::StepResponse response) {
  const auto view = [](const v1::Tensor& tensor) {
    return tensor.shape().empty() ? client::TensorView() : client::TensorView::Of(tensor);
  };
  for (v1::Tensor* output : {response.mutable_out(), response.mutable_lse()}) {
    output->mutable_data()->assign(output->data().size(), '\xff');  // NaN in every type.
  }
  ATTND_ASSIGN(client::Tensors tensors, client::ViewsOf(step));
  tensors.out = view(response.out());
  tensors.lse = view(response.lse());
  ATTND_ASSIGN(const PlacedLayers placed, PlacedLayers::On(wanted.gpu, {tensors}));
  ATTND_ASSIGN(client::Channel channel, pool.OpenChannel(wanted));
  ATTND_TRY(channel.Begin(std::make_shared<v1::StepBatch>(step.batch())));
  ATTND_TRY(channel.Run(client::SettingsOf(step), placed[0]));
  ATTND_ASSIGN(*response.mutable_execution(), channel.End());
  if (channel.transport() != wanted.transport) return absl::InternalError("it took another way");
  ATTND_TRY(placed.Fetch());
  return response;
}

absl::Status CompareSteps(const Stepped& actual, const Stepped& expected) {
  const v1::StepResponse& got = actual.response;
  const v1::StepResponse& wanted = expected.response;
  for (const auto& [part, same] :
       {std::pair{"device", got.execution().device() == wanted.execution().device()},
        {"kernel", got.execution().kernel() == wanted.execution().kernel()},
        {"precision", got.execution().precision() == wanted.execution().precision()},
        {"out", got.out().data() == wanted.out().data()},
        {"lse", got.lse().data() == wanted.lse().data()},
        {"cache", actual.held.k == expected.held.k && actual.held.v == expected.held.v},
        {"scales", actual.held.k_scales == expected.held.k_scales &&
                       actual.held.v_scales == expected.held.v_scales}}) {
    if (!same) return absl::InternalError(absl::StrCat("its ", part, " is not that of Step"));
  }
  return absl::OkStatus();
}

// Each way starts from the sample's pages.
absl::StatusOr<Stepped> StepEachWay(const client::Lease& lease, const Sample& sample,
                                    v1::StepRequest step, Channels channels) {
  const Problem& problem = sample.problem;
  ATTND_ASSIGN(const client::Pool pool,
               client::Pool::Create(lease, SpecOf(sample, step.batch().placement().device())));
  step.mutable_batch()->set_pool(pool.handle());
  const int64_t count = PagesOf(sample);
  std::vector<int64_t> pages(count);
  std::iota(pages.begin(), pages.end(), 0);
  // With no `dim`, they are scales.
  const auto to_wire = [&](const Bytes& data, std::optional<int64_t> dim) {
    std::vector<int64_t> shape = {count * problem.page_size, problem.kv_heads};
    if (dim) shape.push_back(*dim);
    return client::MakeTensor(
        dim ? pool.spec().dtype() : v1::DATA_TYPE_F32, shape,
        Transposed<std::string>(data, count, problem.kv_heads, problem.page_size));
  };
  const auto from_wire = [&](const v1::Tensor& tensor) {
    return Transposed<Bytes>(tensor.data(), count, problem.page_size, problem.kv_heads);
  };
  const auto& [k, v, k_scales, v_scales] = sample.pages.before[0];
  v1::ReadPagesResponse before;
  *before.mutable_k() = to_wire(k, problem.key_bytes() / SizeOf(problem.kv_dtype()));
  if (!v.empty()) *before.mutable_v() = to_wire(v, problem.value_dim);
  if (!k_scales.empty()) *before.mutable_k_scales() = to_wire(k_scales, std::nullopt);
  if (!v_scales.empty()) *before.mutable_v_scales() = to_wire(v_scales, std::nullopt);
  const auto run = [&](const auto& send) -> absl::StatusOr<Stepped> {
    ATTND_TRY(pool.WritePages(0, pages, before));
    ATTND_ASSIGN(v1::StepResponse response, send());
    ATTND_ASSIGN(const v1::ReadPagesResponse held, pool.ReadPages(0, pages));
    return Stepped{std::move(response),
                   {from_wire(held.k()), from_wire(held.v()), from_wire(held.k_scales()),
                    from_wire(held.v_scales())}};
  };

  ATTND_ASSIGN(Stepped called, run([&] { return lease.client().Step(step); }));
  for (const client::ChannelOptions& wanted : channels) {
    const auto carried = run([&] { return OnChannel(pool, wanted, step, called.response); });
    const absl::Status same = carried.ok() ? CompareSteps(*carried, called) : carried.status();
    if (same.ok()) continue;
    return absl::Status(same.code(), absl::StrCat("on the channel ", testing::PrintToString(wanted),
                                                  ": ", same.message()));
  }
  return called;
}

}  // namespace

bool FitsAStep(const Problem& problem) {
  return std::ranges::all_of(problem.sequences, [](const Sequence& sequence) {
    return sequence.cache == 0 && sequence.key_position == 0;
  });
}

absl::StatusOr<v1::Execution> StepThrough(const client::Client& client, Sample& sample,
                                          const v1::Placement& placement, Channels channels) {
  ATTND_ASSIGN(const client::Lease lease, client::Lease::Open(client));
  v1::StepRequest step = ToStep(sample);
  *step.mutable_batch()->mutable_placement() = placement;
  ATTND_ASSIGN(const Stepped stepped, StepEachWay(lease, sample, std::move(step), channels));
  TakeOutputs(stepped.response.out(), stepped.response.lse(), sample);
  ATTND_TRY(reference::CompareCache(sample.problem, stepped.held, sample.pages.after[0]));
  return stepped.response.execution();
}

absl::Status SelectThrough(const client::Client& client, reference::SelectSample& sample,
                           const std::string& device, Channels channels) {
  const Problem& problem = sample.keys.problem;
  v1::StepRequest step = ToStep(sample.keys);
  step.set_want_lse(false);
  step.mutable_batch()->mutable_placement()->set_device(device);
  v1::Select& select = *step.mutable_select();
  select.set_count(sample.selector.count);
  select.set_block(sample.selector.block);
  select.set_local_blocks(sample.selector.local_blocks);
  if (select.block() == 0) {
    *select.mutable_weights() = client::FromFloats(
        v1::DATA_TYPE_F32, {problem.query_rows(), problem.q_heads}, sample.weights);
  }
  ATTND_ASSIGN(const client::Lease lease, client::Lease::Open(client));
  ATTND_ASSIGN(const Stepped stepped, StepEachWay(lease, sample.keys, std::move(step), channels));
  const std::string& out = stepped.response.out().data();
  if (out.size() != std::span(sample.indices).size_bytes()) {
    return absl::InternalError("the result has the wrong size");
  }
  std::memcpy(sample.indices.data(), out.data(), out.size());
  return reference::CompareCache(problem, stepped.held, sample.keys.pages.after[0]);
}

absl::Status LayerThrough(const client::Client& client, reference::LayerSample& sample,
                          const std::string& device, const std::string& projection_kernel,
                          Channels channels) {
  Sample attention(sample.problem, 0);
  attention.masks = sample.masks;
  attention.indices = sample.indices;
  attention.bias = sample.bias;
  attention.pages = sample.pages;
  attention.want_lse = false;
  v1::StepRequest step = ToStep(attention);
  const v1::DataType dtype = step.q().dtype();
  step.clear_q();
  step.clear_k();
  step.clear_v();
  step.mutable_batch()->mutable_placement()->set_device(device);

  ATTND_ASSIGN(const client::Lease lease, client::Lease::Open(client));
  const auto tensor = [&](const Bytes& data, const std::vector<int64_t>& shape) {
    return data.empty() ? v1::Tensor()
                        : client::MakeTensor(dtype, shape, {data.begin(), data.end()});
  };
  std::vector<client::Weight> resident;
  absl::Status uploaded;
  const auto keep = [&](absl::StatusOr<client::Weight> weight) -> uint64_t {
    uploaded.Update(weight.status());
    return weight.ok() ? resident.emplace_back(*std::move(weight)).handle() : 0;
  };
  const auto weight = [&](const reference::Linear& linear) {
    return keep(client::Weight::Upload(lease,
                                       tensor(linear.weight, {linear.outputs, linear.inputs}),
                                       tensor(linear.bias, {linear.outputs}), device));
  };
  const auto table = [&](const std::vector<float>& values, const std::vector<int64_t>& shape) {
    return keep(client::Weight::UploadTable(
        lease, client::FromFloats(v1::DATA_TYPE_F32, shape, values), device));
  };
  const reference::LayerOptions& options = sample.options;
  v1::FusedStep& fused = *step.mutable_fused();
  *fused.mutable_hidden() = tensor(sample.x, {sample.problem.query_rows(), options.hidden});
  fused.set_projection_kernel(projection_kernel);
  fused.set_qkv_weight(weight(sample.qkv));
  fused.set_out_weight(weight(sample.out));
  if (options.q_norm) fused.set_q_norm(table(sample.q_norm, {std::ssize(sample.q_norm)}));
  if (options.k_norm) fused.set_k_norm(table(sample.k_norm, {std::ssize(sample.k_norm)}));
  if (options.q_norm || options.k_norm) fused.set_norm_epsilon(sample.norm_epsilon);
  if (const int64_t width = options.rotary_dim; width > 0) {
    fused.set_rotary(table(sample.rotary, {std::ssize(sample.rotary) / width, width}));
    fused.set_interleaved(options.interleaved);
    *step.mutable_batch()->mutable_positions() =
        client::FromInts({std::ssize(sample.positions)}, sample.positions);
  }
  if (options.latent) {
    const auto by_head = [&](const std::vector<reference::Linear>& heads) {
      const v1::Tensor whole = tensor(reference::LatentSample::TableOf(heads),
                                      {std::ssize(heads), heads[0].outputs, heads[0].inputs});
      return keep(client::Weight::UploadTable(lease, whole, device));
    };
    v1::LatentWeights& latent = *fused.mutable_latent();
    if (sample.latent.q_up) latent.set_q_weight(weight(*sample.latent.q_up));
    latent.set_k_up(by_head(sample.latent.k_up));
    latent.set_v_up(by_head(sample.latent.v_up));
    step.mutable_options()->set_scale(sample.problem.scale);
  }
  ATTND_TRY(uploaded);

  ATTND_ASSIGN(const Stepped stepped, StepEachWay(lease, attention, std::move(step), channels));
  sample.y.assign(stepped.response.out().data().begin(), stepped.response.out().data().end());
  sample.held = {stepped.held};
  return absl::OkStatus();
}

}  // namespace attnd::test
