#include "server/rpc/convert/responses.h"

#include "server/rpc/convert/enums.h"

namespace attnd::rpc {
namespace {

double Microseconds(Seconds time) { return time.count() * 1e6; }

v1::Topology ToField(const Topology& topology) {
  v1::Topology message;
  message.set_domain_kind(topology.domain_kind);
  for (const CacheDomain& domain : topology.domains) {
    v1::CacheDomain& added = *message.add_domains();
    added.set_workers(domain.workers);
    added.set_cache_bytes(domain.cache_bytes);
  }
  return message;
}

v1::DomainPlan ToField(const scheduler::DomainSummary& domain) {
  v1::DomainPlan message;
  message.set_items(domain.items);
  message.set_cost_share(domain.cost_share);
  message.set_head_count(domain.head_count);
  for (const scheduler::HeadSeries& range : domain.heads) {
    v1::HeadRange& added = *message.add_heads();
    added.set_first(range.first);
    added.set_last(range.last);
    added.set_step(range.step);
  }
  message.set_modelled_l2_hit_rate(domain.traffic.hit_rate());
  return message;
}

v1::MappingPlan ToField(const scheduler::MappingSummary& summary) {
  v1::MappingPlan message;
  message.set_mapping(ToWire(kMappings, summary.mapping));
  for (const auto& domain : summary.domains) *message.add_domains() = ToField(domain);
  message.set_modelled_l2_hit_rate(summary.traffic.hit_rate());
  message.set_modelled_miss_bytes(summary.traffic.miss_bytes);
  return message;
}

v1::ProjectionSchedule ToField(const engine::Schedule& schedule) {
  v1::ProjectionSchedule message;
  message.set_kernel(std::string(schedule.kernel));
  message.set_stationary(ToWire(kOrders, std::optional(schedule.stationary)));
  message.set_tile_tokens(schedule.shape.tokens);
  message.set_tile_outputs(schedule.shape.outputs);
  message.set_block(schedule.block);
  return message;
}

v1::ProjectionTraffic ToField(const scheduler::ProjectionTraffic& traffic) {
  v1::ProjectionTraffic message;
  message.set_input_bytes(traffic.input_bytes);
  message.set_weight_bytes(traffic.weight_bytes);
  message.set_output_bytes(traffic.output_bytes);
  return message;
}

template <typename Kind>
v1::Kernel ToField(const engine::Checked<Kind>& kernel) {
  v1::Kernel message;
  message.set_name(kernel.name);
  message.set_enabled(kernel.check.ok());
  message.set_disabled_reason(std::string(kernel.check.message()));
  return message;
}

v1::LayerGroup ToField(const store::GroupSpec& group) {
  v1::LayerGroup message;
  message.mutable_layers()->Assign(group.layers.begin(), group.layers.end());
  message.set_kv_heads(group.kv_heads);
  message.set_key_dim(group.key_dim);
  message.set_value_dim(group.value_dim);
  message.set_v_in_k(group.v_in_k);
  message.set_page_size(group.page_size);
  message.set_pages(group.pages);
  if (group.window_left) message.set_window_left(*group.window_left);
  message.set_rewind_tokens(group.rewind_tokens);
  message.mutable_key_scales()->Assign(group.key_scales.begin(), group.key_scales.end());
  message.mutable_value_scales()->Assign(group.value_scales.begin(), group.value_scales.end());
  if (group.dtype) message.set_dtype(ToWire(kPoolDTypes, *group.dtype));
  message.set_mla_record(group.scaling == Scaling::kMlaRecord);
  return message;
}

}  // namespace

v1::Execution ToMessage(const engine::Report& report) {
  v1::Execution message;
  message.set_device(report.device.data(), report.device.size());
  message.set_kernel(report.kernel);
  message.set_precision(ToWire(kPrecisions, report.precision));
  message.set_queue_us(Microseconds(report.queue));
  message.set_plan_us(Microseconds(report.plan));
  message.set_copy_us(Microseconds(report.copy));
  message.set_kernel_us(Microseconds(report.compute));
  message.set_batched_calls(report.calls);
  for (const engine::Schedule& schedule : report.projections) {
    *message.add_projections() = ToField(schedule);
  }
  return message;
}

v1::Device ToMessage(const engine::Worker& worker, const store::DeviceQuota& target) {
  v1::Device message;
  message.set_name(worker.device().name);
  message.set_model(worker.device().model);
  message.set_memory_bytes(worker.device().memory_bytes);
  *message.mutable_topology() = ToField(worker.device().topology);
  for (const auto& kernel : worker.kernels()) *message.add_kernels() = ToField(kernel);
  if (!worker.select_check().ok()) {
    *message.add_kernels() = ToField(
        engine::CheckedKernel{.name = engine::kSelectKernel, .check = worker.select_check()});
  }
  for (const auto& kernel : worker.projector().kernels()) {
    *message.add_projection_kernels() = ToField(kernel);
  }
  if (!worker.layer_check().ok()) {
    *message.add_projection_kernels() = ToField(
        engine::CheckedProjectionKernel{.name = "fused-layer", .check = worker.layer_check()});
  }
  message.set_uuid(worker.device().uuid);
  message.set_pool_bytes(target.pool_bytes.used());
  message.set_tuned_classes(worker.tuned_classes());
  message.set_max_pool_bytes(target.pool_bytes.limit());
  message.set_weight_bytes(target.weight_bytes.used());
  message.set_max_weight_bytes(target.weight_bytes.limit());
  message.set_time_sliced(worker.device().time_sliced);
  message.set_caveat(worker.device().caveat);
  message.set_l2_model_reason(worker.traffic().model_reason());
  return message;
}

v1::ExplainPlanResponse ToMessage(const engine::Explanation& explanation,
                                  scheduler::Mapping chosen) {
  v1::ExplainPlanResponse message;
  message.set_device(explanation.device);
  message.set_kernel(explanation.kernel);
  *message.mutable_topology() = ToField(explanation.topology);
  message.set_tile_rows(explanation.tiling.rows);
  message.set_tile_keys(explanation.tiling.keys);
  for (const scheduler::MappingSummary& summary : explanation.mappings) {
    *(summary.mapping == chosen ? message.mutable_plan() : message.add_alternatives()) =
        ToField(summary);
  }
  return message;
}

v1::ExplainProjectionResponse ToMessage(const engine::ProjectionExplanation& explanation) {
  const scheduler::ProjectionLayout& layout = explanation.layout;
  v1::ExplainProjectionResponse message;
  message.set_device(explanation.device);
  *message.mutable_topology() = ToField(explanation.topology);
  *message.mutable_schedule() = ToField(engine::ScheduleOf(explanation.kernel, layout));
  for (size_t domain = 0; domain + 1 < layout.starts.size(); ++domain) {
    const int64_t begin = layout.starts[domain];
    const int64_t end = layout.starts[domain + 1];
    v1::ProjectionDomain& added = *message.add_domains();
    added.set_tiles(end - begin);
    added.set_blocks(begin == end ? 0 : layout.BlockOf(end - 1) - layout.BlockOf(begin) + 1);
  }
  *message.mutable_no_reuse() = ToField(explanation.traffic.no_reuse);
  *message.mutable_input_stationary() = ToField(explanation.traffic.input_stationary);
  *message.mutable_weight_stationary() = ToField(explanation.traffic.weight_stationary);
  *message.mutable_adaptive() = ToField(explanation.traffic.adaptive);
  return message;
}

v1::Pool ToMessage(const store::Pool& pool, const store::PoolUse& use) {
  v1::Pool message;
  message.set_pool(pool.handle);
  v1::PoolSpec& spec = *message.mutable_spec();
  spec.set_owner(ToWire(kPageOwners, pool.spec.server_pages));
  spec.set_dtype(ToWire(kPoolDTypes, pool.spec.dtype));
  for (const store::GroupSpec& group : pool.spec.groups) *spec.add_groups() = ToField(group);
  spec.set_device(pool.spec.device);
  message.set_bytes(pool.layout.bytes);
  message.mutable_free_pages()->Assign(use.free_pages.begin(), use.free_pages.end());
  message.set_sequences(use.sequences);
  return message;
}

v1::SequenceState ToMessage(const store::SequenceSummary& summary) {
  v1::SequenceState message;
  message.mutable_lengths()->Assign(summary.lengths.begin(), summary.lengths.end());
  message.mutable_pages()->Assign(summary.pages.begin(), summary.pages.end());
  message.set_write_number(summary.write_number);
  return message;
}

v1::Weight ToMessage(const store::StoredWeight& weight) {
  v1::Weight message;
  message.set_weight(weight.handle);
  v1::WeightSpec& spec = *message.mutable_spec();
  spec.set_dtype(ToWire(kDTypes, weight.spec.dtype));
  spec.mutable_shape()->Assign(weight.spec.shape.begin(), weight.spec.shape.end());
  spec.set_bias(weight.spec.bias);
  spec.set_table(weight.spec.table);
  spec.set_device(weight.spec.device);
  message.set_bytes(weight.bytes);
  return message;
}

v1::Region ToMessage(const store::Region& region) {
  v1::Region message;
  message.set_region(region.handle);
  message.set_size(region.memory().size);
  return message;
}

}  // namespace attnd::rpc
