#include "client/cli/bench/project.h"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <numeric>

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "attnd/tensor.h"
#include "attnd/weight.h"
#include "client/cli/base/failure.h"
#include "client/cli/bench/measure.h"
#include "client/cli/bench/shared_buffer.h"
#include "client/cli/io/format.h"

namespace attnd::cli {
namespace {

using Json = nlohmann::ordered_json;

constexpr double kMaxCopies = 64;

const v1::ProjectionSchedule& ScheduleOf(const v1::Execution& execution) {
  if (execution.projections().empty()) throw Failure("the server did not say what ran");
  return execution.projections(0);
}

// Some outputs in float64, against which timed results are checked. Their variance is about 1.
class ProjectionCheck {
 public:
  ProjectionCheck(const ProjectionShape& shape, const v1::Tensor& x, const v1::Tensor& weight,
                  std::mt19937_64& random) {
    const int64_t width = shape.inputs;
    for (int i = 0; i < kSamples; ++i) {
      const auto index = static_cast<int64_t>(random() % (shape.tokens * shape.outputs));
      const std::vector<float> a = client::ToFloats(x, index / shape.outputs * width, width);
      const std::vector<float> b = client::ToFloats(weight, index % shape.outputs * width, width);
      expected_.emplace_back(index, std::inner_product(a.begin(), a.end(), b.begin(), 0.0,
                                                       std::plus<>(), std::multiplies<double>()));
    }
  }

  void Follow(v1::DataType dtype, v1::Precision permitted, v1::Precision ran) {
    const double exact = dtype == v1::DATA_TYPE_F32   ? 1e-5
                         : dtype == v1::DATA_TYPE_F16 ? 5e-4
                                                      : 4e-3;
    tolerance_ = ToleranceOf(exact, permitted, ran);
  }

  double Verify(const v1::Tensor& y) const {
    double error = 0;
    double norm = 0;
    for (const auto& [index, value] : expected_) {
      error += std::pow(client::ToFloats(y, index, 1).at(0) - value, 2);
      norm += value * value;
    }
    // Where y has only an element or two, they may cancel to nearly nothing by chance.
    return RelativeError(error, std::max(norm, kSamples / 16.0), tolerance_);
  }

 private:
  static constexpr int kSamples = 256;

  double tolerance_ = 0;
  std::vector<std::pair<int64_t, double>> expected_;
};

// Copies of one weight, which calls take in turn so that each finds it out of the caches.
struct Rotation {
  std::vector<client::Weight> copies;
  bool cold = false;
};

Rotation UploadCopies(const Session& session, const client::Lease& lease, const v1::Device& device,
                      const v1::Tensor& weight) {
  const double wanted = std::ceil(ColdBytes(device) / static_cast<double>(weight.data().size()));
  Rotation rotation;
  do {
    auto copy = client::Weight::Upload(lease, weight, {}, device.name(), session.call);
    if (!rotation.copies.empty() && absl::IsResourceExhausted(copy.status())) break;
    rotation.copies.push_back(ValueOf(std::move(copy)));
  } while (static_cast<double>(rotation.copies.size()) < std::min(wanted, kMaxCopies));
  rotation.cold = static_cast<double>(rotation.copies.size()) >= wanted;
  return rotation;
}

Timings Time(const Session& session, const Rotation& rotation, int64_t repeats,
             v1::ProjectRequest& request, ProjectionCheck& check, SharedBuffer* buffer) {
  const int64_t warm_up = std::ssize(rotation.copies);
  const int64_t calls = warm_up + repeats;
  Timings timings;
  for (int64_t i = 0; i < calls; ++i) {
    request.set_weight(rotation.copies[i % warm_up].handle());
    const v1::ProjectResponse response = timings.Time(
        i >= warm_up, [&] { return ValueOf(session.client.Project(request, session.call)); });
    check.Follow(request.x().dtype(), request.options().precision(),
                 response.execution().precision());
    timings.Verify(check, response.y(), buffer, i == 0 || i == calls - 1);
  }
  return timings;
}

void Report(const Session& session, const ProjectionShape& shape, const ProjectBench& bench,
            const Rotation& rotation, const Timings& timings) {
  const v1::ProjectionSchedule& schedule = ScheduleOf(timings.last);
  const double kernel_us = Median(timings.kernel);
  const double tflops = 2 * static_cast<double>(shape.tokens) *
                        static_cast<double>(shape.inputs * shape.outputs) / kernel_us / 1e6;
  const double rate = shape.bytes() / kernel_us / 1e3;
  const std::string transport = NameOf(Transports(), bench.transport);
  const std::string precision = NameOf(Precisions(), timings.last.precision());
  if (session.json) {
    Json json = cli::ToJson(timings.last.device(), schedule);
    json.update({{"precision", precision},
                 {"kernel_us", kernel_us},
                 {"round_trip_us", Median(timings.round_trip)},
                 {"queue_us", Median(timings.queue)},
                 {"plan_us", Median(timings.plan)},
                 {"copy_us", Median(timings.copy)},
                 {"tflops", tflops},
                 {"gb_per_s", rate},
                 {"relative_error", timings.error},
                 {"transport", transport},
                 {"copies", rotation.copies.size()},
                 {"cold", rotation.cold},
                 {"repeats", bench.repeats}});
    std::cout << json.dump(2) << "\n";
    return;
  }
  absl::PrintF("%s: %s on %s, %s, medians of %d\n", Describe(shape), schedule.kernel(),
               timings.last.device(), precision, bench.repeats);
  absl::PrintF("  plan        %s\n", Describe(schedule));
  absl::PrintF("  weight      %d x %s, %s\n", rotation.copies.size(),
               FormatBytes(static_cast<double>(rotation.copies.front().bytes())),
               rotation.cold ? "cold" : "too little to be cold");
  absl::PrintF("  kernel      %s (%.3g TFLOP/s, %.4g GB/s)\n", FormatMicroseconds(kernel_us),
               tflops, rate);
  absl::PrintF("  copy        %s, %s\n", FormatMicroseconds(Median(timings.copy)), transport);
  absl::PrintF("  round trip  %s\n", FormatMicroseconds(Median(timings.round_trip)));
  absl::PrintF("  error       %.1e against float64, on sampled outputs\n", timings.error);
}

}  // namespace

void BenchProject(const Session& session, const ProjectionShape& shape,
                  const v1::ProjectionOptions& options, const ProjectBench& bench) {
  CheckFitsInMemory(shape.bytes());
  const v1::GetStatusResponse status = ValueOf(session.client.GetStatus(session.call));
  const v1::Device& device = ChooseDevice(status, options.device());
  const client::Lease lease = OpenLease(session);
  std::mt19937_64 random(std::random_device{}());
  v1::ProjectRequest request;
  *request.mutable_options() = options;
  *request.mutable_x() = RandomNormal(shape.dtype, {shape.tokens, shape.inputs}, random);
  const v1::Tensor weight = RandomNormal(shape.dtype, {shape.outputs, shape.inputs}, random,
                                         1 / std::sqrt(static_cast<float>(shape.inputs)));
  ProjectionCheck check(shape, request.x(), weight, random);
  const Rotation rotation = UploadCopies(session, lease, device, weight);
  const int64_t y_bytes = shape.tokens * shape.outputs * client::ElementSize(shape.dtype);
  const std::unique_ptr<SharedBuffer> buffer =
      Share(session, lease, device, bench.transport, {request.mutable_x()}, y_bytes,
            *request.mutable_regions());
  Report(session, shape, bench, rotation,
         Time(session, rotation, bench.repeats, request, check, buffer.get()));
}

}  // namespace attnd::cli
