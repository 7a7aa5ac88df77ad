// Runs each conformance test on every kernel of every device, directly and through gRPC.
//
// ATTND_TEST_DEVICES lists the devices as --device names them. The default is "auto,cpu".
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "kernels/api/backend.h"
#include "server/scheduler/scheduler.h"
#include "tests/support/samples.h"

namespace attnd::test {

inline constexpr std::array kTypes = {DType::kF32, DType::kF16, DType::kBF16};

struct Target {
  enum class Route : uint8_t { kReference, kDirect, kGrpc };
  Route route = Route::kReference;
  const Backend* backend = nullptr;
  const Kernel* kernel = nullptr;
};

void PrintTo(const Target& target, std::ostream* out);
std::vector<Target> KernelTargets();
std::vector<Target> KernelAndReferenceTargets();

class Conformance : public testing::TestWithParam<Target> {
 protected:
  static bool Supports(const Problem& problem);
  // Fills the sample's outputs. A failed run is a test failure.
  void Run(Sample& sample, scheduler::Mapping mapping = scheduler::Mapping::kAuto);
  // The same on borrowed tensors, for the direct route only.
  absl::Status RunDirectly(const Problem& problem, const Tensors& tensors,
                           scheduler::Mapping mapping, const std::stop_token& stop = {});

  // Calls `check` with `problem` in each type that the target supports.
  static void InEachType(Problem problem, const std::function<void(Sample&)>& check);
  // Runs random data in each type, and compares it with the reference.
  void ExpectMatches(const Problem& problem, int query_step = 1);

  // A test in which the target supported nothing is skipped, not passed.
  void TearDown() override;

 private:
  std::atomic<bool> ran_ = false;
};

// Sets every element of vector i in a tensor of `dim`-wide vectors to value(i).
void Fill(std::vector<uint8_t>& tensor, DType dtype, int32_t dim,
          const std::function<float(int64_t)>& value);

// Expects every element of out's vector i to be expected[i].
void ExpectRows(const Sample& sample, const std::vector<double>& expected);

}  // namespace attnd::test
