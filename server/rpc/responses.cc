#include "server/rpc/responses.h"

#include "server/rpc/enums.h"

namespace attnd::rpc {
namespace {

double Microseconds(Seconds time) { return time.count() * 1e6; }

v1::Topology ToMessage(const Topology& topology) {
  v1::Topology message;
  message.set_domain_kind(topology.domain_kind);
  for (const CacheDomain& domain : topology.domains) {
    v1::CacheDomain& added = *message.add_domains();
    added.set_workers(domain.workers);
    added.set_cache_bytes(domain.cache_bytes);
  }
  return message;
}

v1::DomainPlan ToMessage(const scheduler::DomainSummary& domain) {
  v1::DomainPlan message;
  message.set_items(domain.items);
  message.set_cost_share(domain.cost_share);
  message.set_head_count(domain.head_count);
  for (const scheduler::HeadRange& range : domain.heads) {
    v1::HeadRange& added = *message.add_heads();
    added.set_first(range.first);
    added.set_last(range.last);
    added.set_step(range.step);
  }
  message.set_modelled_l2_hit_rate(domain.traffic.hit_rate());
  return message;
}

v1::MappingPlan ToMessage(const scheduler::MappingSummary& summary) {
  v1::MappingPlan message;
  message.set_mapping(ToWire(kMappings, summary.mapping));
  for (const auto& domain : summary.domains) *message.add_domains() = ToMessage(domain);
  message.set_modelled_l2_hit_rate(summary.traffic.hit_rate());
  message.set_modelled_miss_bytes(summary.traffic.miss_bytes);
  return message;
}

v1::LayerGroup ToMessage(const store::GroupSpec& group) {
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
  return message;
}

v1::Device ToMessage(const engine::Worker& worker, const store::Site& site) {
  v1::Device message;
  message.set_name(worker.device().name);
  message.set_model(worker.device().model);
  message.set_memory_bytes(worker.device().memory_bytes);
  *message.mutable_topology() = ToMessage(worker.device().topology);
  for (const engine::CheckedKernel& kernel : worker.kernels()) {
    v1::Kernel& added = *message.add_kernels();
    added.set_name(kernel.name);
    added.set_enabled(kernel.check.ok());
    added.set_disabled_reason(std::string(kernel.check.message()));
  }
  message.set_uuid(worker.device().uuid);
  message.set_pool_bytes(site.pool_bytes.used());
  message.set_tuned_classes(worker.tuned_classes());
  message.set_max_pool_bytes(site.pool_bytes.limit());
  return message;
}

v1::ExplainPlanResponse ToMessage(const engine::Explanation& explanation,
                                  scheduler::Mapping chosen) {
  v1::ExplainPlanResponse message;
  message.set_device(explanation.device);
  message.set_kernel(explanation.kernel);
  *message.mutable_topology() = ToMessage(explanation.topology);
  message.set_tile_rows(explanation.tiling.rows);
  message.set_tile_keys(explanation.tiling.keys);
  for (const scheduler::MappingSummary& summary : explanation.mappings) {
    *(summary.mapping == chosen ? message.mutable_plan() : message.add_alternatives()) =
        ToMessage(summary);
  }
  return message;
}

v1::Pool ToMessage(const store::Pool& pool, const store::PoolUse& use) {
  v1::Pool message;
  message.set_pool(pool.handle);
  v1::PoolSpec& spec = *message.mutable_spec();
  spec.set_owner(ToWire(kPageOwners, pool.spec.server_pages));
  spec.set_dtype(ToWire(kPoolDTypes, pool.spec.dtype));
  for (const store::GroupSpec& group : pool.spec.groups) *spec.add_groups() = ToMessage(group);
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

v1::Region ToMessage(const store::Region& region) {
  v1::Region message;
  message.set_region(region.handle);
  message.set_size(region.memory().size);
  return message;
}

}  // namespace attnd::rpc
