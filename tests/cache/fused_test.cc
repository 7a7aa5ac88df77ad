// Fused steps are ordered, retried, undone, streamed and batched as plain steps are.
#include <cmath>
#include <numeric>

#include "attnd/tensor.h"
#include "kernels/reference/layer.h"
#include "tests/rig/rig.h"

namespace attnd::test {
namespace {

using reference::LayerSample;
using testing::ElementsAre;

constexpr int32_t kHidden = 20;
constexpr int32_t kTokens = 6;  // Of each sequence.
constexpr int32_t kSequences = 3;

// Whole prompts, which the tests send in pieces.
LayerSample MakeSample(bool latent) {
  Problem problem = MakeProblem(DType::kF32, latent ? 12 : 8,
                                Lengths(kSequences, {kTokens, kTokens}), 4, latent ? 1 : 2);
  problem.value_dim = 6;
  problem.v_in_k = latent;
  problem.rules.causal = true;
  reference::UsePages(problem, 4);
  reference::LayerOptions options{
      .hidden = kHidden, .bias = true, .q_norm = true, .k_norm = true, .rotary_dim = 6};
  if (latent) options.latent = {.query_latent = 7, .plain_dim = 3, .output_dim = 5};
  LayerSample sample(problem, options, 0);
  sample.held = sample.pages.after;
  sample.y.assign(sample.x.size(), 0xff);
  return sample;
}

// Some tokens of one of the sample's sequences.
struct Piece {
  int32_t sequence = 0;
  int32_t first = 0;
  int32_t count = kTokens;

  int64_t row() const { return int64_t{sequence} * kTokens + first; }
  int64_t offset() const { return row() * kHidden * int64_t{sizeof(float)}; }
  int64_t bytes() const { return int64_t{count} * kHidden * int64_t{sizeof(float)}; }
};

class Fused : public testing::Test {
 protected:
  explicit Fused(const RigOptions& options = {.projects = true}, bool latent = false)
      : sample_(MakeSample(latent)), rig_(options) {
    for (uint64_t& sequence : sequences_) sequence = rig_.CreateSequence(rig_.lease, pool_);
  }

  uint64_t NewPool(const char* owner, const char* rest = "") const {
    const Problem& problem = sample_.problem;
    return rig_.CreatePool(
        rig_.lease, Substitute("owner: PAGE_OWNER_$0 dtype: DATA_TYPE_F32 groups { layers: [0, 1] "
                               "kv_heads: $1 key_dim: $2 value_dim: 6 page_size: 4 pages: 8 $3 }",
                               owner, problem.kv_heads, problem.key_dim, rest));
  }
  uint64_t Table(const std::string& shape, const std::vector<float>& values) const {
    return rig_.Upload(rig_.lease, "dtype: DATA_TYPE_F32 table: true shape: " + shape,
                       BytesIn(values));
  }
  uint64_t Norm(const std::vector<float>& values) const {
    return Table(std::to_string(values.size()), values);
  }
  uint64_t Rotary(const std::vector<float>& values) const {
    return Table(Substitute("[$0, 6]", values.size() / 6), values);
  }

  v1::StepRequest Request(const Piece& piece, uint64_t number) const {
    auto request = FromText<v1::StepRequest>(Substitute(
        "batch { pool: $0 sequences { sequence: $1 position: $2 queries: $3 } } "
        "options { $6 } order { number: $4 } fused { $5 }",
        pool_, sequences_[piece.sequence], piece.first, piece.count, number, layer_, options_));
    *request.mutable_batch()->mutable_positions() = client::FromInts(
        {piece.count}, std::span(sample_.positions).subspan(piece.row(), piece.count));
    *request.mutable_fused()->mutable_hidden() =
        client::MakeTensor(v1::DATA_TYPE_F32, {piece.count, kHidden},
                           BytesIn(sample_.x).substr(piece.offset(), piece.bytes()));
    return request;
  }

  void Keep(const Piece& piece, const StepResult& result) {
    ASSERT_OK(result.status());
    ASSERT_THAT(result->out().shape(), ElementsAre(piece.count, kHidden));
    std::ranges::copy(result->out().data(), sample_.y.begin() + piece.offset());
  }

