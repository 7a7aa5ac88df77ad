// attnctl bench decode
#include <algorithm>
#include <memory>

#include "absl/strings/str_format.h"
#include "client/cli/bench/bench.h"
#include "client/cli/bench/decode_cache.h"

namespace attnd::cli {
namespace {

// The batch is described again this often, as for each token of a model with so many layers.
constexpr int64_t kStepsInAToken = 32;

Timings Time(const Session& session, const DecodeOptions& options, const DecodeCache& cache,
             const v1::StepRequest& step, const CallTensors& tensors, const SpotCheck& check) {
  v1::StepRequest settings = client::SettingsOf(step);
  client::Batch batch;
  const auto send = [&](int64_t i) {
    if (i % kStepsInAToken == 0) batch = std::make_shared<v1::StepBatch>(step.batch());
    settings.set_layer(i % cache.layers());
    return cache.pool().Step(batch, settings, tensors, session.call);
  };
  const int64_t warm_up = std::max(cache.layers(), std::min(options.repeats, kStepsInAToken));
  return TimeCalls(warm_up, options.repeats, send, tensors, check, v1::PRECISION_EXACT);
}

// A call is a whole step, as only its end reaches the host.
Timings TimeChannel(const Session& session, const DecodeOptions& options, const DecodeCache& cache,
                    const v1::Device& device, const v1::StepRequest& step, CallTensors& tensors,
                    const SpotCheck& check) {
  client::ChannelOptions wanted = {.transport = client::Transport::kUcx};
  if (options.transport == Transport::kChannel) {
    wanted.transport = client::Transport::kMemory;
    if (device.name().starts_with("cuda:")) wanted.gpu = FindGpu(device);
  }
  client::Channel channel = ValueOf(cache.pool().OpenChannel(wanted, session.call));
  tensors.Place(channel, session.call);
  v1::StepRequest settings = client::SettingsOf(step);
  const client::Batch batch = std::make_shared<v1::StepBatch>(step.batch());
  const auto send = [&](int64_t token) -> absl::StatusOr<v1::Execution> {
    ATTND_TRY(channel.Begin(batch, 0, session.call));
    for (int64_t i = token * kStepsInAToken; i < (token + 1) * kStepsInAToken; ++i) {
      settings.set_layer(i % cache.layers());
      ATTND_TRY(channel.Run(settings, tensors, nullptr, session.call));
    }
    return channel.End(session.call);
  };
  const auto tokens = [](int64_t layers) { return (layers + kStepsInAToken - 1) / kStepsInAToken; };
  return TimeCalls(tokens(cache.layers()), tokens(options.repeats), send, tensors, check,
                   v1::PRECISION_EXACT, kStepsInAToken);
}

void Report(const Session& session, const DecodeOptions& options, const DecodeCache& cache,
            const Timings& timings) {
  const double rate = cache.step_bytes() / Median(timings.kernel) / 1e3;
  const double tflops = options.shape.Flops(options.queries) / Median(timings.kernel) / 1e6;
  const double p99 = Quantile(timings.round_trip, 0.99);
  const std::string transport = NameOf(kStepTransports, options.transport);
  const std::string stored = NameOf(kStoredTypes, cache.dtype());
  if (session.json) {
    Json json = timings.ToJson();
    json.update({{"gb_per_s", rate},
                 {"tflops", tflops},
                 {"transport", transport},
                 {"kv_dtype", stored},
                 {"scaled_by_token", cache.by_token()},
                 {"page_size", options.paging.page_size},
                 {"queries", options.queries},
                 {"layers", cache.layers()},
                 {"cold", cache.cold()}});
    return PrintJson(json);
  }
  absl::PrintF("%s: %s on %s, medians of %d\n", Describe(options.shape), timings.last.kernel(),
               timings.last.device(), timings.kernel.size());
  absl::PrintF("  step        %d new for each sequence, %s\n", options.queries, transport);
  absl::PrintF("  cache       %d x %s of %s%s in pages of %d, %s\n", cache.layers(),
               FormatBytes(cache.step_bytes()), stored,
               cache.by_token() ? ", scaled by token," : "", options.paging.page_size,
               cache.cold() ? "cold" : "too little to be cold");
  absl::PrintF("  kernel      %s (%.4g GB/s)\n", FormatMedian(timings.kernel), rate);
  absl::PrintF("  arithmetic  %.3g TFLOP/s\n", tflops);
  absl::PrintF("  round trip  %s (p99 %s)\n", FormatMedian(timings.round_trip),
               FormatMicroseconds(p99));
  absl::PrintF("  overhead    %s (queue %s, plan %s, copy %s)\n", FormatMedian(timings.overhead),
               FormatMedian(timings.queue), FormatMedian(timings.plan), FormatMedian(timings.copy));
  absl::PrintF("  error       %.1e against float64, on sampled rows\n", timings.error);
}

}  // namespace

void BenchDecode(const Session& session, const DecodeOptions& options) {
  const Shape& shape = options.shape;
  if (options.queries > shape.seq) {
    throw Failure("--queries is ", options.queries, ", but --seq, which counts them, is ",
                  shape.seq);
  }
  if (options.fixed_scales && !client::IsQuantized(options.paging.StoredType(shape.dtype))) {
    throw Failure("--fixed-scales needs --kv-dtype fp8 or int8");
  }
  Shape new_tokens = shape;
  new_tokens.seq = options.queries;
  CheckFitsInMemory(new_tokens);
  const v1::Device device = ChooseDevice(session, options.placement.device());
  const client::Lease lease = OpenLease(session);
  std::mt19937_64 random(std::random_device{}());
  DecodeCache cache(session, lease, device, shape, options.paging, options.fixed_scales, random);
  v1::StepRequest step = cache.MakeStep(options.queries, random);
  *step.mutable_batch()->mutable_placement() = options.placement;
  const SpotCheck check(
      shape, step.q(), [&](int64_t sequence, int64_t key) { return cache.Find(sequence, key); },
      random);

  CallTensors tensors(ValueOf(client::ViewsOf(step)), client::TensorView::Of(step.q()).shape);
  if (options.transport == Transport::kChannel || options.transport == Transport::kUcx) {
    return Report(session, options, cache,
                  TimeChannel(session, options, cache, device, step, tensors, check));
  }
  tensors.Place(options.transport, device, [&](int64_t bytes, int gpu) {
    return cache.pool().Share(bytes, gpu, session.call);
  });
  Report(session, options, cache, Time(session, options, cache, step, tensors, check));
}

}  // namespace attnd::cli
