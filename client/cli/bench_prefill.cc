// attnctl bench prefill
#include <algorithm>
#include <chrono>
#include <iostream>

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "client/cli/measure.h"

namespace attnd::cli {

void BenchPrefill(const Session& session, const Shape& shape, const v1::Placement& placement,
                  int repeats) {
  CheckFitsInMemory(shape);
  std::mt19937_64 random(std::random_device{}());
  auto request = RequestFor<v1::AttendRequest>(shape, placement);
  const auto draw = [&](int64_t heads) {
    return RandomNormal(shape.dtype, {shape.batch * shape.seq, heads, shape.head_dim}, random);
  };
  *request.mutable_q() = draw(shape.heads);
  *request.mutable_k() = draw(shape.kv_heads);
  *request.mutable_v() = draw(shape.kv_heads);
  const auto find = [&](int64_t sequence, int64_t position) {
    return SpotCheck::Token{request.k(), request.v(), sequence * shape.seq + position};
  };
  const SpotCheck check(shape, request.q(), find, random);

  v1::Execution execution;
  std::vector<double> kernel_times;
  std::vector<double> copy_times;
  std::vector<double> round_trips;
  double error = 0;
  for (int run = -1; run < repeats; ++run) {
    const auto start = std::chrono::steady_clock::now();
    const v1::AttendResponse response = ValueOf(session.client.Attend(request, session.call));
    const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    error = std::max(error, check.Verify(response.out()));
    if (run < 0) continue;  // The warm-up.
    execution = response.execution();
    kernel_times.push_back(execution.kernel_us());
    copy_times.push_back(execution.copy_us());
    round_trips.push_back(took.count());
  }

  const auto seq = static_cast<double>(shape.seq);
  const double pairs = shape.causal ? seq * (seq + 1) / 2 : seq * seq;
  const double flops = 4 * pairs * static_cast<double>(shape.batch * shape.heads * shape.head_dim);
  const double kernel_us = Median(kernel_times);
  const double tflops = flops / kernel_us / 1e6;
  if (session.json) {
    const nlohmann::ordered_json json = {{"device", execution.device()},
                                         {"kernel", execution.kernel()},
                                         {"kernel_us", kernel_us},
                                         {"copy_us", Median(copy_times)},
                                         {"round_trip_us", Median(round_trips)},
                                         {"tflops", tflops},
                                         {"relative_error", error},
                                         {"repeats", repeats}};
    std::cout << json.dump(2) << "\n";
    return;
  }
  absl::PrintF("%s: %s on %s, medians of %d\n", Describe(shape), execution.kernel(),
               execution.device(), repeats);
  absl::PrintF("  kernel      %s (%.3g TFLOP/s)\n", FormatMicroseconds(kernel_us), tflops);
  absl::PrintF("  copy        %s\n", FormatMicroseconds(Median(copy_times)));
  absl::PrintF("  round trip  %s\n", FormatMicroseconds(Median(round_trips)));
  absl::PrintF("  error       %.1e against float64, on sampled rows\n", error);
}

}  // namespace attnd::cli
