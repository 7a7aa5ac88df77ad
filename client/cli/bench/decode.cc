#include "client/cli/bench/decode.h"

#include <algorithm>
#include <iostream>
#include <memory>

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "attnd/step_stream.h"
#include "client/cli/base/failure.h"
#include "client/cli/bench/decode_cache.h"
#include "client/cli/bench/shared_buffer.h"
#include "client/cli/io/format.h"

namespace attnd::cli {
namespace {

// The batch is described again this often, as for each token of a model with so many layers.
constexpr int64_t kStepsInAToken = 32;

Timings Time(const Session& session, const DecodeOptions& options, int64_t layers,
             v1::StepRequest first, const SpotCheck& check, SharedBuffer* buffer) {
  v1::StepRequest later = first;
  later.clear_batch();
  client::StepStream stream(session.client, options.stream);
  const int64_t warm_up = std::max(layers, std::min(options.repeats, kStepsInAToken));
  const int64_t steps = warm_up + options.repeats;
  Timings timings;
  for (int64_t i = 0; i < steps; ++i) {
    v1::StepRequest& step = i % kStepsInAToken == 0 ? first : later;
    step.set_layer(i % layers);
    const v1::StepResponse response =
        timings.Time(i >= warm_up, [&] { return ValueOf(stream.Step(step, session.call)); });
    timings.Verify(check, response.out(), buffer, i == 0 || i == steps - 1);
  }
  return timings;
}

void Report(const Session& session, const Shape& shape, const DecodeOptions& options,
            const DecodeCache& cache, const Timings& timings) {
  const double rate = cache.step_bytes() / Median(timings.kernel) / 1e3;
  const double p99 = Quantile(timings.round_trip, 0.99);
  const std::string transport = NameOf(Transports(), options.transport);
  const std::string stored = NameOf(StoredTypes(), cache.dtype());
  if (session.json) {
    const nlohmann::ordered_json json = {{"device", timings.last.device()},
                                         {"kernel", timings.last.kernel()},
                                         {"kernel_us", Median(timings.kernel)},
                                         {"round_trip_us", Median(timings.round_trip)},
                                         {"overhead_us", Median(timings.overhead)},
                                         {"round_trip_p99_us", p99},
                                         {"queue_us", Median(timings.queue)},
                                         {"plan_us", Median(timings.plan)},
                                         {"copy_us", Median(timings.copy)},
                                         {"gb_per_s", rate},
                                         {"relative_error", timings.error},
                                         {"transport", transport},
                                         {"kv_dtype", stored},
                                         {"page_size", options.paging.page_size},
                                         {"queries", options.queries},
                                         {"layers", cache.layers()},
                                         {"cold", cache.cold()},
                                         {"repeats", options.repeats}};
    std::cout << json.dump(2) << "\n";
    return;
  }
  const auto median = [](const auto& times) { return FormatMicroseconds(Median(times)); };
  absl::PrintF("%s: %s on %s, medians of %d\n", Describe(shape), timings.last.kernel(),
               timings.last.device(), options.repeats);
  absl::PrintF("  step        %d new for each sequence, %s\n", options.queries, transport);
  absl::PrintF("  cache       %d x %s of %s in pages of %d, %s\n", cache.layers(),
               FormatBytes(cache.step_bytes()), stored, options.paging.page_size,
               cache.cold() ? "cold" : "too little to be cold");
  absl::PrintF("  kernel      %s (%.4g GB/s)\n", median(timings.kernel), rate);
  absl::PrintF("  round trip  %s (p99 %s)\n", median(timings.round_trip), FormatMicroseconds(p99));
  absl::PrintF("  overhead    %s (queue %s, plan %s, copy %s)\n", median(timings.overhead),
               median(timings.queue), median(timings.plan), median(timings.copy));
  absl::PrintF("  error       %.1e against float64, on sampled rows\n", timings.error);
}

}  // namespace

void BenchDecode(const Session& session, const Shape& shape, const v1::Placement& placement,
                 const DecodeOptions& options) {
  if (options.queries > shape.seq) {
    throw Failure("--queries is ", options.queries, ", but --seq, which counts them, is ",
                  shape.seq);
  }
  Shape new_tokens = shape;
  new_tokens.seq = options.queries;
  CheckFitsInMemory(new_tokens);
  const v1::GetStatusResponse status = ValueOf(session.client.GetStatus(session.call));
  const v1::Device& device = ChooseDevice(status, placement.device());
  const client::Lease lease = OpenLease(session);
  std::mt19937_64 random(std::random_device{}());
  DecodeCache cache(session, lease, device, shape, options.paging, random);
  v1::StepRequest step = cache.MakeStep(options.queries, random);
  *step.mutable_batch()->mutable_placement() = placement;
  const SpotCheck check(
      shape, step.q(), [&](int64_t sequence, int64_t key) { return cache.Find(sequence, key); },
      random);

  const std::unique_ptr<SharedBuffer> buffer =
      Share(session, lease, device, options.transport,
            {step.mutable_q(), step.mutable_k(), step.mutable_v()}, std::ssize(step.q().data()),
            *step.mutable_regions());
  Report(session, shape, options, cache,
         Time(session, options, cache.layers(), std::move(step), check, buffer.get()));
}

}  // namespace attnd::cli
