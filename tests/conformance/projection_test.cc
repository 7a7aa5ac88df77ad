// Every projection kernel against the reference, and against answers worked out by hand.
#include <algorithm>
#include <cmath>
#include <random>
#include <thread>

#include "attnd/client.h"
#include "attnd/tensor.h"
#include "kernels/api/elements.h"
#include "kernels/base/status_macros.h"
#include "kernels/reference/values.h"
#include "server/rpc/convert/enums.h"
#include "server/scheduler/projection/projection_plan.h"
#include "tests/conformance/brief_turn.h"
#include "tests/conformance/callers.h"
#include "tests/conformance/fixture.h"

namespace attnd::test {
namespace {

using reference::ProjectionSample;
using Bytes = std::vector<uint8_t>;
using Order = std::optional<Stationary>;
using Route = Target::Route;

constexpr std::array kOrders = {Stationary::kInput, Stationary::kWeight};

struct Size {
  int32_t tokens;
  int32_t inputs;
  int32_t outputs;
  bool batch_invariant = false;
};

absl::Status ProjectThrough(const Target& target, ProjectionSample& sample, Order order) {
  static const client::Client server(ServerAddress());
  const Projection& projection = sample.projection;
  const auto tensor = [&](const Bytes& data, const std::vector<int64_t>& shape) {
    return client::MakeTensor(rpc::ToWire(rpc::kDTypes, projection.dtype), shape,
                              {data.begin(), data.end()});
  };
  v1::ProjectRequest request;
  *request.mutable_x() = tensor(sample.x, {projection.tokens, projection.inputs});
  *request.mutable_inline_weight() =
      tensor(sample.linear.weight, {projection.outputs, projection.inputs});
  if (!sample.linear.bias.empty()) {
    *request.mutable_bias() = tensor(sample.linear.bias, {projection.outputs});
  }
  v1::ProjectionOptions& options = *request.mutable_options();
  options.set_device(target.backend->device.name);
  options.set_kernel(target.projection->name());
  options.set_batch_invariant(projection.batch_invariant);
  options.set_precision(rpc::ToWire(rpc::kPrecisions, projection.precision));
  if (order) {
    options.set_stationary(order == Stationary::kInput ? v1::STATIONARY_INPUT
                                                       : v1::STATIONARY_WEIGHT);
  }
  ATTND_ASSIGN(const v1::ProjectResponse response, server.Project(request));
  const v1::Execution& execution = response.execution();
  EXPECT_EQ(execution.device(), options.device());
  EXPECT_EQ(execution.precision(), options.precision());
  if (execution.projections_size() != 1) return absl::InternalError("it names no one schedule");
  EXPECT_EQ(execution.projections(0).kernel(), options.kernel());
  EXPECT_TRUE(!order || execution.projections(0).stationary() == options.stationary());
  sample.y.assign(response.y().data().begin(), response.y().data().end());
  return absl::OkStatus();
}

// Without cancellation, even a single output has a relative error that says something.
void MakePositive(ProjectionSample& sample) {
  const DType dtype = sample.projection.dtype;
  for (Bytes* tensor : {&sample.x, &sample.linear.weight, &sample.linear.bias}) {
    for (int64_t i = 0; i < std::ssize(*tensor) / SizeOf(dtype); ++i) {
      StoreElement(dtype, tensor->data(), i, std::abs(LoadElement(dtype, tensor->data(), i)));
    }
  }
}

class Projections : public Conformance {
 protected:
  static Device& device() { return *GetParam().backend->runtime; }
  static const ProjectionKernel& kernel() { return *GetParam().projection; }

  // Calls `check` for each size, in each type in which the kernel supports it. Every second size
  // has a bias.
  void ForEach(const std::vector<Size>& sizes, const std::function<void(ProjectionSample&)>& check,
               std::span<const DType> types = kTypes) {
    for (uint32_t i = 0; i < sizes.size(); ++i) {
      const auto [tokens, inputs, outputs, batch_invariant] = sizes[i];
      for (const DType dtype : types) {
        const Projection projection{dtype,   tokens,          inputs,
                                    outputs, batch_invariant, kernel().precision()};
        if (!kernel().Supports(projection)) continue;
        MarkRun();
        SCOPED_TRACE(testing::Message() << NameOf(dtype) << ", " << tokens << " tokens, " << inputs
                                        << " to " << outputs << (i % 2 == 0 ? ", with bias" : ""));
        ProjectionSample sample(projection, i, i % 2 == 0);
        check(sample);
      }
    }
  }

