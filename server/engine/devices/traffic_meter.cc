#include "server/engine/devices/traffic_meter.h"

#include <utility>

#include <spdlog/spdlog.h>

#include "server/base/pause.h"

namespace attnd::engine {
namespace {

// Tile reads to replay: some 20 ms of them, or 0.1 ms when the meter has fallen behind. Decoding
// makes a new plan for every token and hardly reads a tile twice, so it gets the short replay too.
constexpr int64_t kReads = 1 << 20;
constexpr int64_t kHurriedReads = 1 << 12;
constexpr int kHurriedBacklog = 4;
constexpr int kMostBacklog = 256;
constexpr int64_t kMostBacklogBytes = 8 << 20;
// Whether or not anyone scrapes, a device's samples must be taken before its buffer fills, and a
// change of source must be seen.
constexpr std::chrono::seconds kPollInterval{1};

// A Prometheus counter ignores a negative increment.
void RaiseTo(prometheus::Counter& counter, uint64_t total) {
  counter.Increment(static_cast<double>(total) - counter.Value());
}

}  // namespace

TrafficMeter::TrafficMeter(const DeviceInfo& device, HealthMonitor& runtime,
                           telemetry::Metrics& metrics)
    : device_(device),
      runtime_(runtime),
      metrics_(metrics),
      source_(metrics.DeclareL2Source(device.name)) {
  ReadCounters();
  poller_ = std::jthread([this](const std::stop_token& stop) { Poll(stop); });
}

void TrafficMeter::Poll(const std::stop_token& stop) {
  while (Pause(stop, kPollInterval)) ReadCounters();
}

std::vector<telemetry::L2Metrics> TrafficMeter::Declare(const char* source) const {
  std::vector<telemetry::L2Metrics> series;
  series.reserve(device_.topology.domains.size());
  for (size_t domain = 0; domain < device_.topology.domains.size(); ++domain) {
    series.push_back(metrics_.DeclareL2(device_.name, domain, source));
  }
  return series;
}

void TrafficMeter::ReadCounters() {
  const std::lock_guard lock(reading_mutex_);
  const absl::StatusOr<std::vector<CacheCounts>> counts = runtime_.ReadCounters();
  Adopt(counts.status());
  if (!counts.ok()) return;
  if (counted_.empty()) counted_ = Declare("hardware");
  for (size_t domain = 0; domain < counted_.size(); ++domain) {
    RaiseTo(counted_[domain].hit_bytes, (*counts)[domain].hit_bytes);
    RaiseTo(counted_[domain].miss_bytes, (*counts)[domain].miss_bytes);
  }
}

void TrafficMeter::Adopt(const absl::Status& reading) {
  if (!reading.ok() && modelled_.empty()) modelled_ = Declare("model");
  modelling_ = !reading.ok();
  source_.hardware.Set(reading.ok() ? 1 : 0);
  source_.model.Set(reading.ok() ? 0 : 1);

  const std::string reason(reading.message());
  const std::lock_guard lock(reason_mutex_);
  if (std::exchange(model_reason_, reason) == reason) return;
  if (reading.ok()) {
    spdlog::info("the L2 traffic of {} now comes from its counters", device_.name);
  } else {
    spdlog::log(absl::IsUnimplemented(reading) ? spdlog::level::debug : spdlog::level::warn,
                "the L2 traffic of {} is modelled: {}", device_.name, reason);
  }
}

std::string TrafficMeter::model_reason() const {
  const std::lock_guard lock(reason_mutex_);
  return model_reason_;
}

void TrafficMeter::Count(const std::shared_ptr<Planned>& planned) {
  if (!modelling_) return;
  if (planned->modelled) {
    Export(planned->traffic, 1);
  } else if (queue_.load() >= kMostBacklog ||
             backlog_bytes_ + planned->bytes() > kMostBacklogBytes) {
    Export(scheduler::ModelTraffic(planned->shape, device_.topology, planned->plan, kHurriedReads),
           1);
  } else if (planned->uncounted_runs++ == 0) {
    backlog_bytes_ += planned->bytes();
    queue_.Post([this, planned] {
      Model(*planned);
      backlog_bytes_ -= planned->bytes();
    });
  }
}

void TrafficMeter::Model(Planned& planned) {
  if (!planned.modelled) {
    const bool hurried = planned.phase.decodes() || queue_.load() > kHurriedBacklog;
    planned.traffic = scheduler::ModelTraffic(planned.shape, device_.topology, planned.plan,
                                              hurried ? kHurriedReads : kReads);
    planned.modelled = true;
  }
  Export(planned.traffic, planned.uncounted_runs.exchange(0));
}

void TrafficMeter::Export(const std::vector<scheduler::Traffic>& domains, int64_t runs) {
  for (size_t domain = 0; domain < domains.size(); ++domain) {
    modelled_[domain].hit_bytes.Increment(domains[domain].hit_bytes * static_cast<double>(runs));
    modelled_[domain].miss_bytes.Increment(domains[domain].miss_bytes * static_cast<double>(runs));
  }
}

}  // namespace attnd::engine
