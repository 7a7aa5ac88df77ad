#include "client/cli/bench/prefill.h"

#include <iostream>

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "client/cli/base/failure.h"
#include "client/cli/base/names.h"
#include "client/cli/bench/measure.h"
#include "client/cli/io/format.h"

namespace attnd::cli {

void BenchPrefill(const Session& session, const Shape& shape, const v1::Placement& placement,
                  v1::Precision precision, int repeats) {
  CheckFitsInMemory(shape);
  std::mt19937_64 random(std::random_device{}());
  auto request = RequestFor<v1::AttendRequest>(shape, placement);
  request.mutable_options()->set_precision(precision);
  const auto draw = [&](int64_t heads) {
    return RandomNormal(shape.dtype, {shape.batch * shape.seq, heads, shape.head_dim}, random);
  };
  *request.mutable_q() = draw(shape.heads);
  *request.mutable_k() = draw(shape.kv_heads);
  *request.mutable_v() = draw(shape.kv_heads);
  const auto find = [&](int64_t sequence, int64_t position) {
    return SpotCheck::Token{request.k(), request.v(), sequence * shape.seq + position};
  };
  SpotCheck check(shape, request.q(), find, random);

  Timings timings;
  for (int run = -1; run < repeats; ++run) {  // The first warms up.
    const v1::AttendResponse response = timings.Time(
        run >= 0, [&] { return ValueOf(session.client.Attend(request, session.call)); });
    check.Follow(precision, response.execution().precision());
    timings.Verify(check, response.out(), nullptr, true);
  }

  const v1::Execution& execution = timings.last;
  const std::string arithmetic = NameOf(Precisions(), execution.precision());
  const auto seq = static_cast<double>(shape.seq);
  const double pairs = shape.causal ? seq * (seq + 1) / 2 : seq * seq;
  const double flops = 4 * pairs * static_cast<double>(shape.batch * shape.heads * shape.head_dim);
  const double kernel_us = Median(timings.kernel);
  const double tflops = flops / kernel_us / 1e6;
  if (session.json) {
    const nlohmann::ordered_json json = {{"device", execution.device()},
                                         {"kernel", execution.kernel()},
                                         {"precision", arithmetic},
                                         {"kernel_us", kernel_us},
                                         {"copy_us", Median(timings.copy)},
                                         {"round_trip_us", Median(timings.round_trip)},
                                         {"tflops", tflops},
                                         {"relative_error", timings.error},
                                         {"repeats", repeats}};
    std::cout << json.dump(2) << "\n";
    return;
  }
  absl::PrintF("%s: %s on %s, %s, medians of %d\n", Describe(shape), execution.kernel(),
               execution.device(), arithmetic, repeats);
  absl::PrintF("  kernel      %s (%.3g TFLOP/s)\n", FormatMicroseconds(kernel_us), tflops);
  absl::PrintF("  copy        %s\n", FormatMicroseconds(Median(timings.copy)));
  absl::PrintF("  round trip  %s\n", FormatMicroseconds(Median(timings.round_trip)));
  absl::PrintF("  error       %.1e against float64, on sampled rows\n", timings.error);
}

}  // namespace attnd::cli