  // Queues `piece` of sequence 1, a step that `change` makes unlike it, and sequence 2.
  void ExpectOnlyLikeStepsToShare(const Piece& piece,
                                  const std::function<void(v1::FusedStep&)>& change) {
    auto blocker = rig_.HeldStep(Request({0}, 1));
    v1::StepRequest unlike = Request({1}, 1);
    unlike.mutable_batch()->mutable_sequences(0)->set_sequence(
        rig_.CreateSequence(rig_.lease, pool_));
    change(*unlike.mutable_fused());
    std::vector<std::future<StepResult>> results;
    for (const v1::StepRequest& request : {Request(piece, 1), unlike, Request({2}, 1)}) {
      results.push_back(rig_.StepLater(request));
      ASSERT_TRUE(
          rig_.Reaches(R"(attnd_queue_depth{device="$0"})", static_cast<double>(results.size())));
    }
    rig_.Resume();
    Keep({0}, blocker.get());
    const StepResult shared = results[0].get();
    EXPECT_EQ(shared.value().execution().batched_calls(), 2);
    EXPECT_EQ(results[1].get().value().execution().batched_calls(), 1);
    Keep(piece, shared);
    Keep({2}, results[2].get());
  }
  void Run(const Piece& piece, uint64_t number) { Keep(piece, rig_.Step(Request(piece, number))); }

  // Sends the sequences from `first` on whole, and compares all that has been kept.
  absl::Status FinishFrom(int32_t first) {
    for (int32_t sequence = first; sequence < kSequences; ++sequence) Run({sequence}, 1);
    return reference::Compare(sample_);
  }

