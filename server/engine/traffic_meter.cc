#include "server/engine/traffic_meter.h"

namespace attnd::engine {
namespace {

// Tile reads to replay: some 20 ms of them, or 0.1 ms when the meter has fallen behind.
constexpr int64_t kReads = 1 << 20;
constexpr int64_t kHurriedReads = 1 << 12;
constexpr int kMostBacklog = 16;

}  // namespace

TrafficMeter::TrafficMeter(const DeviceInfo& device, telemetry::Metrics& metrics)
    : device_(device), metrics_(metrics) {
  Export(std::vector<scheduler::Traffic>(device.topology.domains.size()));
}

void TrafficMeter::Count(const std::shared_ptr<Planned>& planned) {
  const auto model = [this, planned](int64_t reads) {
    return scheduler::ModelTraffic(planned->shape, device_.topology, planned->plan, reads);
  };
  if (planned->modelled) {
    Export(planned->traffic);
  } else if (queue_.load() >= kMostBacklog) {
    Export(model(kHurriedReads));
  } else {
    queue_.Post([this, planned, model] {
      if (!planned->modelled) {
        planned->traffic = model(kReads);
        planned->modelled = true;
      }
      Export(planned->traffic);
    });
  }
}

void TrafficMeter::Export(const std::vector<scheduler::Traffic>& domains) {
  for (size_t domain = 0; domain < domains.size(); ++domain) {
    metrics_.RecordModelledL2(device_.name, domain, domains[domain].hit_bytes,
                              domains[domain].miss_bytes);
  }
}

}  // namespace attnd::engine
