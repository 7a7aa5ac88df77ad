// Draws, converts and compares the elements of samples.
#pragma once

#include <cstdint>
#include <map>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "kernels/api/dtype.h"

namespace attnd::reference {

// Elements from a normal distribution around 0.
std::vector<uint8_t> DrawNormal(DType dtype, int64_t bytes, std::mt19937& random,
                                float deviation = 1);

std::vector<double> ToDoubles(DType dtype, std::span<const uint8_t> bytes);
std::vector<uint8_t> ToBytes(DType dtype, std::span<const double> values);

// |actual - expected| / |expected|, over all the pairs that it is given.
class RelativeError {
 public:
  void Add(double actual, double expected) {
    error_ += (actual - expected) * (actual - expected);
    norm_ += expected * expected;
  }
  void Add(std::span<const double> actual, std::span<const double> expected);

  // NaN fails. The error names the tensor and its type.
  absl::Status Check(std::string_view tensor, DType dtype, double tolerance) const;

 private:
  double error_ = 0;
  double norm_ = 0;
};

// Bounds the error of a whole tensor, and also of each of its parts: a sequence or a token. Alone,
// the first would let a part with small values, or one among many, be wrong.
//
// A part has the same tolerance t. But it may have so few elements that chance matters, in two
// ways.
// - An element is a sum, and rounding errors follow its terms even where those cancel. Its spread s
//   is the root of the terms' summed squares, which on random data is its own expected size. The
//   tolerance is thus a promise that its error has a deviation of at most t s.
// - The norm of independent normal errors exceeds the root of their summed variances by k times
//   the largest deviation with a probability below exp(-k² / 2). For k = 6 that is 2e-8.
// So a part must have |error| <= t (max(|expected|, |s|) + 6 max s), which tends to the whole's
// bound as the part grows.
class ErrorBounds {
 public:
  // `part` is the word for one part in error messages.
  explicit ErrorBounds(std::string_view part) : part_name_(part) {}

  // Adds elements that have one spread to the part with that number.
  void Add(int64_t part, std::span<const double> actual, std::span<const double> expected,
           double spread);

  // This has the same contract as RelativeError::Check.
  absl::Status Check(std::string_view tensor, DType dtype, double tolerance) const;

 private:
  struct Part {
    double error = 0;  // This and the next two are sums of squares.
    double norm = 0;
    double spread = 0;
    double largest_spread = 0;
  };

  std::string_view part_name_;
  RelativeError whole_;
  std::map<int64_t, Part> parts_;
};

double RootMeanSquare(std::span<const double> values);

}  // namespace attnd::reference
