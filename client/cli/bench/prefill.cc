// attnctl bench prefill
#include "absl/strings/str_format.h"
#include "client/cli/bench/bench.h"
#include "client/cli/bench/measure.h"

namespace attnd::cli {

void BenchPrefill(const Session& session, const PrefillOptions& options) {
  const Shape& shape = options.shape;
  CheckFitsInMemory(shape);
  std::mt19937_64 random(std::random_device{}());
  auto request = RequestFor<v1::AttendRequest>(shape, options.placement);
  request.mutable_options()->MergeFrom(options.attention);
  const auto draw = [&](int64_t heads) {
    return RandomNormal(shape.dtype, {shape.batch * shape.seq, heads, shape.head_dim}, random);
  };
  const v1::Tensor q = draw(shape.heads), k = draw(shape.kv_heads), v = draw(shape.kv_heads);
  const auto find = [&](int64_t sequence, int64_t position) {
    return SpotCheck::Token{k, v, sequence * shape.seq + position};
  };
  const auto view = client::TensorView::Of;
  const CallTensors tensors({view(q), view(k), view(v)}, view(q).shape);
  const auto attend = [&](int64_t) {
    return session.client.AttendViews(request, tensors, session.call);
  };
  const Timings timings =
      TimeCalls(1, options.repeats, attend, tensors, SpotCheck(shape, q, find, random),
                options.attention.precision());

  const double tflops = shape.Flops(shape.seq) / Median(timings.kernel) / 1e6;
  if (session.json) {
    Json json = timings.ToJson();
    json["tflops"] = tflops;
    return PrintJson(json);
  }
  absl::PrintF("%s: %s on %s, %s, medians of %d\n", Describe(shape), timings.last.kernel(),
               timings.last.device(), NameOf(kPrecisions, timings.last.precision()),
               options.repeats);
  absl::PrintF("  kernel      %s (%.3g TFLOP/s)\n", FormatMedian(timings.kernel), tflops);
  absl::PrintF("  copy        %s\n", FormatMedian(timings.copy));
  absl::PrintF("  round trip  %s\n", FormatMedian(timings.round_trip));
  absl::PrintF("  error       %.1e against float64, on sampled rows\n", timings.error);
}

}  // namespace attnd::cli
