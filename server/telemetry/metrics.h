// The server's Prometheus metrics. docs/monitoring.md lists them.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include "absl/status/status.h"

namespace attnd::telemetry {

struct CallRecord {
  absl::StatusCode code = absl::StatusCode::kOk;
  double seconds = 0;
  int64_t received_bytes = 0;
  int64_t sent_bytes = 0;
};

// The next six structs cache their series, as looking one up costs more than a small call.
struct MethodMetrics {
  void Record(const CallRecord& call) const;
  prometheus::Counter& Errors(absl::StatusCode code) const;

  std::string method;
  prometheus::Counter& calls;
  prometheus::Counter& received_bytes;
  prometheus::Counter& sent_bytes;
  prometheus::Histogram& seconds;
  prometheus::Family<prometheus::Counter>& errors;
};

struct ChannelMetrics {
  prometheus::Gauge& open;
  prometheus::Counter& committed_steps;
  prometheus::Counter& undone_steps;
  prometheus::Counter& layers;
  prometheus::Counter& calls;  // Attend and Project.
};

struct DeviceMetrics {
  prometheus::Gauge& queue_depth;
  prometheus::Histogram& queue_seconds;
  prometheus::Histogram& plan_seconds;
  prometheus::Histogram& copy_seconds;
  prometheus::Histogram& kernel_seconds;
  prometheus::Counter& query_tokens;
  prometheus::Counter& key_tokens;
  prometheus::Histogram& batch_calls;
  prometheus::Histogram& batch_sequences;
};

struct ProjectionMetrics {
  prometheus::Counter& tokens;
  prometheus::Counter& input_stationary_products;
  prometheus::Counter& weight_stationary_products;
  // Modelled bytes, of the plans that ran and of each scheme.
  prometheus::Counter& planned_bytes;
  prometheus::Counter& no_reuse_bytes;
  prometheus::Counter& input_stationary_bytes;
  prometheus::Counter& weight_stationary_bytes;
  prometheus::Counter& adaptive_bytes;
};

struct L2Metrics {
  prometheus::Counter& hit_bytes;
  prometheus::Counter& miss_bytes;
};

// 1 for the source in use, and 0 for the other.
struct L2SourceMetrics {
  prometheus::Gauge& hardware;
  prometheus::Gauge& model;
};

// The pools and weights of one device.
struct DeviceRecord {
  std::string device;
  int64_t pools = 0;
  int64_t pool_bytes = 0;
  int64_t pool_limit_bytes = 0;
  int64_t pages = 0;
  int64_t used_pages = 0;
  int64_t sequences = 0;
  int64_t weights = 0;
  int64_t weight_bytes = 0;
  int64_t weight_limit_bytes = 0;
};

struct StateRecord {
  int64_t leases = 0;
  int64_t regions = 0;
  std::vector<DeviceRecord> devices;
};

// All methods are thread-safe.
class Metrics {
 public:
  Metrics();

  // These export zeros from the start, so that a rate over the first call is not lost.
  MethodMetrics DeclareMethod(const std::string& method);
  ChannelMetrics DeclareTransport(const std::string& transport);
  DeviceMetrics DeclareDevice(const std::string& device);
  ProjectionMetrics DeclareProjections(const std::string& device);
  // Returns the kernel's count of floating-point operations.
  prometheus::Counter& DeclareKernel(const std::string& device, const std::string& kernel,
                                     bool failed_check);
  // `source` is "hardware" or "model".
  L2Metrics DeclareL2(const std::string& device, size_t domain, const char* source);
  L2SourceMetrics DeclareL2Source(const std::string& device);
  prometheus::Gauge& QueueBytes();

  // Render asks `source` for the state that the server keeps, until it is replaced, as by null. It
  // does so first, so `source` may also bring other series up to date.
  void WatchState(std::function<StateRecord()> source);

  // The text exposition format.
  std::string Render() const;

 private:
  using Counters = prometheus::Family<prometheus::Counter>;
  using Gauges = prometheus::Family<prometheus::Gauge>;
  using Histograms = prometheus::Family<prometheus::Histogram>;

  std::string RenderState() const;

  mutable std::mutex mutex_;
  std::function<StateRecord()> state_source_;
  prometheus::Registry registry_;
  Counters& calls_;
  Counters& errors_;
  Counters& received_bytes_;
  Counters& sent_bytes_;
  Counters& tokens_;
  Counters& flops_;
  Counters& projections_;
  Counters& projection_bytes_;
  Counters& l2_hit_bytes_;
  Counters& l2_miss_bytes_;
  Counters& check_failures_;
  Counters& channel_steps_;
  Counters& channel_posts_;
  Gauges& channels_;
  Gauges& l2_source_;
  Gauges& queue_depth_;
  Gauges& queue_bytes_;
  Histograms& call_seconds_;
  Histograms& stage_seconds_;
  Histograms& batch_calls_;
  Histograms& batch_sequences_;
};

}  // namespace attnd::telemetry
