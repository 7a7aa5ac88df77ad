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

}  // namespace

v1::Execution ToMessage(const engine::Report& report) {
  v1::Execution message;
  message.set_device(report.device);
  message.set_kernel(report.kernel);
  message.set_precision(ToWire(kPrecisions, report.precision));
  message.set_queue_us(Microseconds(report.queue));
  message.set_plan_us(Microseconds(report.plan));
  message.set_copy_us(Microseconds(report.copy));
  message.set_kernel_us(Microseconds(report.compute));
  return message;
}

v1::Device ToMessage(const engine::Worker& worker) {
  v1::Device message;
  message.set_name(worker.device().name);
  message.set_model(worker.device().model);
  message.set_memory_bytes(worker.device().memory_bytes);
  *message.mutable_topology() = ToMessage(worker.device().topology);
  for (const auto& [kernel, check] : worker.kernels()) {
    v1::Kernel& added = *message.add_kernels();
    added.set_name(kernel->name());
    added.set_enabled(check.ok());
    added.set_disabled_reason(std::string(check.message()));
  }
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

}  // namespace attnd::rpc
