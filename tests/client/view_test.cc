// Calls on tensors that stay in the caller's memory.
#include <future>
#include <numeric>

#include <gmock/gmock.h>

#include "attnd/placer.h"
#include "client/cpp/base/views.h"
#include "tests/client/fixture.h"

namespace attnd::test {
namespace {

using client::TensorView;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr v1::DataType kF32 = v1::DATA_TYPE_F32;

TEST(Views, OfRandomStridesAreCopiedElementByElement) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
    const TensorView::Sizes shape = {below(4), 1 + below(4), 1 + below(4)};
    std::vector<float> source(4096);
    std::iota(source.begin(), source.end(), 0.0F);
    TensorView view = TensorView::Dense(kF32, shape, &source[2048]);
    for (int64_t& stride : view.strides) {
      if (below(2) == 0) stride = 4 * (below(41) - 20);
    }
    std::vector<float> expected;
    for (int64_t i = 0; i < shape[0] * shape[1] * shape[2]; ++i) {
      const int64_t offset = i / shape[2] / shape[1] * view.strides[0] +
                             i / shape[2] % shape[1] * view.strides[1] +
                             i % shape[2] * view.strides[2];
      expected.push_back(source[2048 + offset / 4]);
    }
    EXPECT_EQ(client::ToFloats(client::MessageOf(view)), expected) << "seed " << seed;
  }
}

// The parameter says whether the client may share memory with its server, which has no flags.
class ViewCalls : public testing::TestWithParam<bool> {
 protected:
  // Whether tensors of `bytes` have skipped the socket.
  bool Shared(const std::string& method, double bytes) const {
    return MetricValue(server_.Get("/metrics").body,
                       "attnd_received_bytes_total{method=\"" + method + "\"}") < bytes;
  }

  const ServerProcess server_;
  const client::Client client_{server_.address(), {}, {.regions = GetParam()}};
  client::Placer placer_{client_};
};

INSTANTIATE_TEST_SUITE_P(Client, ViewCalls, testing::Bool());

TEST_P(ViewCalls, AttendCompletesOnAnotherThread) {
  Sample sample(MakeProblem(DType::kF32, 64, {{30, 50}, {1, 9}}, 4, 2), 0);
  const v1::AttendRequest request = ToRequest(sample);
  v1::AttendRequest settings;
  *settings.mutable_sequences() = request.sequences();
  v1::AttendResponse outputs;
  client::Tensors tensors = {TensorView::Of(request.q()), TensorView::Of(request.k()),
                             TensorView::Of(request.v()),
                             client::Allocate(kF32, {31, 4, 64}, *outputs.mutable_out()),
                             client::Allocate(kF32, {31, 4}, *outputs.mutable_lse())};
  std::promise<absl::StatusOr<v1::Execution>> done;
  std::future<absl::StatusOr<v1::Execution>> outcome = done.get_future();
  client_.AttendAsync(settings, tensors, {},
                      [&](auto execution) { done.set_value(std::move(execution)); });
  EXPECT_EQ(ValueOf(outcome.get()).device(), "cpu");
  EXPECT_OK(CompareOutputs(outputs.out(), outputs.lse(), sample));
  EXPECT_EQ(Shared("Attend", 1000), GetParam());

  tensors.out = tensors.out.Slice(0, 0, 30);
  EXPECT_THAT(client_.AttendViews(settings, tensors).status().message(), HasSubstr("out must be"));
  tensors.k.strides.pop_back();
  EXPECT_THAT(client_.AttendViews(settings, tensors).status().message(),
              HasSubstr("a stride for each"));
}

TEST_P(ViewCalls, ProjectWritesColumnsOfALargerTensor) {
  const v1::ProjectRequest product = RandomProjection(50, 40, 30);
  v1::WeightSpec spec;
  spec.set_dtype(kF32);
  *spec.mutable_shape() = product.inline_weight().shape();
  spec.set_bias(true);
  const auto weight = ValueOf(placer_.Upload(
      spec, std::array{TensorView::Of(product.inline_weight()), TensorView::Of(product.bias())}));
  v1::ProjectRequest settings;
  settings.set_weight(weight->handle());
  v1::Tensor wide;
  const TensorView all = client::Allocate(kF32, {50, 33}, wide);
  std::promise<absl::Status> done;
  std::future<absl::Status> outcome = done.get_future();
  client_.ProjectAsync(settings, {.x = TensorView::Of(product.x()), .y = all.Slice(1, 3, 33)}, {},
                       [&](const auto& execution) { done.set_value(execution.status()); });
  ASSERT_OK(outcome.get());
  EXPECT_LT(ErrorOf(client::MessageOf(all.Slice(1, 3, 33)), product), 1e-5);
  EXPECT_THAT(client::ToFloats(client::MessageOf(all.Slice(1, 0, 3))), testing::Each(0));
  EXPECT_EQ(Shared("Project", 1000), GetParam());
}

TEST_P(ViewCalls, APoolStepsInItsOwnBuffer) {
  const auto pool = ValueOf(placer_.CreatePool(TinySpec(v1::PAGE_OWNER_SERVER, 4, 8, 2)));
  const std::vector<uint64_t> handles = ValueOf(pool->CreateSequences(1));
  const client::SharedBuffer buffer = ValueOf(pool->Share(64));
  ASSERT_EQ(buffer.memory != nullptr, GetParam());
  std::array<float, 16> own{};
  float* const values = GetParam() ? reinterpret_cast<float*>(buffer.memory.get()) : own.data();
  const auto column = [&](int first, int64_t rows) {
    return TensorView::Dense(kF32, {rows, 1, 1}, values + first);
  };
  const client::Tensors tensors = {column(0, 1), column(4, 2), column(8, 2), column(12, 1)};
  const auto batch = std::make_shared<v1::StepBatch>();
  batch->set_pool(pool->handle());
  v1::StepSequence& sequence = *batch->add_sequences();
  sequence.set_sequence(handles[0]);
  sequence.set_queries(1);
  sequence.set_appended(2);

  v1::StepRequest settings;
  values[8] = 6;
  ASSERT_OK(pool->Step(batch, settings, tensors).status());
  EXPECT_EQ(values[12], 3);
  settings.set_layer(1);
  values[9] = 2;
  std::promise<absl::Status> done;
  std::future<absl::Status> outcome = done.get_future();
  pool->StepAsync(batch, settings, tensors, {},
                  [&](const auto& execution) { done.set_value(execution.status()); });
  ASSERT_OK(outcome.get());
  EXPECT_EQ(values[12], 4);
  EXPECT_THAT(ValueOf(pool->Inspect(handles, {})).sequences(0).lengths(), ElementsAre(2, 2));
  EXPECT_THAT(pool->Step(batch, settings, {.q = tensors.q}).status().message(),
              HasSubstr("out must be"));
}

}  // namespace
}  // namespace attnd::test