  // A forced order is planned for no cache, so that each row of tiles is a block of its own.
  static ProjectionPlan PlanOf(const Projection& projection, Order order = {},
                               std::optional<TileShape> shape = {}) {
    Topology topology = GetParam().backend->device.topology;
    for (CacheDomain& domain : topology.domains)
      domain.cache_bytes = order ? 0 : domain.cache_bytes;
    return scheduler::PlanProjection(
        projection, topology, shape ? std::vector{*shape} : kernel().ShapesFor(projection), order);
  }

  static absl::Status Project(ProjectionSample& sample, Order order = {}) {
    if (GetParam().route == Route::kGrpc) return ProjectThrough(GetParam(), sample, order);
    return reference::RunOn(device(), sample, kernel(), PlanOf(sample.projection, order));
  }

  // `expected` must be exact in the sample's type. In int8 each element may be off by `slack`.
  static void ExpectOutputs(const ProjectionSample& sample, const std::vector<double>& expected,
                            double slack) {
    const std::vector<double> y = reference::ToDoubles(sample.projection.dtype, sample.y);
    ASSERT_EQ(y.size(), expected.size());
    if (kernel().precision() == Precision::kExact) slack = 0;
    for (size_t i = 0; i < y.size(); ++i) ASSERT_NEAR(y[i], expected[i], slack) << "element " << i;
  }

  static void ExpectRight(ProjectionSample& sample) {
    ASSERT_OK(Project(sample));
    EXPECT_OK(reference::Compare(sample));
  }
};

INSTANTIATE_TEST_SUITE_P(On, Projections,
                         testing::ValuesIn(ProjectionTargets({Route::kDirect, Route::kGrpc})),
                         testing::PrintToStringParamName());

// What the wire cannot ask for, or what is too large to send as well.
class Products : public Projections {
 protected:
  static absl::Status RunFor(std::span<const Memory> memories, ProjectionSample& sample,
                             const Weight& weight, const ProjectionPlan& plan,
                             const RunControl& control = {}) {
    const Projection& projection = sample.projection;
    ATTND_ASSIGN(Callers callers, Callers::Make(device(), memories, sample.x, projection.tokens,
                                                projection.outputs * SizeOf(projection.dtype)));
    const BoundProjection product{projection, &kernel(), &plan, &weight};
    ATTND_TRY(RunAndWait(device(), ProjectionOp{product, callers.rows()}, control).status());
    ATTND_ASSIGN(sample.y, callers.Collect());
    return absl::OkStatus();
  }

