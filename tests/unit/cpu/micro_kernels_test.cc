// Each instruction set's conversions and exponential against scalar code. It also runs on Arm.
#include "kernels/cpu/x86/micro_kernels.h"

#include <bit>
#include <cmath>
#include <vector>

#include <gtest/gtest.h>

#include "kernels/api/elements.h"
#include "kernels/cpu/a64fx/detect.h"

namespace attnd::cpu {
namespace {

std::vector<MicroKernels> Forms() {
  std::vector<MicroKernels> forms = x86::SupportedMicroKernels();
  if (forms.empty()) forms = a64fx::SupportedMicroKernels();
  forms.push_back(PortableMicroKernels());
  return forms;
}

// A panel of one line of scores, each of which is the only key of its row.
class OneLine {
 public:
  explicit OneLine(const MicroKernels& micro) : lanes_(micro.lanes) {}

  // Lane i holds first + i * step.
  Panel Holding(float first, float step) {
    for (int i = 0; i < lanes_; ++i) given[i] = scores[i] = first + static_cast<float>(i) * step;
    return {.vectors = 1,
            .line_keys = 1,
            .scores = scores,
            .max = zeros_,
            .sum = sum_,
            .decay = decay_,
            .slope = zeros_,
            .alibi_origin = origins_};
  }

  float given[kMostLanes] = {};
  alignas(kCacheLine) float scores[kMostLanes] = {};

 private:
  alignas(kCacheLine) float zeros_[kMostLanes] = {};
  alignas(kCacheLine) float sum_[kMostLanes] = {};
  alignas(kCacheLine) float decay_[kMostLanes] = {};
  alignas(kCacheLine) int32_t origins_[kMostLanes] = {};
  int lanes_;
};

// Against a maximum of 0, a weight is the exponential of its score.
TEST(MicroKernels, WeightsAreExponentials) {
  for (const MicroKernels& micro : Forms()) {
    OneLine line(micro);
    for (int i = 0; i < 8600; ++i) {
      micro.softmax(line.Holding(-0.01F * static_cast<float>(i), -0.0007F), 1);
      for (int lane = 0; lane < micro.lanes; ++lane) {
        const double x = line.given[lane];
        ASSERT_NEAR(line.scores[lane] / std::exp(x), 1, 3e-7 - 1e-7 * x) << micro.name << ", " << x;
      }
    }
    for (const float far : {-89.0F, -1e30F, -INFINITY}) {
      micro.softmax(line.Holding(far, 0), 1);
      EXPECT_EQ(line.scores[0], 0) << micro.name << ", " << far;
    }
    micro.softmax(line.Holding(NAN, 0), 1);
    EXPECT_TRUE(std::isnan(line.scores[0])) << micro.name;
  }
}

TEST(MicroKernels, SoftcapKeepsItsRelativePrecision) {
  constexpr float kCap = 30;
  for (const MicroKernels& micro : Forms()) {
    OneLine line(micro);
    for (int i = -800; i < 800; ++i) {
      const float score = std::exp(0.02F * static_cast<float>(i)) * (i % 2 == 0 ? 1.0F : -1.0F);
      micro.modify(line.Holding(score, score / 800), 0, 1, kCap);
      for (int lane = 0; lane < micro.lanes; ++lane) {
        const double x = line.given[lane];
        ASSERT_NEAR(line.scores[lane] / (kCap * std::tanh(x / kCap)), 1, 1e-6)
            << micro.name << ", " << x;
      }
    }
  }
}

// A device stores with its fastest form only, so the others are checked here. The inputs are every
// bf16 with its two neighbours in f32, which takes in every tie and both sides of it.
TEST(MicroKernels, QuantizeAsTheScalarCodeDoes) {
  std::vector<float> values;
  for (uint32_t high = 0; high < 1 << 16; ++high) {
    for (const uint32_t low : {-1U, 0U, 1U})
      values.push_back(std::bit_cast<float>((high << 16) + low));
  }
  values.push_back(1.5F);  // A tail in every form.
  for (const DType type : {DType::kFp8, DType::kInt8}) {
    for (const float scale : {1.0F, 0.3F}) {
      std::vector<uint8_t> expected(values.size() + 1);
      for (int64_t i = 0; i < std::ssize(values); ++i) {
        StoreElement(type, expected.data(), i, values[i] / scale);
      }
      for (const MicroKernels& micro : Forms()) {
        std::vector<uint8_t> codes(expected.size());
        micro.quantize(type, values.data(), static_cast<int>(values.size()), scale, codes.data());
        EXPECT_TRUE(codes == expected) << micro.name << ", " << NameOf(type) << ", " << scale;
      }
    }
  }
}

// The inputs take in every tie of both 16-bit types, and both sides of it.
TEST(MicroKernels, NarrowAsTheScalarCodeDoes) {
  std::vector<float> values = {1.5F};  // This one makes a tail in every form.
  for (uint32_t high = 0; high < 1 << 20; ++high) {
    for (const uint32_t low : {-1U, 0U, 1U}) {
      const auto value = std::bit_cast<float>((high << 12) + low);
      values.push_back(std::isnan(value) ? NAN : value);  // Its payload is not specified.
    }
  }
  for (const DType type : {DType::kF32, DType::kF16, DType::kBF16}) {
    std::vector<uint8_t> expected(values.size() * SizeOf(type) + 1);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      StoreElement(type, expected.data(), i, values[i]);
    }
    for (const MicroKernels& micro : Forms()) {
      std::vector<uint8_t> stored(expected.size());
      micro.narrow(type, values.data(), static_cast<int>(values.size()), stored.data());
      EXPECT_TRUE(stored == expected) << micro.name << ", " << NameOf(type);
    }
  }
}

}  // namespace
}  // namespace attnd::cpu
