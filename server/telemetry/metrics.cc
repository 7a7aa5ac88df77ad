#include "server/telemetry/metrics.h"

#include <prometheus/text_serializer.h>

namespace attnd::telemetry {
namespace {

using prometheus::BuildCounter;
using prometheus::BuildGauge;
using prometheus::BuildHistogram;

prometheus::Histogram::BucketBoundaries LatencyBuckets() {
  return {1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025,
          0.05, 0.1,    0.25, 0.5,  1,      2.5,  5,    10,     25,   60};
}

}  // namespace

Metrics::Metrics()
    : calls_(BuildCounter()
                 .Name("attnd_calls_total")
                 .Help("Calls that have ended, failed ones included.")
                 .Register(registry_)),
      errors_(BuildCounter()
                  .Name("attnd_errors_total")
                  .Help("Calls that failed, by gRPC status code.")
                  .Register(registry_)),
      received_bytes_(BuildCounter()
                          .Name("attnd_received_bytes_total")
                          .Help("Bytes of request messages.")
                          .Register(registry_)),
      sent_bytes_(BuildCounter()
                      .Name("attnd_sent_bytes_total")
                      .Help("Bytes of response messages.")
                      .Register(registry_)),
      tokens_(BuildCounter()
                  .Name("attnd_tokens_total")
                  .Help("Query and key tokens of completed attention calls.")
                  .Register(registry_)),
      flops_(BuildCounter()
                 .Name("attnd_flops_total")
                 .Help("Floating-point operations that completed calls needed.")
                 .Register(registry_)),
      l2_hit_bytes_(BuildCounter()
                        .Name("attnd_l2_hit_bytes_total")
                        .Help("Bytes that kernels read from a cache domain's cache.")
                        .Register(registry_)),
      l2_miss_bytes_(BuildCounter()
                         .Name("attnd_l2_miss_bytes_total")
                         .Help("Bytes that kernels read from beyond a cache domain's cache.")
                         .Register(registry_)),
      check_failures_(BuildCounter()
                          .Name("attnd_kernel_check_failures_total")
                          .Help("1 for a kernel that failed its check at start and is disabled.")
                          .Register(registry_)),
      queue_depth_(BuildGauge()
                       .Name("attnd_queue_depth")
                       .Help("Calls that are waiting for a device.")
                       .Register(registry_)),
      queue_bytes_(BuildGauge()
                       .Name("attnd_queue_bytes")
                       .Help("Bytes that admitted calls hold, out of --max-queue-bytes.")
                       .Register(registry_)),
      call_seconds_(BuildHistogram()
                        .Name("attnd_call_duration_seconds")
                        .Help("Time from a request's arrival until its response is ready to send.")
                        .Register(registry_)),
      stage_seconds_(BuildHistogram()
                         .Name("attnd_stage_duration_seconds")
                         .Help("Time that completed calls spent in queue, plan, copy and kernel.")
                         .Register(registry_)) {}

void Metrics::DeclareMethod(const std::string& method) {
  const prometheus::Labels labels = {{"method", method}};
  for (Counters* family : {&calls_, &received_bytes_, &sent_bytes_}) family->Add(labels);
  call_seconds_.Add(labels, LatencyBuckets());
  errors_.Add(
      {{"method", method}, {"code", absl::StatusCodeToString(absl::StatusCode::kInternal)}});
}

void Metrics::DeclareKernel(const std::string& device, const std::string& kernel,
                            bool failed_check) {
  check_failures_.Add({{"device", device}, {"kernel", kernel}}).Increment(failed_check ? 1 : 0);
  RecordWork(device, kernel, 0, 0, 0);
}

void Metrics::RecordCall(const CallRecord& call) {
  const prometheus::Labels labels = {{"method", call.method}};
  calls_.Add(labels).Increment();
  received_bytes_.Add(labels).Increment(static_cast<double>(call.received_bytes));
  sent_bytes_.Add(labels).Increment(static_cast<double>(call.sent_bytes));
  call_seconds_.Add(labels, LatencyBuckets()).Observe(call.seconds);
  if (call.code != absl::StatusCode::kOk) {
    errors_.Add({{"method", call.method}, {"code", absl::StatusCodeToString(call.code)}})
        .Increment();
  }
}

void Metrics::RecordStage(const std::string& device, const char* stage, double seconds) {
  stage_seconds_.Add({{"device", device}, {"stage", stage}}, LatencyBuckets()).Observe(seconds);
}

void Metrics::RecordWork(const std::string& device, const std::string& kernel, int64_t queries,
                         int64_t keys, double flops) {
  tokens_.Add({{"device", device}, {"kind", "query"}}).Increment(static_cast<double>(queries));
  tokens_.Add({{"device", device}, {"kind", "key"}}).Increment(static_cast<double>(keys));
  flops_.Add({{"device", device}, {"kernel", kernel}}).Increment(flops);
}

void Metrics::RecordModelledL2(const std::string& device, size_t domain, double hit_bytes,
                               double miss_bytes) {
  const prometheus::Labels labels = {
      {"device", device}, {"domain", std::to_string(domain)}, {"source", "model"}};
  l2_hit_bytes_.Add(labels).Increment(hit_bytes);
  l2_miss_bytes_.Add(labels).Increment(miss_bytes);
}

prometheus::Gauge& Metrics::QueueDepth(const std::string& device) {
  return queue_depth_.Add({{"device", device}});
}

prometheus::Gauge& Metrics::QueueBytes() { return queue_bytes_.Add({}); }

std::string Metrics::Render() const {
  return prometheus::TextSerializer().Serialize(registry_.Collect());
}

}  // namespace attnd::telemetry
