// What the benchmarks share: random data, a check against float64, and statistics.
#pragma once

#include <cstdint>
#include <random>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/cli/command.h"

namespace attnd::cli {

// Fails unless q, k, v and out of `shape` fit this machine's memory.
void CheckFitsInMemory(const Shape& shape);

v1::Tensor RandomNormal(v1::DataType dtype, const std::vector<int64_t>& shape,
                        std::mt19937_64& random, float deviation = 1);

// Some rows of an output in float64, to hold timed results against.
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

  // Returns the relative error, or fails if that is above what the service promises.
  double Verify(const v1::Tensor& out) const;

 private:
  struct Row {
    int64_t token;
    int64_t head;
    std::vector<double> expected;
  };

  double tolerance_;
  std::vector<Row> rows_;
};

// Interpolates between neighbours.
double Quantile(std::vector<double> values, double share);
inline double Median(std::vector<double> values) { return Quantile(std::move(values), 0.5); }

}  // namespace attnd::cli