  LayerSample sample_;
  Rig rig_;
  const uint64_t pool_ = NewPool("SERVER", sample_.problem.v_in_k ? "v_in_k: true" : "");
  std::array<uint64_t, kSequences> sequences_{};
  const uint64_t qkv_ = rig_.Upload(rig_.lease, sample_.qkv);
  const uint64_t out_ = rig_.Upload(rig_.lease, sample_.out);
  const uint64_t norm_ = Norm(sample_.q_norm);
  std::string options_ = "causal: true";
  std::string layer_ = Substitute(
      "qkv_weight: $0 out_weight: $1 q_norm: $2 k_norm: $3 norm_epsilon: $4 rotary: $5", qkv_, out_,
      norm_, Norm(sample_.k_norm), sample_.norm_epsilon, Rotary(sample_.rotary));
};

TEST_F(Fused, PrefillThenDecodeOnAStreamForTwoLayers) {
  StepStream stream = rig_.OpenStream();
  uint64_t number = 0;
  for (const Piece piece : {Piece{0, 0, 4}, {0, 4, 0}, {0, 4, 1}, {0, 5, 1}}) {
    v1::StepRequest request = Request(piece, ++number);
    const StepResult first = stream.Step(request);
    ASSERT_OK(first.status());
    EXPECT_EQ(first->execution().projections_size(), piece.count == 0 ? 0 : 2);
    request.clear_batch();
    MergeText(Substitute("layer: 1 order { number: $0 } fused { stationary: STATIONARY_WEIGHT }",
                         ++number),
              request);
    const StepResult second = stream.Step(request);
    Keep(piece, second);
    EXPECT_TRUE(second.value().out().data() == first->out().data());
    for (const v1::ProjectionSchedule& schedule : second->execution().projections()) {
      EXPECT_EQ(schedule.stationary(), v1::STATIONARY_WEIGHT);
    }
  }
  EXPECT_THAT(rig_.InspectSequence(sequences_[0]).lengths(), ElementsAre(kTokens, kTokens));
  EXPECT_OK(FinishFrom(1));
}

TEST_F(Fused, ARotaryRowIsTheQuerysPositionByDefault) {
  std::vector<float> in_order;
  for (const int32_t row : std::span(sample_.positions).first(kTokens)) {
    const auto angles = sample_.rotary.begin() + int64_t{row} * 6;
    in_order.insert(in_order.end(), angles, angles + 6);
  }
  const auto request = [&, rotary = Rotary(in_order)](const Piece& piece, uint64_t number) {
    v1::StepRequest step = Request(piece, number);
    step.mutable_batch()->clear_positions();
    step.mutable_fused()->set_rotary(rotary);
    return step;
  };
  Keep({0, 0, 2}, rig_.Step(request({0, 0, 2}, 1)));
  Keep({0, 2, 4}, rig_.Step(request({0, 2, 4}, 2)));
  EXPECT_THAT(rig_.Step(request({0, 6, 1}, 3)).status(),
              Fails(Code::kInvalidArgument, "position 6, but fused.rotary has positions 0 to 5"));
  EXPECT_OK(FinishFrom(1));
}

TEST_F(Fused, ARetryStoresNothingAndALateWriteIsAborted) {
  const v1::StepRequest first = Request({0, 0, 3}, 1);
  const StepResult answer = rig_.Step(first);
  Keep({0, 0, 3}, answer);
  v1::StepRequest changed = first;
  *changed.mutable_fused()->mutable_hidden() = Request({1, 0, 3}, 1).fused().hidden();
  ASSERT_OK(rig_.Step(changed).status());
  EXPECT_TRUE(rig_.Step(first).value().out().data() == answer->out().data());
  EXPECT_THAT(rig_.Step(Request({0, 4, 2}, 2)).status(),
              Fails(Code::kFailedPrecondition, "has 3 tokens"));
  Run({0, 3, 3}, 2);
  EXPECT_TRUE(absl::IsAborted(rig_.Step(first).status()));
  EXPECT_OK(FinishFrom(1));
}

TEST_F(Fused, AFailedStepIsUndone) {
  Run({0, 0, 3}, 1);
  rig_.device.failing_runs = 1;
  EXPECT_FALSE(rig_.Step(Request({0, 3, 3}, 2)).ok());
  EXPECT_THAT(rig_.InspectSequence(sequences_[0]).lengths(), ElementsAre(3, 0));
  EXPECT_EQ(rig_.InspectPool(pool_).free_pages(0), 7);
  Run({0, 3, 3}, 2);
  EXPECT_OK(FinishFrom(1));
}

TEST_F(Fused, InACallersPool) {
  const uint64_t pool = NewPool("CALLER");
  const auto request = [&](const Piece& piece, uint64_t number, int32_t slot_count) {
    v1::StepRequest step = Request(piece, number);
    v1::StepBatch& batch = *step.mutable_batch();
    batch.clear_sequences();
    MergeText(Substitute("pool: $0 sequences { queries: $1 keys: $2 } tables {}", pool, piece.count,
                         piece.first + piece.count),
              batch);
    std::vector<int32_t> slots(slot_count);
    std::iota(slots.begin(), slots.end(), 5 * 4 + piece.first);
    *batch.mutable_tables(0)->mutable_block_table() = client::FromInts({1, 2}, std::vector{5, 6});
    *batch.mutable_tables(0)->mutable_slots() = client::FromInts({slot_count}, slots);
    return step;
  };
  Keep({0, 0, 5}, rig_.Step(request({0, 0, 5}, 1, 5)));
  ASSERT_OK(rig_.Step(request({1, 0, 5}, 1, 5)).status());  // A retry, with other states.
  EXPECT_THAT(rig_.Step(request({0, 5, 1}, 2, 2)).status(),
              Fails(Code::kInvalidArgument, "has 2 slots"));
  Keep({0, 5, 1}, rig_.Step(request({0, 5, 1}, 2, 1)));
  EXPECT_OK(FinishFrom(1));
}

TEST_F(Fused, WaitingStepsOnTheSameWeightsShareALaunch) {
  ExpectOnlyLikeStepsToShare({1, 0, 5}, [](v1::FusedStep& fused) { fused.set_interleaved(true); });
  Run({1, 5, 1}, 2);
  EXPECT_OK(FinishFrom(kSequences));
}

TEST_F(Fused, MalformedStepsAreRefusedAndChangeNothing) {
  const auto fused = [](const char* field, uint64_t handle) {
    return Substitute("fused { $0: $1 }", field, handle);
  };
  const auto weight = [&](DType dtype, int32_t inputs, int32_t outputs) {
    return rig_.Upload(rig_.lease, reference::Linear({dtype, 1, inputs, outputs}, 0, false));
  };
  const v1::StepRequest good = Request({0, 0, 2}, 1);
  rig_.ExpectRefusals(
      "Step", good,
      {{"q {}", "q, k and v must be absent"},
       {"want_lse: true", "a fused step has no lse"},
       {"order { number: 0 }", "order.number is 0"},
       {"fused { hidden { dtype: DATA_TYPE_F16 } }", "but the pool's is DATA_TYPE_F32"},
       {"fused { hidden { data: 'x' } }", "fused.hidden.data has 1 bytes"},
       {fused("qkv_weight", 0), "fused.qkv_weight is missing"},
       {fused("qkv_weight", norm_), "a table, but must be a weight"},
       {fused("qkv_weight", out_), "fused.qkv_weight has 20 outputs"},
       {fused("qkv_weight", weight(DType::kF32, kHidden, 52)), "Hq is a multiple of 2"},
       {fused("qkv_weight", weight(DType::kF32, 7, 60)), "(qkv_weight's inputs) is 20"},
       {fused("out_weight", weight(DType::kF16, 24, 1)), "fused.out_weight is f16"},
       {fused("out_weight", qkv_), "has 20 inputs, but 4 heads of size 6 make 24"},
       {fused("q_norm", qkv_), "a weight, but must be a table"},
       {fused("k_norm", Table("2", {1, 1})), "fused.k_norm has shape [2], but must have [8]"},
       {fused("rotary", norm_), "fused.rotary has shape [8]"},
       {fused("rotary", Table("[1, 3]", {1, 1, 1})), "R even and at most 8"},
       {fused("rotary", Table("[1, 10]", std::vector<float>(10))), "R even and at most 8"},
       {"fused { rotary: 0 interleaved: true }", "fused.rotary is missing"},
       {"fused { norm_epsilon: -1 }", "fused.norm_epsilon is -1"},
       {"fused { norm_epsilon: nan }", "fused.norm_epsilon is nan"},
       {"fused { q_norm: 0 k_norm: 0 }", "as there is no norm"},
       {"fused { projection_kernel: 'magic' }", "fused.projection_kernel is \"magic\""},
       {"fused { stationary: 9 }", "fused.stationary is"},
       {"batch { positions { dtype: DATA_TYPE_F32 } }", "batch.positions.dtype is"},
       {"batch { positions { data: '' } }", "batch.positions.data has 0 bytes"}});
  v1::StepRequest changed = good;
  for (const int64_t row : {int64_t{-1}, int64_t{97}, int64_t{1} << 32}) {
    *changed.mutable_batch()->mutable_positions() =
        client::FromInts({2}, std::vector<int64_t>{0, row});
    rig_.ExpectRefusals("Step", changed, {{"", Substitute("has position $0, but", row)}});
  }
  changed = good;
  changed.mutable_batch()->mutable_sequences(0)->set_appended(1);
  rig_.ExpectRefusals("Step", changed, {{"", "appends as many as its 2 queries"}});
  changed.clear_batch();
  rig_.ExpectRefusals("Step", changed,
                      {{Substitute("batch { pool: $0 }", NewPool("SERVER", "v_in_k: true")),
                        "group 0 has v_in_k"}});
  EXPECT_OK(FinishFrom(0));
}

TEST_F(Fused, RandomDamageIsAnsweredOrRefused) {
  std::mt19937 random(1);
  for (uint64_t round = 0; round < 1000; ++round) {
    const uint64_t sequence = sequences_[0] = rig_.CreateSequence(rig_.lease, pool_);
    const std::string bytes = Request({0, 0, 1}, 1).SerializeAsString();
    ASSERT_THAT(rig_.Send("Step", Damaged(bytes, random)).status(), IsAnAnswerOrARefusal());
    ASSERT_OK(rig_.Try("ReleaseSequences", Substitute("sequences: $0", sequence)));
  }
  EXPECT_EQ(rig_.InspectPool(pool_).free_pages(0), 8);
}

TEST_F(Fused, CountsTheCpusScratchAgainstTheQueue) {
  if (rig_.engine->workers()[0]->is_gpu()) GTEST_SKIP() << "a GPU needs none on the host";
  const auto held_by = [&](const Piece& piece) {
    EXPECT_TRUE(Eventually([&] { return rig_.engine->admission().held_bytes() == 0; }));
    auto step = rig_.HeldStep(Request(piece, 1));
    const int64_t held = rig_.engine->admission().held_bytes();
    rig_.Resume();
    Keep(piece, step.get());
    return held;
  };
  // A token's x and y, its heads twice, attention's result, and that again with two pointers.
  constexpr int64_t kTokenBytes = 4 * (2 * kHidden + 2 * 60 + 24) + (4 * 24 + 16);
  EXPECT_GE(held_by({0}) - held_by({1, 0, 1}), (kTokens - 1) * kTokenBytes);
}

TEST_F(Fused, ListsAndABiasHideKeysAsAMaskDoes) {
  std::string mask;
  std::vector<int32_t> lists;
  std::vector<float> bias;
  for (int32_t i = 0; i < kTokens * kTokens; ++i) {
    const bool seen = i % 5 != 1;
    mask += static_cast<char>(seen);
    lists.push_back(seen ? i % kTokens : -1);
    bias.push_back(seen ? 0 : -INFINITY);
  }
  v1::StepRequest masked = Request({0}, 1);
  v1::StepRequest listed = masked;
  v1::StepRequest biased = masked;
  *masked.mutable_batch()->mutable_sequences(0)->mutable_mask() =
      client::MakeTensor(v1::DATA_TYPE_BOOL, {kTokens, kTokens}, mask);
  *listed.mutable_indices() = client::FromInts({kTokens, kTokens}, lists);
  *biased.mutable_bias() = client::FromFloats(v1::DATA_TYPE_F32, {kTokens, kTokens}, bias);
  const auto out = [&](const v1::StepRequest& request) {
    return client::ToFloats(rig_.Step(request).value().out());
  };
  const auto as_masked = testing::Pointwise(testing::FloatNear(1e-5F), out(masked));
  EXPECT_THAT(out(listed), as_masked);
  EXPECT_THAT(out(biased), as_masked);
  EXPECT_THAT(out(Request({0}, 1)), testing::Not(as_masked));
}

class FusedLatent : public Fused {
 protected:
  FusedLatent() : Fused({.projects = true}, true) {
    options_ += Substitute(" scale: $0", sample_.problem.scale);
    const auto& q_up = sample_.latent.q_up;
    layer_ += Substitute(" latent { q_weight: $0 k_up: $1 v_up: $2 }",
                         q_up ? rig_.Upload(rig_.lease, *q_up) : 0, ByHead(sample_.latent.k_up),
                         ByHead(sample_.latent.v_up));
  }

