#include "kernels/reference/values.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <string>

#include "absl/strings/str_format.h"
#include "kernels/api/elements.h"

namespace attnd::reference {

// Picks from a table of normal values, which is several times faster than drawing each afresh.
std::vector<uint8_t> DrawNormal(DType dtype, int64_t bytes, std::mt19937& random, float deviation) {
  static const auto table = [] {
    std::array<float, 1 << 16> values;
    std::mt19937 source;
    std::normal_distribution<float> normal;
    for (float& value : values) value = normal(source);
    return values;
  }();
  std::vector<uint8_t> data(bytes);
  const int64_t count = bytes / SizeOf(dtype);
  uint32_t bits = 0;
  for (int64_t i = 0; i < count; ++i) {
    bits = i % 2 == 0 ? random() : bits >> 16;
    StoreElement(dtype, data.data(), i, table[bits & 0xffff] * deviation);
  }
  return data;
}

std::vector<double> ToDoubles(DType dtype, std::span<const uint8_t> bytes) {
  std::vector<double> values(bytes.size() / SizeOf(dtype));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = LoadElement(dtype, bytes.data(), i);
  return values;
}

std::vector<uint8_t> ToBytes(DType dtype, std::span<const double> values) {
  std::vector<uint8_t> bytes(values.size() * SizeOf(dtype));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    StoreElement(dtype, bytes.data(), i, static_cast<float>(values[i]));
  }
  return bytes;
}

void RelativeError::Add(std::span<const double> actual, std::span<const double> expected) {
  if (actual.size() != expected.size()) error_ = NAN;
  for (size_t i = 0; i < actual.size() && i < expected.size(); ++i) Add(actual[i], expected[i]);
}

absl::Status RelativeError::Check(std::string_view tensor, DType dtype, double tolerance) const {
  if (std::sqrt(error_) <= tolerance * std::sqrt(norm_)) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat("%s has a relative error of %.3g, above %s's %g",
                                             std::string(tensor), std::sqrt(error_ / norm_),
                                             std::string(NameOf(dtype)), tolerance));
}

void ErrorBounds::Add(int64_t part, std::span<const double> actual,
                      std::span<const double> expected, double spread) {
  whole_.Add(actual, expected);
  Part& sums = parts_[part];
  for (size_t i = 0; i < actual.size() && i < expected.size(); ++i) {
    sums.error += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    sums.norm += expected[i] * expected[i];
    sums.spread += spread * spread;
  }
  sums.largest_spread = std::max(sums.largest_spread, spread);
}

absl::Status ErrorBounds::Check(std::string_view tensor, DType dtype, double tolerance) const {
  constexpr double kDeviations = 6;
  if (absl::Status whole = whole_.Check(tensor, dtype, tolerance); !whole.ok()) return whole;
  for (const auto& [number, sums] : parts_) {
    const double size =
        std::sqrt(std::max(sums.norm, sums.spread)) + kDeviations * sums.largest_spread;
    if (std::sqrt(sums.error) <= tolerance * size) continue;
    return absl::InternalError(absl::StrFormat(
        "%s %d of %s has a relative error of %.3g, above %s's %g", std::string(part_name_), number,
        std::string(tensor), std::sqrt(sums.error) / size, std::string(NameOf(dtype)), tolerance));
  }
  return absl::OkStatus();
}

double RootMeanSquare(std::span<const double> values) {
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  return std::sqrt(squares / static_cast<double>(std::max<size_t>(values.size(), 1)));
}

}  // namespace attnd::reference
