#include "server/engine/traffic_meter.h"

namespace attnd::engine {
namespace {

// Tile reads to replay: some 20 ms of them, or 0.1 ms when the meter has fallen behind. Decoding
// makes a new plan for every token and hardly reads a tile twice, so it gets the short replay too.
constexpr int64_t kReads = 1 << 20;
constexpr int64_t kHurriedReads = 1 << 12;
constexpr int kHurriedBacklog = 4;
constexpr int kMostBacklog = 256;

}  // namespace

TrafficMeter::TrafficMeter(const DeviceInfo& device, telemetry::Metrics& metrics)
    : device_(device) {
  for (size_t domain = 0; domain < device.topology.domains.size(); ++domain) {
    domains_.push_back(metrics.DeclareModelledL2(device.name, domain));
  }
}

void TrafficMeter::Count(const std::shared_ptr<Planned>& planned) {
  if (planned->modelled) {
    Export(planned->traffic, 1);
  } else if (queue_.load() >= kMostBacklog) {
    Export(scheduler::ModelTraffic(planned->shape, device_.topology, planned->plan, kHurriedReads),
           1);
  } else if (planned->uncounted_runs++ == 0) {
    queue_.Post([this, planned] { Model(*planned); });
  }
}

void TrafficMeter::Model(Planned& planned) {
  if (!planned.modelled) {
    const bool hurried =
        planned.cover == scheduler::Cover::kDecode || queue_.load() > kHurriedBacklog;
    planned.traffic = scheduler::ModelTraffic(planned.shape, device_.topology, planned.plan,
                                              hurried ? kHurriedReads : kReads);
    planned.modelled = true;
  }
  Export(planned.traffic, planned.uncounted_runs.exchange(0));
}

void TrafficMeter::Export(const std::vector<scheduler::Traffic>& domains, int64_t runs) {
  for (size_t domain = 0; domain < domains.size(); ++domain) {
    domains_[domain].hit_bytes.Increment(domains[domain].hit_bytes * static_cast<double>(runs));
    domains_[domain].miss_bytes.Increment(domains[domain].miss_bytes * static_cast<double>(runs));
  }
}

}  // namespace attnd::engine