  uint64_t ByHead(const std::vector<reference::Linear>& heads) const {
    return rig_.Upload(rig_.lease,
                       Substitute("dtype: DATA_TYPE_F32 table: true shape: [4, $0, $1]",
                                  heads[0].outputs, heads[0].inputs),
                       BytesIn(reference::LatentSample::TableOf(heads)));
  }
};

TEST_F(FusedLatent, AStreamDecodesRetriesAndUndoes) {
  StepStream stream = rig_.OpenStream();
  uint64_t number = 0;
  for (const Piece piece : {Piece{0, 0, 4}, {0, 4, 0}, {0, 4, 1}}) {
    const StepResult result = stream.Step(Request(piece, ++number));
    Keep(piece, result);
    EXPECT_EQ(result.value().execution().projections_size(), piece.count == 0 ? 0 : 3);
  }
  v1::StepRequest retry = Request({0, 4, 1}, number);
  *retry.mutable_fused()->mutable_hidden() = Request({1, 0, 1}, 1).fused().hidden();
  ASSERT_OK(rig_.Step(retry).status());
  rig_.device.failing_runs = 1;
  EXPECT_FALSE(rig_.Step(Request({0, 5, 1}, ++number)).ok());
  EXPECT_THAT(rig_.InspectSequence(sequences_[0]).lengths(), ElementsAre(5, 0));
  Run({0, 5, 1}, number);
  EXPECT_OK(FinishFrom(1));
}

TEST_F(FusedLatent, OnlyStepsOnTheSameTablesShareALaunch) {
  ExpectOnlyLikeStepsToShare({1}, [&](v1::FusedStep& fused) {
    fused.mutable_latent()->set_v_up(ByHead(sample_.latent.v_up));
  });
  EXPECT_OK(FinishFrom(kSequences));
}

TEST_F(FusedLatent, MalformedStepsAreRefusedAndChangeNothing) {
  const auto latent = [](const char* field, uint64_t handle) {
    return Substitute("fused { latent { $0: $1 } }", field, handle);
  };
  const auto zeros = [&](int32_t heads, int32_t rows, int32_t columns) {
    return Table(Substitute("[$0, $1, $2]", heads, rows, columns),
                 std::vector<float>(size_t{1} * heads * rows * columns));
  };
  const uint64_t halves = rig_.Upload(
      rig_.lease, "dtype: DATA_TYPE_F16 table: true shape: [4, 6, 3]", std::string(144, 0));
  const uint64_t no_latent =
      rig_.Upload(rig_.lease, reference::Linear({DType::kF32, 1, kHidden, 48}, 0, false));
  v1::StepRequest step = Request({0, 0, 2}, 1);
  rig_.ExpectRefusals(
      "Step", step,
      {{latent("k_up", 0), "fused.latent.k_up is missing"},
       {latent("v_up", qkv_), "a weight, but must be a table"},
       {latent("k_up", halves), "fused.latent.k_up is f16, but fused.hidden is f32"},
       {latent("k_up", norm_), "fused.latent.k_up has shape [7], but must have [Hq, 6, N]"},
       {latent("k_up", zeros(4, 5, 3)), "fused.latent.k_up has shape [4, 5, 3]"},
       {latent("k_up", zeros(4, 6, 577)), "N at most 576"},
       {latent("k_up", zeros(4097, 6, 1)), "Hq at most 4096"},
       {latent("k_up", zeros(4, 6, 2)), "q_weight has 36 outputs, but 4 heads of size 8 make 32"},
       {latent("v_up", zeros(3, 5, 6)), "v_up has shape [3, 5, 6], but must have [4, V, 6]"},
       {latent("v_up", zeros(4, 5, 7)), "v_up has shape [4, 5, 7]"},
       {latent("v_up", zeros(4, 577, 6)), "V at most 576"},
       {latent("v_up", zeros(4, 6, 6)), "has 20 inputs, but 4 heads of size 6 make 24"},
       {latent("q_weight", norm_), "a table, but must be a weight"},
       {latent("q_weight", 0), "has 19 outputs, but must have 36 for q and 12 for the key"},
       {Substitute("fused { qkv_weight: $0 }", no_latent), "must have 7 for q's latent"},
       {Substitute("fused { qkv_weight: $0 latent { q_weight: 0 } }", no_latent),
        "fused.q_norm is for q's latent"},
       {Substitute("fused { k_norm: $0 }", norm_), "fused.k_norm has shape [7], but must have [6]"},
       {Substitute("fused { q_norm: $0 }", Norm({1})), "but must have [7]"},
       {Substitute("fused { rotary: $0 }", Table("[1, 4]", {1, 1, 0, 0})),
        "keys have 6 elements after their latent"}});
  step.mutable_options()->clear_scale();
  rig_.ExpectRefusals("Step", step, {{"", "options.scale is missing"}});
  step.clear_batch();
  rig_.ExpectRefusals(
      "Step", step,
      {{Substitute("batch { pool: $0 }", NewPool("SERVER")), "must have v_in_k and one KV head"}});
  EXPECT_OK(FinishFrom(0));
}

class WrongLayers : public Fused {
 protected:
  WrongLayers()
      : Fused({.projects = true, .before_start = [](DeviceInfo&, DeviceControls& controls) {
                 controls.wrong_layers = true;
               }}) {}
};

TEST_F(WrongLayers, AreRefusedAndCounted) {
  EXPECT_THAT(rig_.Step(Request({0}, 1)).status(),
              Fails(Code::kUnimplemented, "fused layers failed their check"));
  EXPECT_EQ(rig_.Metric(R"(attnd_kernel_check_failures_total{device="$0",kernel="fused-layer"})"),
            1);
  const v1::Kernel listed = *rig_.GetStatus().devices(0).projection_kernels().rbegin();
  EXPECT_EQ(listed.name(), "fused-layer");
  EXPECT_FALSE(listed.enabled() || listed.disabled_reason().empty());
}

}  // namespace
}  // namespace attnd::test
