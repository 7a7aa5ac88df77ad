#include "kernels/reference/projection.h"

#include <cmath>
#include <numeric>

#include "kernels/api/elements.h"
#include "kernels/reference/sample.h"
#include "kernels/reference/values.h"

namespace attnd::reference {

Linear::Linear(const Projection& projection, uint32_t seed, bool with_bias)
    : dtype(projection.dtype), inputs(projection.inputs), outputs(projection.outputs) {
  std::mt19937 random(~seed);
  const int64_t column_bytes = int64_t{outputs} * SizeOf(dtype);
  weight =
      DrawNormal(dtype, column_bytes * inputs, random, 1 / std::sqrt(static_cast<float>(inputs)));
  if (with_bias) bias = DrawNormal(dtype, column_bytes, random);
}

std::vector<double> Linear::Apply(std::span<const double> x) const {
  const int64_t tokens = std::ssize(x) / inputs;
  const int64_t row_bytes = int64_t{inputs} * SizeOf(dtype);
  std::vector<double> y(tokens * outputs);
  for (int32_t output = 0; output < outputs; ++output) {
    const auto row = ToDoubles(dtype, std::span(weight).subspan(output * row_bytes, row_bytes));
    const double offset = bias.empty() ? 0 : LoadElement(dtype, bias.data(), output);
    for (int64_t token = 0; token < tokens; ++token) {
      y[token * outputs + output] =
          std::transform_reduce(row.begin(), row.end(), &x[token * inputs], offset);
    }
  }
  return y;
}

absl::Status Linear::Check(std::span<const uint8_t> y, std::span<const double> expected,
                           std::span<const double> input_sizes, double tolerance) const {
  const std::vector<double> actual = ToDoubles(dtype, y);
  if (actual.size() != expected.size()) return absl::InternalError("y has the wrong size");
  // An output's terms are the bias and one product for each input.
  const double gain = RootMeanSquare(ToDoubles(dtype, weight)) * std::sqrt(inputs);
  const double offset = RootMeanSquare(ToDoubles(dtype, bias));
  ErrorBounds error("token");
  for (int64_t token = 0; token < std::ssize(input_sizes); ++token) {
    error.Add(token, std::span(actual).subspan(token * outputs, outputs),
              expected.subspan(token * outputs, outputs),
              std::hypot(gain * input_sizes[token], offset));
  }
  return error.Check("y", dtype, tolerance);
}

absl::StatusOr<std::unique_ptr<Weight>> Linear::PackOn(Device& device) const {
  return device.Pack(dtype, outputs, inputs, weight.data(), bias.empty() ? nullptr : bias.data());
}

ProjectionSample::ProjectionSample(const Projection& projection, uint32_t seed, bool with_bias)
    : projection(projection), linear(projection, seed, with_bias) {
  std::mt19937 random(seed);
  const DType dtype = projection.dtype;
  x = DrawNormal(dtype, int64_t{projection.tokens} * projection.inputs * SizeOf(dtype), random);
}

TokenRows ProjectionSample::PrepareRun() {
  // All ones is NaN in every float type.
  y.assign(int64_t{projection.tokens} * projection.outputs * SizeOf(projection.dtype), 0xff);
  return {.x = x.data(), .y = y.data(), .tokens = projection.tokens};
}

std::vector<double> ProjectionSample::Expected() const {
  return linear.Apply(ToDoubles(projection.dtype, x));
}

double ProjectionToleranceOf(DType dtype) {
  return dtype == DType::kF32 ? 1e-5 : (dtype == DType::kF16 ? 5e-4 : 4e-3);
}

absl::Status Compare(const ProjectionSample& sample) { return Compare(sample, sample.Expected()); }

absl::Status Compare(const ProjectionSample& sample, std::span<const double> expected) {
  const DType dtype = sample.projection.dtype;
  const Precision precision = sample.projection.precision;
  const int64_t row_bytes = int64_t{sample.projection.inputs} * SizeOf(dtype);
  std::vector<double> input_sizes(sample.projection.tokens);
  for (int64_t token = 0; token < std::ssize(input_sizes); ++token) {
    input_sizes[token] =
        RootMeanSquare(ToDoubles(dtype, std::span(sample.x).subspan(token * row_bytes, row_bytes)));
  }
  return sample.linear.Check(sample.y, expected, input_sizes,
                             precision == Precision::kExact ? ProjectionToleranceOf(dtype)
                                                            : ToleranceOf(dtype, precision));
}

}  // namespace attnd::reference
