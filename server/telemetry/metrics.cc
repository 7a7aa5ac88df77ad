#include "server/telemetry/metrics.h"

#include <array>

#include <prometheus/text_serializer.h>

namespace attnd::telemetry {
namespace {

using prometheus::BuildCounter;
using prometheus::BuildGauge;
using prometheus::BuildHistogram;

// An alert cannot see the step from no series to 1, so these start at 0.
constexpr std::array kWatchedErrors = {
    absl::StatusCode::kInvalidArgument,   absl::StatusCode::kDeadlineExceeded,
    absl::StatusCode::kNotFound,          absl::StatusCode::kPermissionDenied,
    absl::StatusCode::kResourceExhausted, absl::StatusCode::kInternal,
    absl::StatusCode::kUnavailable,       absl::StatusCode::kDataLoss,
    absl::StatusCode::kUnauthenticated};

prometheus::Histogram::BucketBoundaries LatencyBuckets() {
  return {1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025,
          0.05, 0.1,    0.25, 0.5,  1,      2.5,  5,    10,     25,   60};
}

prometheus::Histogram::BucketBoundaries SizeBuckets() {
  return {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096};
}

}  // namespace

void MethodMetrics::Record(const CallRecord& call) const {
  calls.Increment();
  received_bytes.Increment(static_cast<double>(call.received_bytes));
  sent_bytes.Increment(static_cast<double>(call.sent_bytes));
  seconds.Observe(call.seconds);
  if (call.code != absl::StatusCode::kOk) Errors(call.code).Increment();
}

prometheus::Counter& MethodMetrics::Errors(absl::StatusCode code) const {
  return errors.Add({{"method", method}, {"code", absl::StatusCodeToString(code)}});
}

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
                  .Help("Query, key and projected tokens of completed calls.")
                  .Register(registry_)),
      flops_(BuildCounter()
                 .Name("attnd_flops_total")
                 .Help("Floating-point operations that completed calls needed.")
                 .Register(registry_)),
      projections_(BuildCounter()
                       .Name("attnd_projections_total")
                       .Help("Products that have run, by their stationary operand.")
                       .Register(registry_)),
      projection_bytes_(BuildCounter()
                            .Name("attnd_projection_traffic_bytes_total")
                            .Help("Modelled bytes that products move under each scheme.")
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
      channel_steps_(BuildCounter()
                         .Name("attnd_channel_steps_total")
                         .Help("Steps on channels that have ended, committed or undone.")
                         .Register(registry_)),
      channel_posts_(BuildCounter()
                         .Name("attnd_channel_posts_total")
                         .Help("Layers and stateless calls that have run on channels.")
                         .Register(registry_)),
      channels_(BuildGauge().Name("attnd_channels").Help("Open channels.").Register(registry_)),
      l2_source_(BuildGauge()
                     .Name("attnd_l2_source")
                     .Help("1 for the source that a device's L2 traffic now comes from.")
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
                         .Register(registry_)),
      batch_calls_(BuildHistogram()
                       .Name("attnd_batch_calls")
                       .Help("Calls that shared a launch.")
                       .Register(registry_)),
      batch_sequences_(BuildHistogram()
                           .Name("attnd_batch_sequences")
                           .Help("Sequences in a launch.")
                           .Register(registry_)) {}

MethodMetrics Metrics::DeclareMethod(const std::string& method) {
  const prometheus::Labels labels = {{"method", method}};
  MethodMetrics series{.method = method,
                       .calls = calls_.Add(labels),
                       .received_bytes = received_bytes_.Add(labels),
                       .sent_bytes = sent_bytes_.Add(labels),
                       .seconds = call_seconds_.Add(labels, LatencyBuckets()),
                       .errors = errors_};
  for (const absl::StatusCode code : kWatchedErrors) series.Errors(code);
  return series;
}

ChannelMetrics Metrics::DeclareTransport(const std::string& transport) {
  const std::pair<const std::string, std::string> label = {"transport", transport};
  return {.open = channels_.Add({label}),
          .committed_steps = channel_steps_.Add({label, {"result", "committed"}}),
          .undone_steps = channel_steps_.Add({label, {"result", "undone"}}),
          .layers = channel_posts_.Add({label, {"kind", "layer"}}),
          .calls = channel_posts_.Add({label, {"kind", "call"}})};
}

DeviceMetrics Metrics::DeclareDevice(const std::string& device) {
  const auto stage = [&](const char* name) -> prometheus::Histogram& {
    return stage_seconds_.Add({{"device", device}, {"stage", name}}, LatencyBuckets());
  };
  return {.queue_depth = queue_depth_.Add({{"device", device}}),
          .queue_seconds = stage("queue"),
          .plan_seconds = stage("plan"),
          .copy_seconds = stage("copy"),
          .kernel_seconds = stage("kernel"),
          .query_tokens = tokens_.Add({{"device", device}, {"kind", "query"}}),
          .key_tokens = tokens_.Add({{"device", device}, {"kind", "key"}}),
          .batch_calls = batch_calls_.Add({{"device", device}}, SizeBuckets()),
          .batch_sequences = batch_sequences_.Add({{"device", device}}, SizeBuckets())};
}

ProjectionMetrics Metrics::DeclareProjections(const std::string& device) {
  const auto bytes = [&](const char* scheme) -> prometheus::Counter& {
    return projection_bytes_.Add({{"device", device}, {"scheme", scheme}, {"source", "model"}});
  };
  return {
      .tokens = tokens_.Add({{"device", device}, {"kind", "projected"}}),
      .input_stationary_products = projections_.Add({{"device", device}, {"stationary", "input"}}),
      .weight_stationary_products =
          projections_.Add({{"device", device}, {"stationary", "weight"}}),
      .planned_bytes = bytes("planned"),
      .no_reuse_bytes = bytes("no_reuse"),
      .input_stationary_bytes = bytes("input_stationary"),
      .weight_stationary_bytes = bytes("weight_stationary"),
      .adaptive_bytes = bytes("adaptive")};
}

prometheus::Counter& Metrics::DeclareKernel(const std::string& device, const std::string& kernel,
                                            bool failed_check) {
  const prometheus::Labels labels = {{"device", device}, {"kernel", kernel}};
  check_failures_.Add(labels).Increment(failed_check ? 1 : 0);
  return flops_.Add(labels);
}

L2Metrics Metrics::DeclareL2(const std::string& device, size_t domain, const char* source) {
  const prometheus::Labels labels = {
      {"device", device}, {"domain", std::to_string(domain)}, {"source", source}};
  return {l2_hit_bytes_.Add(labels), l2_miss_bytes_.Add(labels)};
}

L2SourceMetrics Metrics::DeclareL2Source(const std::string& device) {
  return {.hardware = l2_source_.Add({{"device", device}, {"source", "hardware"}}),
          .model = l2_source_.Add({{"device", device}, {"source", "model"}})};
}

prometheus::Gauge& Metrics::QueueBytes() { return queue_bytes_.Add({}); }

void Metrics::WatchState(std::function<StateRecord()> source) {
  const std::lock_guard lock(mutex_);
  state_source_ = std::move(source);
}

std::string Metrics::RenderState() const {
  const std::lock_guard lock(mutex_);
  if (state_source_ == nullptr) return "";
  const StateRecord state = state_source_();
  prometheus::Registry registry;
  const auto set = [&](const char* name, const char* help, const prometheus::Labels& labels,
                       int64_t value) {
    BuildGauge().Name(name).Help(help).Register(registry).Add(labels).Set(
        static_cast<double>(value));
  };
  set("attnd_leases", "Open leases.", {}, state.leases);
  set("attnd_regions", "Registered regions.", {}, state.regions);
  for (const DeviceRecord& held : state.devices) {
    const prometheus::Labels labels = {{"device", held.device}};
    set("attnd_pools", "Pools.", labels, held.pools);
    set("attnd_pool_bytes", "Device memory that pools hold.", labels, held.pool_bytes);
    set("attnd_pool_limit_bytes", "The value of --max-pool-bytes.", labels, held.pool_limit_bytes);
    set("attnd_pool_pages", "Pages of the pools whose pages are the server's.", labels, held.pages);
    set("attnd_pool_used_pages", "Pages that a sequence holds.", labels, held.used_pages);
    set("attnd_sequences", "Live sequences.", labels, held.sequences);
    set("attnd_weights", "Weights, tables and unfinished uploads.", labels, held.weights);
    set("attnd_weight_bytes", "Device memory that weights hold.", labels, held.weight_bytes);
    set("attnd_weight_limit_bytes", "The value of --max-weight-bytes.", labels,
        held.weight_limit_bytes);
  }
  return prometheus::TextSerializer().Serialize(registry.Collect());
}

std::string Metrics::Render() const {
  const std::string state = RenderState();
  return prometheus::TextSerializer().Serialize(registry_.Collect()) + state;
}

}  // namespace attnd::telemetry
