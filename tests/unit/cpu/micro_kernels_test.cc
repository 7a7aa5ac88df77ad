// Each instruction set's conversions, exponential, Select and products by head against scalar
// code. It also runs on Arm.
#include "kernels/cpu/x86/micro_kernels.h"

#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <vector>

#include <gtest/gtest.h>

#include "kernels/api/elements.h"
#include "kernels/cpu/a64fx/detect.h"
#include "kernels/cpu/backend.h"
#include "kernels/cpu/latent/head_product.h"
#include "kernels/reference/run.h"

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

// Every code, and then a tail. The second scale has the payload from which rounding would carry.
TEST(MicroKernels, DequantizeAsTheScalarCodeDoes) {
  std::vector<uint8_t> codes(259);
  std::iota(codes.begin(), codes.end(), 0);
  const int count = static_cast<int>(codes.size());
  for (const MicroKernels& micro : Forms()) {
    for (const DType type : {DType::kFp8, DType::kInt8}) {
      for (const float scale : {1.0F, std::bit_cast<float>(-1), 0.37F, FLT_MAX / 448}) {
        std::vector<float> floats(count + 1);
        std::vector<uint16_t> halves(count + 1);
        micro.dequantize(type, codes.data(), count, scale, floats.data());
        if (micro.dequantize_bf16)
          micro.dequantize_bf16(type, codes.data(), count, scale, halves.data());
        for (int i = 0; i <= count; ++i) {
          const float exact = i < count ? LoadElement(type, codes.data(), i) * scale : 0;
          const auto within = [&](float actual, float share) {
            return std::isnan(exact)
                       ? std::isnan(actual)
                       : actual == exact || std::abs(actual - exact) <= share * std::abs(exact);
          };
          ASSERT_TRUE(within(floats[i], 0)) << micro.name << ", " << i << " times " << scale;
          if (micro.dequantize_bf16 == nullptr || scale > 1) continue;
          ASSERT_TRUE(within(LoadElement(DType::kBF16, halves.data(), i), scale == 1 ? 0 : 0x1p-8F))
              << micro.name << ", " << i << " times " << scale;
        }
      }
    }
  }
}

// A device selects with its fastest form only. One query's heads reach past a band of rows.
TEST(MicroKernels, SelectInEachForm) {
  for (const MicroKernels& micro : Forms()) {
    const Backend backend = OpenBackend({}, {&micro, 1}).value();
    for (const Selector& selector : {Selector{20}, Selector{3, 7, 1}}) {
      Problem problem{.dtype = DType::kBF16,
                      .q_heads = 35,
                      .key_dim = 9,
                      .value_dim = 9,
                      .v_in_k = true,
                      .rules = {.window_left = 50}};
      reference::UsePages(problem, 4, DType::kFp8, Scaling::kByToken);
      problem.Append(2, 70);
      reference::SelectSample sample(problem, selector, 0);
      ASSERT_EQ(reference::RunOn(*backend.runtime, sample), absl::OkStatus());
      EXPECT_EQ(reference::Compare(sample), absl::OkStatus()) << micro.name;
    }
  }
}

// With one head, the product is a projection.
TEST(MicroKernels, HeadProductInEachForm) {
  for (const MicroKernels& micro : Forms()) {
    const int32_t many = 4 * micro.panel_vectors * micro.lanes + 5;
    for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
      for (const auto [tokens, inputs, outputs] : {std::array{1, 4 * micro.lanes, 75},
                                                   {15, 2 * micro.lanes, 33},
                                                   {6, 2 * micro.lanes, 70},
                                                   {2, 13, 270},
                                                   {many, 6, 9}}) {
        reference::ProjectionSample sample({dtype, tokens, inputs, outputs}, 0, false);
        const TokenRows rows = sample.PrepareRun();
        const HeadProduct product{.x = {sample.x.data(), inputs},
                                  .y = {rows.y, outputs},
                                  .weight = sample.linear.weight.data(),
                                  .dtype = dtype,
                                  .tokens = tokens,
                                  .inputs = inputs,
                                  .outputs = outputs};
        const std::stop_token stop;
        HeadProductRun run(micro, product, false, stop);
        ASSERT_EQ(ThreadPool::RunHere([&](Worker& worker) { run.Work(worker); }), absl::OkStatus());
        EXPECT_EQ(reference::Compare(sample), absl::OkStatus()) << micro.name << ", " << tokens;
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
