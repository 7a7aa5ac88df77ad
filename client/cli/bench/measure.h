// What the benchmarks share: random data, a check against float64, and statistics.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <random>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/cli/base/shapes.h"
#include "client/cli/bench/shared_buffer.h"

namespace attnd::cli {

// The server's first device, if `name` is empty.
const v1::Device& ChooseDevice(const v1::GetStatusResponse& status, const std::string& name);

// How many bytes must be read to evict earlier data from a device's caches.
double ColdBytes(const v1::Device& device);

void CheckFitsInMemory(double bytes);
// Fails unless q, k, v and out of `shape` fit this machine's memory.
void CheckFitsInMemory(const Shape& shape);

v1::Tensor RandomNormal(v1::DataType dtype, const std::vector<int64_t>& shape,
                        std::mt19937_64& random, float deviation = 1);

// The error that the service promises: `exact`, unless coarser arithmetic was permitted and ran.
double ToleranceOf(double exact, v1::Precision permitted, v1::Precision ran);

// `error` and `norm` are sums of squares. Throws Failure if the result is above `tolerance`.
double RelativeError(double error, double norm, double tolerance);

// Some rows of an output in float64, against which timed results are checked.
class SpotCheck {
 public:
  // One token of a pair of K and V tensors.
  struct Token {
    const v1::Tensor& k;
    const v1::Tensor& v;
    int64_t row;
  };
  using FindToken = absl::FunctionRef<Token(int64_t sequence, int64_t position)>;

  // Each sequence has shape.seq keys, and an equal share of q's rows.
  SpotCheck(const Shape& shape, const v1::Tensor& q, FindToken find, std::mt19937_64& random);

  // Sets the tolerance for the precision that ran. Until then, the exact tolerance applies.
  void Follow(v1::Precision permitted, v1::Precision ran) {
    tolerance_ = ToleranceOf(exact_tolerance_, permitted, ran);
  }

  // Returns the relative error, or fails if that is above what the service promises.
  double Verify(const v1::Tensor& out) const;

 private:
  struct Row {
    int64_t token;
    int64_t head;
    std::vector<double> expected;
  };

  double exact_tolerance_;
  double tolerance_ = exact_tolerance_;
  std::vector<Row> rows_;
};

struct Timings {
  // Returns call()'s response, and records its times if it is `counted`.
  template <typename Call>
  auto Time(bool counted, Call call) {
    const auto start = std::chrono::steady_clock::now();
    auto response = call();
    const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    if (counted) Add(response.execution(), took.count());
    return response;
  }

  // An output in `buffer` is read only for the first and last calls, as reading every one would
  // make the GPU switch between the two processes.
  template <typename Check>
  void Verify(const Check& check, const v1::Tensor& output, SharedBuffer* buffer,
              bool first_or_last) {
    if (buffer == nullptr) {
      error = std::max(error, check.Verify(output));
    } else if (first_or_last) {
      error = std::max(error, check.Verify(buffer->Take(output)));
    }
  }

  void Add(const v1::Execution& step, double round_trip_us) {
    last = step;
    queue.push_back(step.queue_us());
    plan.push_back(step.plan_us());
    copy.push_back(step.copy_us());
    kernel.push_back(step.kernel_us());
    round_trip.push_back(round_trip_us);
    overhead.push_back(round_trip_us - step.kernel_us());
  }

  v1::Execution last;
  std::vector<double> queue, plan, copy, kernel, round_trip, overhead;
  double error = 0;
};

// Interpolates linearly between the two nearest values.
double Quantile(std::vector<double> values, double share);
inline double Median(std::vector<double> values) { return Quantile(std::move(values), 0.5); }

}  // namespace attnd::cli
