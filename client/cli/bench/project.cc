// attnctl bench project
#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "attnd/weight.h"
#include "client/cli/bench/bench.h"
#include "client/cli/bench/measure.h"

namespace attnd::cli {
namespace {

constexpr double kMaxCopies = 64;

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

void Report(const Session& session, const ProjectOptions& options, const Rotation& rotation,
            const Timings& timings) {
  if (timings.last.projections().empty()) throw Failure("the server did not say what ran");
  const v1::ProjectionSchedule& schedule = timings.last.projections(0);
  const ProjectionShape& shape = options.shape;
  const double kernel_us = Median(timings.kernel);
  const double tflops = 2 * static_cast<double>(shape.tokens) *
                        static_cast<double>(shape.inputs * shape.outputs) / kernel_us / 1e6;
  const double rate = shape.bytes() / kernel_us / 1e3;
  const std::string transport = NameOf(kTransports, options.transport);
  if (session.json) {
    Json json = timings.ToJson();
    json.update(cli::ToJson(timings.last.device(), schedule));
    json.update({{"tflops", tflops},
                 {"gb_per_s", rate},
                 {"transport", transport},
                 {"copies", rotation.copies.size()},
                 {"cold", rotation.cold}});
    return PrintJson(json);
  }
  absl::PrintF("%s: %s on %s, %s, medians of %d\n", Describe(shape), schedule.kernel(),
               timings.last.device(), NameOf(kPrecisions, timings.last.precision()),
               options.repeats);
  absl::PrintF("  plan        %s\n", Describe(schedule));
  absl::PrintF("  weight      %d x %s, %s\n", rotation.copies.size(),
               FormatBytes(static_cast<double>(rotation.copies.front().bytes())),
               rotation.cold ? "cold" : "too little to be cold");
  absl::PrintF("  kernel      %s (%.3g TFLOP/s, %.4g GB/s)\n", FormatMicroseconds(kernel_us),
               tflops, rate);
  absl::PrintF("  copy        %s, %s\n", FormatMedian(timings.copy), transport);
  absl::PrintF("  round trip  %s\n", FormatMedian(timings.round_trip));
  absl::PrintF("  error       %.1e against float64, on sampled outputs\n", timings.error);
}

}  // namespace

void BenchProject(const Session& session, const ProjectOptions& options) {
  const ProjectionShape& shape = options.shape;
  CheckFitsInMemory(shape.bytes());
  const v1::Device device = ChooseDevice(session, options.projection.device());
  const client::Lease lease = OpenLease(session);
  std::mt19937_64 random(std::random_device{}());
  v1::ProjectRequest request;
  *request.mutable_options() = options.projection;
  const v1::Tensor x = RandomNormal(shape.dtype, {shape.tokens, shape.inputs}, random);
  const v1::Tensor weight = RandomNormal(shape.dtype, {shape.outputs, shape.inputs}, random,
                                         1 / std::sqrt(static_cast<float>(shape.inputs)));
  const SpotCheck check(x, weight, random);
  const Rotation rotation = UploadCopies(session, lease, device, weight);
  CallTensors tensors({client::TensorView::Of(x)}, {shape.tokens, shape.outputs});
  tensors.Place(options.transport, device, [&](int64_t bytes, int gpu) {
    return session.client.Share(bytes, gpu, session.call);
  });
  const int64_t copies = std::ssize(rotation.copies);
  const auto project = [&](int64_t i) {
    request.set_weight(rotation.copies[i % copies].handle());
    return session.client.ProjectViews(request, {.x = tensors.q, .y = tensors.out}, session.call);
  };
  Report(
      session, options, rotation,
      TimeCalls(copies, options.repeats, project, tensors, check, options.projection.precision()));
}

}  // namespace attnd::cli
