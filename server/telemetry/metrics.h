// The server's Prometheus metrics. docs/server.md describes each one.
#pragma once

#include <cstdint>
#include <string>

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include "absl/status/status.h"

namespace attnd::telemetry {

struct CallRecord {
  std::string method;
  absl::StatusCode code = absl::StatusCode::kOk;
  double seconds = 0;
  int64_t received_bytes = 0;
  int64_t sent_bytes = 0;
};

// All methods are thread-safe.
class Metrics {
 public:
  Metrics();

  // These two export zeros from the start, so that a rate over the first call is not lost.
  void DeclareMethod(const std::string& method);
  void DeclareKernel(const std::string& device, const std::string& kernel, bool failed_check);

  void RecordCall(const CallRecord& call);
  void RecordStage(const std::string& device, const char* stage, double seconds);
  void RecordWork(const std::string& device, const std::string& kernel, int64_t queries,
                  int64_t keys, double flops);
  void RecordModelledL2(const std::string& device, size_t domain, double hit_bytes,
                        double miss_bytes);

  prometheus::Gauge& QueueDepth(const std::string& device);
  prometheus::Gauge& QueueBytes();

  // The text exposition format.
  std::string Render() const;

 private:
  using Counters = prometheus::Family<prometheus::Counter>;
  using Gauges = prometheus::Family<prometheus::Gauge>;
  using Histograms = prometheus::Family<prometheus::Histogram>;

  prometheus::Registry registry_;
  Counters& calls_;
  Counters& errors_;
  Counters& received_bytes_;
  Counters& sent_bytes_;
  Counters& tokens_;
  Counters& flops_;
  Counters& l2_hit_bytes_;
  Counters& l2_miss_bytes_;
  Counters& check_failures_;
  Gauges& queue_depth_;
  Gauges& queue_bytes_;
  Histograms& call_seconds_;
  Histograms& stage_seconds_;
};

}  // namespace attnd::telemetry
