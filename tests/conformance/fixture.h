// Runs each conformance test on every kernel of every device, directly and through gRPC. A step
// that goes through gRPC is repeated on channels, and must give the same bits there.
//
// ATTND_TEST_DEVICES lists the devices as --device names them. The default is "auto,cpu". remote.h
// has the variables for testing a server that is already running.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "kernels/api/backend.h"
#include "server/scheduler/attention/scheduler.h"
#include "tests/conformance/step_route.h"
#include "tests/support/samples.h"

namespace attnd::test {

inline constexpr std::array kTypes = {DType::kF32, DType::kF16, DType::kBF16};

struct Target {
  enum class Route : uint8_t { kReference, kDirect, kGrpc };
  Route route = Route::kReference;
  const Backend* backend = nullptr;
  const Kernel* kernel = nullptr;
  int32_t page_size = 0;  // If not 0, InEachType puts every problem in such pages.
  const ProjectionKernel* projection = nullptr;  // In place of `kernel`.

  Precision precision() const;
};

// Gives the tests these back ends in place of the machine's. Call it before GoogleTest is
// initialised, which is when the targets are listed.
void UseBackends(std::vector<Backend> backends);

void PrintTo(const Target& target, std::ostream* out);
// The kernels with those kinds of arithmetic, each directly and through gRPC. The fixture lets each
// problem permit its target's, and the tolerances follow. A processor with AVX2 also has the
// dot-product kernels that it lacks, on a model of their instructions and only directly.
std::vector<Target> KernelTargets(std::initializer_list<Precision> precisions = {Precision::kExact,
                                                                                 Precision::kInt8});
std::vector<Target> DirectTargets();
// One direct target for each device.
std::vector<Target> DeviceTargets();
// The kernels and the reference, each with and without pages.
std::vector<Target> KnownAnswerTargets();
// The projection kernels, each by every one of `routes`.
std::vector<Target> ProjectionTargets(std::initializer_list<Target::Route> routes);

// Of the server that the gRPC routes share.
const std::string& ServerAddress();
const client::Client& SharedClient();

class Conformance : public testing::TestWithParam<Target> {
 protected:
  static bool Supports(const Problem& problem);
  // Fills the sample's outputs. A failed run is a test failure.
  void Run(Sample& sample, scheduler::Mapping mapping = scheduler::Mapping::kAuto);
  // Plans the sequences of `problem` that `phase` names, for `kernel` or else the target's.
  static Plan PlanFor(const Problem& problem, scheduler::Phase phase = scheduler::Phase::All(),
                      const Kernel* kernel = nullptr);
  // Runs the caller's plans on the target's device, whatever its route.
  absl::Status RunPasses(Sample& sample, std::span<const Pass> passes,
                         const RunControl& control = {});
  // Runs on borrowed tensors, for the direct route only.
  absl::Status RunDirectly(const Problem& problem, const Tensors& tensors,
                           scheduler::Mapping mapping, const std::stop_token& stop = {});

  // Calls `check` with `problem` in each type that the target supports.
  static void InEachType(Problem problem, const std::function<void(Sample&)>& check);
  // Runs random data in each type, and compares it with the reference.
  void ExpectMatches(const Problem& problem, int query_step = 1);
  // The same in the problem's own type. With pages, each sequence's last keys are new.
  void ExpectStepMatches(Problem problem, int32_t appended, int query_step = 1);

  // Runs `batch`, whose first sequence is `alone`'s, and expects the bits that `alone` holds.
  void ExpectSameBitsIn(const Problem& batch, const Sample& alone, scheduler::Mapping mapping);

  // All kinds of channel for a test's first step, and one in turn for each later step.
  Channels NextChannels();

  void MarkRun() { ran_ = true; }
  void SetUp() override;
  // A test in which the target supported nothing is skipped, not passed.
  void TearDown() override;

 private:
  std::atomic<bool> ran_ = false;
  std::atomic<size_t> steps_ = 0;
};

using Values = std::function<float(int64_t)>;

inline Values All(float value) {
  return [value](int64_t) { return value; };
}

inline float Index(int64_t i) { return static_cast<float>(i); }

// Sets every element of vector i in a tensor of `dim`-wide vectors to value(i).
void Fill(std::vector<uint8_t>& tensor, DType dtype, int32_t dim, const Values& value);
void Set(Sample& sample, const Values& q, const Values& k, const Values& v);
// With q = 0 and v[j] = j, out is the mean of the visible indices.
inline void Ramp(Sample& sample) { Set(sample, All(0), All(1), Index); }

// Expects every element of out's vector i to be expected[i].
void ExpectRows(const Sample& sample, const std::vector<double>& expected);

}  // namespace attnd::test
