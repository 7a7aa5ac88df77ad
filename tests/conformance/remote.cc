#include "tests/conformance/remote.h"

#include <array>
#include <cstdlib>
#include <limits>
#include <stdexcept>

#include "absl/strings/match.h"
#include "attnd/client.h"
#include "server/rpc/convert/enums.h"

namespace attnd::test {
namespace {

double MostWork() {
  static const char* const given = std::getenv("ATTND_TEST_MOST_WORK");
  return given == nullptr ? std::numeric_limits<double>::infinity() : std::stod(given);
}

// Which one type a larger problem gets depends on its sizes, so that a test's problems differ in
// it.
bool IsWorthItsType(double work, DType dtype, int32_t sizes) {
  constexpr std::array kTypes = {DType::kF32, DType::kF16, DType::kBF16};
  return work <= MostWork() / 16 || dtype == kTypes[sizes % kTypes.size()];
}

// Hidden keys count too. So do the rows that fill a short sequence's vectors, of up to 16 lanes.
double WorkOf(const Problem& problem) {
  double work = 0;
  for (const Sequence& sequence : problem.sequences) {
    const int64_t rows = RoundUp<int64_t>(int64_t{sequence.queries} * problem.group_size(), 16);
    work += 1.0 * rows * problem.kv_heads * sequence.keys * (problem.key_dim + problem.value_dim);
  }
  return work;
}

const client::Client& Server() {
  static const client::Client server(RemoteAddress().value_or(""));
  return server;
}

// Status gives only a kernel's name, which says when its arithmetic is not exact.
template <typename Kind>
class Remote : public Kind {
 public:
  Remote(std::string device, std::string name)
      : device_(std::move(device)), name_(std::move(name)) {}

  const std::string& device() const { return device_; }
  std::string name() const override { return name_; }
  Precision precision() const override {
    if (absl::StrContains(name_, "fp8")) return Precision::kFp8;
    return absl::StrContains(name_, "int8") ? Precision::kInt8 : Precision::kExact;
  }

 private:
  std::string device_;
  std::string name_;
};

// The Arm kernels take every problem. Another kernel's refusal shows as a failure.
class RemoteKernel final : public Remote<Kernel> {
 public:
  using Remote::Remote;

  bool Supports(const Problem& /*problem*/) const override { return true; }
  Tiling TilingFor(const Problem& /*problem*/) const override { return {}; }
};

class RemoteProjectionKernel final : public Remote<ProjectionKernel> {
 public:
  using Remote::Remote;

  bool Supports(const Projection& projection) const override {
    const double work = 1.0 * projection.tokens * projection.inputs * projection.outputs;
    const int32_t sizes = projection.inputs + projection.outputs;
    if (work > MostWork() || !IsWorthItsType(work, projection.dtype, sizes)) return false;
    v1::ExplainProjectionRequest request;
    request.set_dtype(rpc::ToWire(rpc::kDTypes, projection.dtype));
    request.set_tokens(projection.tokens);
    request.set_inputs(projection.inputs);
    request.set_outputs(projection.outputs);
    v1::ProjectionOptions& options = *request.mutable_options();
    options.set_device(device());
    options.set_kernel(name());
    options.set_batch_invariant(projection.batch_invariant);
    options.set_precision(rpc::ToWire(rpc::kPrecisions, precision()));
    // After any other error, the test goes on and meets it too.
    return !absl::IsFailedPrecondition(Server().ExplainProjection(request).status());
  }

  std::vector<TileShape> ShapesFor(const Projection& /*projection*/) const override { return {}; }
};

// Such a kernel would refuse every problem, and its tests would pass for skipped.
const std::string& NameOf(const v1::Kernel& kernel) {
  if (!kernel.enabled()) {
    throw std::runtime_error(kernel.name() + " is disabled: " + kernel.disabled_reason());
  }
  return kernel.name();
}

}  // namespace

const std::optional<std::string>& RemoteAddress() {
  static const char* const given = std::getenv("ATTND_TEST_SERVER");
  static const auto address = given == nullptr ? std::optional<std::string>() : given;
  return address;
}

std::vector<Backend> RemoteBackends() {
  const v1::GetStatusResponse status = Server().GetStatus().value();
  std::vector<Backend> backends;
  for (const v1::Device& device : status.devices()) {
    Backend& backend = backends.emplace_back(Backend{.device = {.name = device.name()}});
    for (const v1::Kernel& kernel : device.kernels()) {
      backend.kernels.push_back(std::make_unique<RemoteKernel>(device.name(), NameOf(kernel)));
    }
    for (const v1::Kernel& kernel : device.projection_kernels()) {
      backend.projection_kernels.push_back(
          std::make_unique<RemoteProjectionKernel>(device.name(), NameOf(kernel)));
    }
  }
  return backends;
}

bool WithinWorkLimit(const Problem& problem) { return WorkOf(problem) <= MostWork(); }

bool IsWorthItsType(const Problem& problem) {
  return IsWorthItsType(WorkOf(problem), problem.dtype, problem.key_dim + problem.q_heads);
}

}  // namespace attnd::test
