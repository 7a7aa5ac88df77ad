// What the benchmarks share: random data, a check against float64, and statistics.
#pragma once

#include <cstdint>
#include <random>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "attnd/channel.h"
#include "client/cli/base/names.h"
#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"
#include "client/cli/io/format.h"
#include "client/cpp/split/parts.h"

namespace attnd::cli {

// The server's first device, if `name` is empty.
v1::Device ChooseDevice(const Session& session, const std::string& name);

// This process's CUDA ordinal for one of the server's devices.
int FindGpu(const v1::Device& wanted);

// How many bytes must be read to evict earlier data from a device's caches.
double ColdBytes(const v1::Device& device);

void CheckFitsInMemory(double bytes);
// Fails unless q, k, v and out of `shape` fit this machine's memory.
void CheckFitsInMemory(const Shape& shape);

v1::Tensor RandomNormal(v1::DataType dtype, const std::vector<int64_t>& shape,
                        std::mt19937_64& random, float deviation = 1);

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
  // Of a projection whose outputs have a variance of about 1.
  SpotCheck(const v1::Tensor& x, const v1::Tensor& weight, std::mt19937_64& random);

  // Sets the tolerance that the service promises: the exact one, as before the first call, unless
  // coarser arithmetic was permitted and ran.
  void Follow(v1::Precision permitted, v1::Precision ran);

  // Returns the relative error, or fails if that is above what the service promises.
  double Verify(const v1::Tensor& out) const;

 private:
  struct Row {
    int64_t first;  // Its first element's index in the output.
    std::vector<double> expected;
  };

  double least_norm_ = 0;
  double exact_tolerance_;
  double tolerance_ = exact_tolerance_;
  std::vector<Row> rows_;
};

struct Timings {
  void Add(const v1::Execution& execution, double round_trip_us, int64_t layers = 1);
  // What ran, the median times and the error.
  Json ToJson() const;

  v1::Execution last;
  std::vector<double> queue, plan, copy, kernel, round_trip, overhead;
  double error = 0;
};

// The tensors of a timed call, on the host or in memory that the server shares.
struct CallTensors : client::Tensors {
  using Share = absl::FunctionRef<absl::StatusOr<client::SharedBuffer>(int64_t bytes, int gpu)>;

  // The inputs stay the caller's.
  CallTensors(const Tensors& inputs, const client::TensorView::Sizes& shape) : Tensors(inputs) {
    out = client::Allocate(q.dtype, shape, result);
  }
  // Moves them to a region, unless the transport is inline.
  void Place(Transport transport, const v1::Device& device, Share share);
  // Moves them to a channel's own memory.
  void Place(client::Channel& channel, const client::CallOptions& options);

  v1::Tensor result;
  client::SharedBuffer shared;
};

// Times call(i) after `warm_up` untimed calls, and checks the outputs. One in a region is read only
// for the first and last calls, as reading every one would make the GPU switch between the two
// processes. The times are divided by `layers`.
Timings TimeCalls(int64_t warm_up, int64_t repeats,
                  absl::FunctionRef<absl::StatusOr<v1::Execution>(int64_t)> call,
                  const CallTensors& tensors, SpotCheck check, v1::Precision permitted,
                  int64_t layers = 1);

// Interpolates linearly between the two nearest values.
double Quantile(std::vector<double> values, double share);
inline double Median(std::vector<double> values) { return Quantile(std::move(values), 0.5); }
inline std::string FormatMedian(const std::vector<double>& microseconds) {
  return FormatMicroseconds(Median(microseconds));
}

}  // namespace attnd::cli