  // Runs each of the kernel's shapes in each order, and then calls `check`.
  static void InEachPlan(ProjectionSample& sample, const std::function<void()>& check) {
    const auto weight = sample.linear.PackOn(device()).value();
    for (const TileShape& shape : kernel().ShapesFor(sample.projection)) {
      for (const Stationary order : kOrders) {
        SCOPED_TRACE(testing::Message()
                     << "tiles of " << shape.tokens << "x" << shape.outputs << "/" << shape.workers
                     << ", order " << static_cast<int>(order));
        ASSERT_OK(
            RunFor({{Memory::kDevice}}, sample, *weight, PlanOf(sample.projection, order, shape)));
        check();
      }
    }
  }
};

INSTANTIATE_TEST_SUITE_P(On, Products, testing::ValuesIn(ProjectionTargets({Route::kDirect})),
                         testing::PrintToStringParamName());

TEST_P(Projections, VectorTails) {
  std::vector<Size> sizes;
  for (const int32_t inputs : {9, 17, 25, 33, 8, 24, 32, 40, 65, 72}) {
    for (const int32_t tokens : {1, 70}) sizes.push_back({tokens, inputs, inputs});
  }
  ForEach(sizes, [](ProjectionSample& sample) {
    const Projection& projection = sample.projection;
    Fill(sample.x, projection.dtype, 1, All(1));
    Fill(sample.linear.weight, projection.dtype, 1, All(1));
    sample.linear.bias.clear();
    ASSERT_OK(Project(sample));
    ExpectOutputs(sample,
                  std::vector<double>(projection.tokens * projection.outputs, projection.inputs),
                  1e-4);
  });
}

// Output o of token t is input (3 o) mod 40 of t, plus o mod 5. All of that is exact in every type.
TEST_P(Projections, WeightIsOutputsByInputs) {
  ForEach({{3, 40, 72}}, [](ProjectionSample& sample) {
    const DType dtype = sample.projection.dtype;
    Fill(sample.x, dtype, 1, Index);
    Fill(sample.linear.weight, dtype, 1, [](int64_t i) { return i / 40 * 3 % 40 == i % 40; });
    Fill(sample.linear.bias, dtype, 1, [](int64_t i) { return Index(i % 5); });
    ASSERT_OK(Project(sample));
    std::vector<double> expected(3 * 72);
    for (int i = 0; i < 3 * 72; ++i)
      expected[i] = Index(i / 72 * 40 + i % 72 * 3 % 40 + i % 72 % 5);
    // Half a step of the largest token's codes, and of bf16 there.
    ExpectOutputs(sample, expected, 119.0 / 254 + 0.25);
  });
}

// The sum is 2^16 + 1, which overflows f16 and is no bf16, and the bias then takes it to 33.
TEST_P(Projections, BiasIsAddedBeforeRounding) {
  if (kernel().precision() != Precision::kExact) GTEST_SKIP() << "1 beside 256 rounds to 0";
  ForEach({{2, 8, 8}, {2, 32, 8}}, [](ProjectionSample& sample) {
    const DType dtype = sample.projection.dtype;
    const int32_t inputs = sample.projection.inputs;
    const Values values = [=](int64_t i) { return i % inputs == 0 ? 256 : i % inputs == 7; };
    Fill(sample.x, dtype, 1, values);
    Fill(sample.linear.weight, dtype, 1, values);
    const float bias = dtype == DType::kBF16 ? -65536 : -65504;
    sample.linear.bias.resize(8 * SizeOf(dtype));
    Fill(sample.linear.bias, dtype, 1, All(bias));
    ASSERT_OK(Project(sample));
    EXPECT_EQ(reference::ToDoubles(dtype, sample.y), std::vector<double>(2 * 8, 65537 + bias));
  });
}

TEST_P(Projections, SizesFromOne) {
  std::vector<Size> sizes;
  for (const int32_t tokens : {1, 2, 65}) {
    for (const int32_t inputs : {1, 2, 8, 32}) {
      for (const int32_t outputs : {1, 3, 8}) sizes.push_back({tokens, inputs, outputs});
    }
  }
  ForEach(sizes, [](ProjectionSample& sample) {
    MakePositive(sample);
    ExpectRight(sample);
  });
}

// Each count up to a CPU's strip, and both sides of each edge at which a GPU changes its tile.
TEST_P(Projections, TokenCounts) {
  std::vector<Size> sizes;
  for (int32_t tokens = 1; tokens <= 13; ++tokens) sizes.push_back({tokens, 264, 136});
  for (const int32_t edge : {16, 32, 48, 64, 128, 256}) {
    for (const int32_t tokens : {edge, edge + 1}) sizes.push_back({tokens, 72, 136});
  }
  ForEach(sizes, ExpectRight);
}

// The rows of x, of y, of both or of neither are whole multiples of 16 bytes.
TEST_P(Projections, SeededSizesInBothOrders) {
  std::mt19937 random(6);
  const auto draw = [&](int32_t most, int32_t step) {
    return RoundUp<int32_t>(1 + random() % most, step);
  };
  std::vector<Size> sizes;
  for (int i = 0; i < 24; ++i) {
    const int32_t most_tokens = std::array{6, 64, 200}[i % 3];
    sizes.push_back({draw(most_tokens, 1), draw(700, i % 8 < 6 ? 8 : 1),
                     16 + draw(400, i % 8 < 4 || i % 8 == 7 ? 8 : 1)});
  }
  ForEach(sizes, [](ProjectionSample& sample) {
    const std::vector<double> expected = sample.Expected();
    for (const Stationary order : kOrders) {
      ASSERT_OK(Project(sample, order));
      EXPECT_OK(reference::Compare(sample, expected));
    }
  });
}

// Padding that multiplied a neighbouring row by zero would spread its NaN, and so would one that
// multiplied an infinity.
TEST_P(Projections, NaNStaysInItsTokenAndItsOutput) {
  ForEach({{5, 72, 40}, {5, 33, 19}, {70, 72, 40}, {70, 33, 19}}, [](ProjectionSample& sample) {
    const auto [dtype, tokens, inputs, outputs, invariant, precision] = sample.projection;
    ASSERT_OK(Project(sample));
    const std::vector<double> clean = reference::ToDoubles(dtype, sample.y);
    for (int32_t i = 0; i < inputs; ++i) {
      StoreElement(dtype, sample.x.data(), 1 * inputs + i, NAN);
      StoreElement(dtype, sample.x.data(), 3 * inputs + i, INFINITY);
      StoreElement(dtype, sample.linear.weight.data(), 7 * inputs + i, NAN);
    }
    ASSERT_OK(Project(sample));
    const std::vector<double> y = reference::ToDoubles(dtype, sample.y);
    ASSERT_EQ(y.size(), tokens * outputs);
    for (int32_t i = 0; i < tokens * outputs; ++i) {
      const bool reached = i / outputs == 1 || i / outputs == 3 || i % outputs == 7;
      // In int8 an infinity is the scale of its token, and is not multiplied by each sign.
      const bool spoilt = precision == Precision::kExact ? std::isnan(y[i]) : !std::isfinite(y[i]);
      ASSERT_TRUE(reached ? spoilt : y[i] == clean[i])
          << "token " << i / outputs << ", output " << i % outputs << " is " << y[i];
    }
  });
}

// The engine relies on this to keep coarse arithmetic from calls that do not permit it.
TEST_P(Products, CoarseOnlyWithPermission) {
  ForEach({{5, 72, 40}, {70, 72, 40}}, [](ProjectionSample& sample) {
    for (const Precision permitted : {Precision::kExact, Precision::kFp8, Precision::kInt8}) {
      sample.projection.precision = permitted;
      EXPECT_EQ(kernel().Supports(sample.projection),
                kernel().precision() == Precision::kExact || kernel().precision() == permitted);
    }
  });
}

// Tokens and outputs lie up to 2^60 apart, and a token's second 512 inputs are 2^12 times its
// first, where the weight's are as much smaller. Powers of two change no rounding, so no bit may
// differ.
TEST_P(Projections, ScalesFollowTokensOutputsAndInputs) {
  const auto check = [](ProjectionSample& sample) {
    const auto [dtype, tokens, inputs, outputs, invariant, precision] = sample.projection;
    const auto scale = [type = dtype](Bytes& tensor, const auto& exponent) {
      for (int64_t i = 0; i < std::ssize(tensor) / SizeOf(type); ++i) {
        StoreElement(type, tensor.data(), i,
                     std::ldexp(LoadElement(type, tensor.data(), i), exponent(i)));
      }
    };
    const auto of_row = [](int64_t row) { return static_cast<int>(row % 3 - 1) * 30; };
    const auto of_input = [](int64_t input) { return input < 512 ? 0 : 12; };
    sample.linear.bias.clear();
    std::fill_n(sample.x.begin(), inputs * SizeOf(dtype), 0);
    std::fill_n(sample.linear.weight.begin(), inputs * SizeOf(dtype), 0);
    ExpectRight(sample);
    Bytes expected = sample.y;
    scale(expected, [&, n = outputs](int64_t i) { return of_row(i / n) + of_row(i % n); });
    scale(sample.x, [&, n = inputs](int64_t i) { return of_row(i / n) + of_input(i % n); });
    scale(sample.linear.weight,
          [&, n = inputs](int64_t i) { return of_row(i / n) - of_input(i % n); });
    ASSERT_OK(Project(sample));
    EXPECT_EQ(reference::ToDoubles(dtype, sample.y), reference::ToDoubles(dtype, expected));
  };
  ForEach({{7, 648, 40}, {35, 777, 35}}, check, {{DType::kF32, DType::kBF16}});
}

TEST_P(Projections, BatchInvariantBits) {
  ForEach({{270, 1096, 72, true}, {270, 301, 37, true}}, [](ProjectionSample& batch) {
    ExpectRight(batch);
    const int64_t x_bytes = std::ssize(batch.x) / batch.projection.tokens;
    const int64_t y_bytes = std::ssize(batch.y) / batch.projection.tokens;
    for (const auto& [first, tokens] : Lengths{{269, 1}, {3, 5}, {101, 64}, {7, 131}}) {
      ProjectionSample part = batch;
      part.projection.tokens = tokens;
      ASSERT_TRUE(kernel().Supports(part.projection)) << "its support depends on the tokens";
      part.x.assign(&batch.x[first * x_bytes], &batch.x[first * x_bytes] + tokens * x_bytes);
      ASSERT_OK(Project(part, kOrders[tokens % 2]));
      EXPECT_TRUE(part.y ==
                  Bytes(&batch.y[first * y_bytes], &batch.y[first * y_bytes] + tokens * y_bytes))
          << tokens << " tokens from " << first;
    }
  });
}

// The sizes pass the largest tile each way, and are long enough for inputs to be split.
TEST_P(Products, EveryShapeInBothOrders) {
  ForEach({{300, 328, 408}, {5, 2056, 264}, {24, 1096, 200}, {61, 1096, 136}, {70, 67, 267}},
          [](ProjectionSample& sample) {
            const std::vector<double> expected = sample.Expected();
            InEachPlan(sample, [&] { EXPECT_OK(reference::Compare(sample, expected)); });
          });
}

TEST_P(Products, BatchInvariantBitsInEveryPlan) {
  ForEach({{140, 584, 136, true}}, [](ProjectionSample& sample) {
    ExpectRight(sample);
    const Bytes first = sample.y;
    InEachPlan(sample, [&] { EXPECT_TRUE(sample.y == first); });
  });
}

// Sums that are added to one f32 in turn leave the tolerance here, and sooner when no term is
// negative.
TEST_P(Products, VeryLongInputs) {
  ForEach({{3, (1 << 18) + 8, 8}, {3, (1 << 17) + 3, 7}}, ExpectRight);
  ForEach({{2, 1 << 17, 8}}, [](ProjectionSample& sample) {
    MakePositive(sample);
    ExpectRight(sample);
  });
}

// A GPU's workers then take several tiles each.
TEST_P(Products, ManyTiles) {
  ForEach({{2, 136, 40'008}, {40'003, 24, 40}}, ExpectRight, {{DType::kF32, DType::kBF16}});
}

// On a GPU these are a model's sizes, at which every worker takes several long tiles. Tokens repeat
// with a period that divides no tile, which keeps the reference quick.
TEST_P(Products, LargeInEveryPlan) {
  static constexpr int64_t kPeriod = 37;
  const int32_t scale = GetParam().backend->device.name == "cpu" ? 1 : 16;
  const auto check = [](ProjectionSample& sample) {
    const auto [dtype, tokens, inputs, outputs, invariant, precision] = sample.projection;
    const int64_t period = std::min<int64_t>(kPeriod, tokens) * inputs * SizeOf(dtype);
    for (int64_t i = period; i < std::ssize(sample.x); ++i) sample.x[i] = sample.x[i - period];
    std::vector<double> expected =
        sample.linear.Apply(reference::ToDoubles(dtype, std::span(sample.x).first(period)));
    expected.resize(int64_t{tokens} * outputs);
    for (int64_t i = kPeriod * outputs; i < std::ssize(expected); ++i) {
      expected[i] = expected[i - kPeriod * outputs];
    }
    InEachPlan(sample, [&] { EXPECT_OK(reference::Compare(sample, expected)); });
  };
  ForEach({{3, 128 * scale, 192 * scale}, {131 * scale, 128 * scale, 192 * scale}}, check,
          {{DType::kBF16}});
}

TEST_P(Products, SeveralCallersInEitherMemory) {
  ForEach({{6, 72, 40}, {5, 33, 19}, {150, 136, 264}, {77, 33, 19}}, [](ProjectionSample& sample) {
    const auto weight = sample.linear.PackOn(device()).value();
    const std::vector<double> expected = sample.Expected();
    for (const std::vector<Memory>& memories : CallerMemories()) {
      SCOPED_TRACE(testing::Message() << "callers " << &memories - CallerMemories().data());
      ASSERT_OK(RunFor(memories, sample, *weight, PlanOf(sample.projection)));
      EXPECT_OK(reference::Compare(sample, expected));
    }
  });
}

TEST_P(Products, PacksFromAnyAddressWithinItsEstimate) {
  ForEach({{3, 72, 40}}, [](ProjectionSample& sample) {
    const auto [dtype, tokens, inputs, outputs, invariant, precision] = sample.projection;
    Bytes odd(1);
    odd.insert(odd.end(), sample.linear.weight.begin(), sample.linear.weight.end());
    odd.insert(odd.end(), sample.linear.bias.begin(), sample.linear.bias.end());
    const auto weight =
        device().Pack(dtype, outputs, inputs, &odd[1], &odd[1 + sample.linear.weight.size()]);
    ASSERT_OK(weight.status());
    EXPECT_GE((*weight)->bytes(), std::ssize(odd) - 1);
    EXPECT_LE((*weight)->bytes(), device().PackedBytes(dtype, outputs, inputs));
    std::ranges::fill(odd, 0xff);
    ASSERT_OK(RunFor({{Memory::kHost}}, sample, **weight, PlanOf(sample.projection)));
    EXPECT_OK(reference::Compare(sample));
  });
}

TEST_P(Products, StoppedRunLeavesTheDeviceUsable) {
  ForEach({{4, 1096, 520}, {100, 264, 520}}, [](ProjectionSample& sample) {
    const std::stop_source stop;
    stop.request_stop();
    EXPECT_TRUE(absl::IsCancelled(reference::RunOn(device(), sample, kernel(),
                                                   PlanOf(sample.projection), {stop.get_token()})));
    ExpectRight(sample);
  });
}

// A GPU cuts only between pairs of waves, and only with the kernels that take many tokens.
TEST_P(Products, PiecesChangeNoBits) {
  const auto check = [](ProjectionSample& sample) {
    const auto weight = sample.linear.PackOn(device()).value();
    const ProjectionPlan plan = PlanOf(sample.projection);
    ASSERT_OK(RunFor({{Memory::kHost}}, sample, *weight, plan));
    const Bytes whole = sample.y;
    BriefTurn turn;
    ASSERT_OK(RunFor({{Memory::kHost}}, sample, *weight, plan, turn.control()));
    const DeviceInfo& info = GetParam().backend->device;
    if (!info.is_gpu() || sample.projection.tokens > 64) {
      EXPECT_GT(turn.turns(), 1);
    }
    EXPECT_FALSE(turn.held());
    EXPECT_TRUE(sample.y == whole);
  };
  const DeviceInfo& info = GetParam().backend->device;
  const int32_t outputs = info.is_gpu() ? 3 * 256 * info.topology.workers() : 520;
  ForEach({{4, 2056, 1032}, {100, info.is_gpu() ? 16 : 1100, outputs}}, check, {{DType::kBF16}});
}

// The high-priority runs never let up, so this ends only if the long one makes progress among them.
TEST_P(Products, ShortRunsDuringALongOne) {
  const auto check = [](ProjectionSample& sample) {
    const auto weight = sample.linear.PackOn(device()).value();
    const ProjectionPlan plan = PlanOf(sample.projection);
    ProjectionSample quick = sample;
    std::ranges::rotate(quick.x, quick.x.begin() + SizeOf(sample.projection.dtype));
    const auto run_quick = [&] {
      return RunFor({{Memory::kHost}}, quick, *weight, plan, {.high_priority = true});
    };
    ASSERT_OK(run_quick());
    ASSERT_OK(reference::Compare(quick));
    const Bytes expected = quick.y;
    std::atomic<bool> done = false;
    const std::jthread long_run([&] {
      for (int i = 0; i < 4; ++i) EXPECT_OK(RunFor({{Memory::kHost}}, sample, *weight, plan));
      done = true;
    });
    while (!done) {
      EXPECT_OK(run_quick());
      EXPECT_TRUE(quick.y == expected);
    }
    EXPECT_OK(reference::Compare(sample));
  };
  ForEach({{4, 2056, 1032}, {100, 520, 520}}, check, {{DType::kF32, DType::kBF16}});
}

}  // namespace
}  // namespace attnd::test
