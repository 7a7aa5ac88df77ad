// What a device does around its kernels: memory, stores, passes, parts and high-priority runs.
#include <algorithm>
#include <cmath>
#include <thread>

#include "kernels/api/elements.h"
#include "kernels/reference/run.h"
#include "tests/conformance/brief_turn.h"
#include "tests/conformance/fixture.h"
#include "tests/conformance/pinned_sample.h"

namespace attnd::test {
namespace {

using reference::UsePages;
using scheduler::Phase;
using Bytes = std::vector<uint8_t>;

// Runs once for each device.
class OnDevice : public Conformance {
 protected:
  Device& device() {
    MarkRun();
    return *GetParam().backend->runtime;
  }

  Bytes Read(void* data, int64_t bytes) {
    Bytes held(bytes, 0xee);
    EXPECT_OK(device().Gather(held.data(), {&data, 1}, bytes));
    return held;
  }
};

INSTANTIATE_TEST_SUITE_P(On, OnDevice, testing::ValuesIn(DeviceTargets()),
                         testing::PrintToStringParamName());

class Passes : public Conformance {};
INSTANTIATE_TEST_SUITE_P(On, Passes, testing::ValuesIn(DirectTargets()),
                         testing::PrintToStringParamName());

TEST_P(OnDevice, AllocatesAlignedZeros) {
  for (const int64_t bytes : {1, 4097, (5 << 20) + 3}) {
    const auto buffer = device().Allocate(bytes).value();
    EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer->data()) % 256, 0);
    EXPECT_EQ(Read(buffer->data(), bytes), Bytes(bytes));
  }
  EXPECT_TRUE(absl::IsResourceExhausted(device().Allocate(int64_t{1} << 60).status()));
}

TEST_P(OnDevice, MovesBlocksOfAnySize) {
  constexpr int64_t kBlocks = 9;
  for (const int64_t bytes : {1, 7, 16, 250, 4096, 70'001}) {
    SCOPED_TRACE(bytes);
    // Blocks lie in falling order, with a gap after each, and their copies after them all.
    const int64_t pitch = bytes + (bytes % 16 == 0 ? 16 : 3);
    Bytes given(kBlocks * bytes);
    std::ranges::generate(given, std::minstd_rand(bytes));
    Bytes expected(2 * kBlocks * pitch);
    const auto buffer = device().Allocate(std::ssize(expected)).value();
    std::vector<void*> blocks;
    std::vector<void*> copies;
    for (int64_t i = 0; i < kBlocks; ++i) {
      const auto place = [&](int64_t index) {
        std::copy_n(&given[i * bytes], bytes, &expected[index * pitch]);
        return static_cast<char*>(buffer->data()) + index * pitch;
      };
      blocks.push_back(place(kBlocks - 1 - i));
      copies.push_back(place(kBlocks + i));
    }
    ASSERT_OK(device().Scatter(blocks, given.data(), bytes));
    ASSERT_OK(device().Copy(copies, blocks, bytes));
    EXPECT_EQ(Read(buffer->data(), std::ssize(expected)), expected);
    Bytes gathered(given.size());
    ASSERT_OK(device().Gather(gathered.data(), copies, bytes));
    EXPECT_EQ(gathered, given);
    EXPECT_OK(device().Copy({}, {}, bytes));
  }
}

// Each copy has more pieces than may be in flight, and the last range passes the pinned one's end.
TEST_P(OnDevice, MovesPinnedMemoryAtAnyAddress) {
  constexpr int64_t kBytes = (9 << 20) + 5;
  Bytes given(kBytes);
  std::ranges::generate(given, std::minstd_rand(1));
  std::vector<char> host(kBytes + 3);
  const std::unique_ptr<Buffer> pin = device().Pin(std::span(host).first(kBytes + 2));
  EXPECT_EQ(pin != nullptr, GetParam().backend->device.is_gpu());
  for (const int shift : {0, 1, 2, 3}) {
    const auto buffer = device().Allocate(kBytes).value();
    void* const data = buffer->data();
    std::memcpy(&host[shift], given.data(), kBytes);
    ASSERT_OK(device().Scatter({&data, 1}, &host[shift], kBytes));
    std::ranges::fill(host, 0);
    ASSERT_OK(device().Gather(&host[shift], {&data, 1}, kBytes));
    EXPECT_EQ(std::memcmp(&host[shift], given.data(), kBytes), 0) << shift;
  }
}

TEST_P(Passes, ReadAndWritePinnedMemory) {
  const size_t shift = GetParam().backend->device.is_gpu() ? 1 : 0;
  InEachType(MakeProblem(DType::kF32, 128, {{2, 700}, {1, 30}}, 2, 1), [&](Sample& sample) {
    PinnedSample pinned(*GetParam().backend->runtime, sample, shift);
    ASSERT_OK(RunDirectly(sample.problem, pinned.tensors(), scheduler::Mapping::kAuto));
    EXPECT_OK(pinned.Compare());
  });
}

TEST_P(OnDevice, AppendsWithoutQueries) {
  for (const DType dtype : kTypes) {
    for (const DType stored : {dtype, DType::kFp8, DType::kInt8}) {
      for (const int32_t dim : {7, 128}) {
        Problem problem = MakeProblem(dtype, dim, {{0, 301}, {0, 5}, {0, 0}}, 3, 3);
        problem.sequences[1].cache = 1;
        problem.value_dim = dim == 7 ? 3 : 64;
        problem.v_in_k = stored == DType::kInt8 && dtype == DType::kF16;
        UsePages(problem, dim == 7 ? 3 : 16,
                 stored == dtype ? std::nullopt : std::optional(stored));
        Sample sample(problem, dim);
        sample.appended = 290;
        EXPECT_OK(RunPasses(sample, {}))
            << NameOf(dtype) << " to " << NameOf(stored) << ", " << dim;
      }
    }
  }
}

TEST_P(OnDevice, QuantizingRoundsToEvenAndSaturates) {
  struct Case {
    float value;  // After scaling. Exact in every type.
    uint8_t fp8;
    int8_t int8;
  };
  const std::vector<Case> cases = {
      {0, 0x00, 0},       {0.5, 0x30, 0},     {1.5, 0x3c, 2},          {2.5, 0x42, 2},
      {-2.5, 0xc2, -2},   {-3.5, 0xc6, -4},   {17, 0x58, 17},          {19, 0x5a, 19},
      {17.25, 0x59, 17},  {31, 0x60, 31},     {126.5, 0x70, 126},      {127.5, 0x70, 127},
      {-128, 0xf0, -128}, {-129, 0xf0, -128}, {432, 0x7e, 127},        {448, 0x7e, 127},
      {464, 0x7e, 127},   {480, 0x7e, 127},   {-4096, 0xfe, -128},     {INFINITY, 0x7e, 127},
      {0x1p-9, 0x01, 0},  {0x1p-10, 0x00, 0}, {-INFINITY, 0xfe, -128}, {0x3p-10, 0x02, 0},
      {0x5p-11, 0x01, 0}, {0xfp-10, 0x08, 0}, {-0x1p-11, 0x80, 0},     {NAN, 0x7f, 0}};
  const auto dim = static_cast<int32_t>(cases.size());
  for (const DType dtype : kTypes) {
    for (const DType stored : {DType::kFp8, DType::kInt8}) {
      Problem problem = MakeProblem(dtype, dim, {{0, 1}});
      UsePages(problem, 1, stored);
      problem.key_scales = {4};
      problem.value_scales = {0.5F};
      Sample sample(problem, 0);
      sample.appended = 1;
      for (int32_t d = 0; d < dim; ++d) {
        StoreElement(dtype, sample.k.data(), d, cases[d].value * 4);
        StoreElement(dtype, sample.v.data(), d, cases[d].value / 2);
      }
      // The run holds the device to `after`, and the table holds `after` to the format.
      ASSERT_OK(RunPasses(sample, {}));
      for (int32_t d = 0; d < dim; ++d) {
        const int64_t index = sample.pages.slots[0].index * dim + d;
        const uint8_t code = stored == DType::kFp8 ? cases[d].fp8 : cases[d].int8;
        EXPECT_EQ(sample.pages.after[0].k[index], code) << cases[d].value;
        EXPECT_EQ(sample.pages.after[0].v[index], code) << cases[d].value;
      }
    }
  }
}

// The cache lies in the middle of its buffer, so a write on either side of it shows too.
TEST_P(OnDevice, SlotMinusOneIsNotWritten) {
  constexpr int64_t kCacheFloats = 4 * 128;
  Problem problem = MakeProblem(DType::kF32, 128, {});
  problem.v_in_k = true;
  UsePages(problem, 2);
  std::vector<float> expected(3 * kCacheFloats, 5);
  const int64_t bytes = std::ssize(expected) * int64_t{sizeof(float)};
  const auto buffer = device().Allocate(bytes).value();
  void* data = buffer->data();
  ASSERT_OK(device().Scatter({&data, 1}, expected.data(), bytes));
  void* pages = ElementAt(DType::kF32, data, kCacheFloats);
  const CacheLayer cache{pages, pages};
  const std::vector<float> tokens(2 * 128, 1);
  const std::vector<Slot> slots = {{0}, {-1}};
  const Tensors tensors{
      .k = tokens.data(), .v = tokens.data(), .caches = {&cache, 1}, .slots = slots};
  ASSERT_OK(RunAndWait(device(), AttentionOp{&problem, tensors}).status());
  std::fill_n(&expected[kCacheFloats], 128, 1.0F);
  std::vector<float> held(expected.size());
  ASSERT_OK(device().Gather(held.data(), {&data, 1}, bytes));
  EXPECT_EQ(held, expected);
}

// Tokens go to pages at elements 0, 2^31 and 2^32, and every kernel reads them back.
TEST_P(OnDevice, PagesPast32Bits) {
  constexpr int32_t kPageElements = 16 * 128;
  constexpr int32_t kGap = (int64_t{1} << 31) / kPageElements;
  constexpr int64_t kBytes = (2 * int64_t{kGap} + 1) * kPageElements;
  const auto buffer = device().Allocate(kBytes);
  if (absl::IsResourceExhausted(buffer.status())) GTEST_SKIP() << "the device has no 4 GiB free";
  ASSERT_OK(buffer.status());
  Problem problem = MakeProblem(DType::kBF16, 128, Lengths(3, {1, 1}));
  problem.v_in_k = true;
  Sample sample(problem, 0);
  Fill(sample.k, problem.dtype, 128, [](int64_t i) { return i == 0 ? 1 : 5 + 2 * Index(i); });
  UsePages(problem, 16, DType::kFp8);
  problem.key_scales = problem.value_scales = {1};
  for (int32_t i = 0; i < 3; ++i) problem.sequences[i].first_page = i;
  const CacheLayer cache{(*buffer)->data(), (*buffer)->data()};
  const std::vector<Slot> slots = {{0}, {int64_t{kGap} * 16}, {int64_t{kGap} * 32}};
  for (const auto& kernel : GetParam().backend->kernels) {
    if (!kernel->Supports(problem)) continue;
    SCOPED_TRACE(kernel->name());
    Tensors tensors = sample.PrepareRun();
    tensors.caches = {&cache, 1};
    tensors.pages = std::make_shared<const std::vector<int32_t>>(std::vector{0, kGap, 2 * kGap});
    tensors.slots = slots;
    const Plan plan = PlanFor(problem, Phase::All(), kernel.get());
    const Pass pass{kernel.get(), &plan};
    ASSERT_OK(RunAndWait(device(), AttentionOp{&problem, tensors, {&pass, 1}}).status());
    ExpectRows(sample, {1, 7, 9});
  }
}

// The target's kernel takes the sequences that it is meant for, and another takes the rest.
TEST_P(Passes, MixedBatch) {
  const Kernel* target = GetParam().kernel;
  for (const std::optional<DType> quantized : {std::optional<DType>(), {DType::kFp8}}) {
    Problem problem = MakeProblem(DType::kF32, 128,
                                  {{1, 1300}, {150, 170}, {0, 9}, {8, 33}, {9, 9}, {2, 0}}, 4, 1);
    problem.rules.causal = true;
    UsePages(problem, 16, quantized);
    InEachType(problem, [&](Sample& sample) {
      const Kernel* other = target;
      for (const auto& kernel : GetParam().backend->kernels) {
        if (other == target && kernel->for_decode() != target->for_decode() &&
            kernel->precision() == Precision::kExact && kernel->Supports(sample.problem)) {
          other = kernel.get();
        }
      }
      const Kernel* decode = target->for_decode() ? target : other;
      const Kernel* prefill = target->for_decode() ? other : target;
      const Plan first = PlanFor(sample.problem, Phase::Decode(), decode);
      const Plan second = PlanFor(sample.problem, Phase::Prefill(), prefill);
      sample.appended = 9;
      ASSERT_OK(RunPasses(sample, std::array{Pass{decode, &first}, Pass{prefill, &second}}));
      EXPECT_OK(reference::Compare(sample, 3));
    });
  }
}

// Cuts each item's keys into equal parts, in place of whatever cut the scheduler chose.
Plan WithParts(const Plan& plan, int32_t keys, int32_t parts) {
  Plan cut{.tiling = plan.tiling};
  for (const std::vector<WorkItem>& items : plan.domains) {
    std::vector<WorkItem>& own = cut.domains.emplace_back();
    for (WorkItem item : items) {
      if (item.split > 0) continue;
      item.splits = parts;
      item.first_partial = cut.partials;
      if (parts > 1) cut.merges.push_back(item);
      for (item.split = 0; item.split < parts; ++item.split) {
        item.keys = {item.split * keys / parts, (item.split + 1) * keys / parts};
        own.push_back(item);
      }
      if (parts == 1) continue;
      cut.partials += parts;
      cut.partial_rows = std::max(cut.partial_rows, item.rows());
    }
  }
  return cut;
}

// The mask leaves the first query three keys and the second none, so most parts are empty.
TEST_P(Passes, SinkCountsOnceAndEmptyPartsMerge) {
  constexpr int32_t kKeys = 4096;
  Problem problem = MakeProblem(DType::kF32, 128, {{2, kKeys}}, 2, 1);
  problem.sinks = {0, -INFINITY};
  reference::AddMask(problem, kKeys);
  UsePages(problem, 16);
  InEachType(problem, [&](Sample& sample) {
    Set(sample, All(0), All(1), All(1));
    std::ranges::fill(sample.masks, 0);
    for (const int32_t key : {600, 2047, kKeys - 1}) sample.masks[key] = 1;
    const Plan whole = PlanFor(sample.problem);
    for (const int32_t parts : {1, 2, 8}) {
      if (parts > 1 && whole.tiling.split_keys == 0) return;
      SCOPED_TRACE(testing::Message() << parts << " parts");
      const Plan plan = WithParts(whole, kKeys, parts);
      ASSERT_OK(RunPasses(sample, std::array{Pass{GetParam().kernel, &plan}}));
      ExpectRows(sample, {0.75, 1, 0, 0});
      EXPECT_NEAR(sample.lse[0], std::log(4.0), 1e-4);
      EXPECT_NEAR(sample.lse[1], std::log(3.0), 1e-4);
      EXPECT_EQ(sample.lse[2], 0);
      EXPECT_EQ(sample.lse[3], -INFINITY);
    }
  });
}

// A GPU cuts only between pairs of waves, so there are more items than that. A CPU pauses inside
// items of many tiles too. With pages, a kernel may have to pack its keys first.
TEST_P(Passes, PiecesChangeNoBits) {
  const DeviceInfo& info = GetParam().backend->device;
  for (const bool quantized : {false, true}) {
    Problem problem =
        MakeProblem(DType::kBF16, GetParam().precision() == Precision::kFp8 ? 128 : 32, {}, 1, 1);
    problem.precision = GetParam().precision();
    problem.batch_invariant = true;
    const int32_t wave =
        info.topology.workers() * GetParam().kernel->TilingFor(problem).items_per_worker;
    for (int32_t i = 0; i < 5 * wave; ++i) problem.Append(2, 5);
    if (!info.is_gpu()) problem.Append(8, 9000);
    if (!info.is_gpu()) problem.Append(30, 2500);
    if (quantized) UsePages(problem, 16, DType::kFp8);
    if (!Supports(problem)) continue;
    const Plan plan = PlanFor(problem);
    const std::array passes = {Pass{GetParam().kernel, &plan}};
    Sample whole(problem, 0);
    Sample cut = whole;
    ASSERT_OK(RunPasses(whole, passes));
    // cuDNN computes a problem in one launch of its own.
    if (GetParam().kernel->name() == "cudnn") continue;
    BriefTurn stopped(2);
    EXPECT_TRUE(absl::IsCancelled(RunPasses(cut, passes, stopped.control())));
    BriefTurn turn;
    ASSERT_OK(RunPasses(cut, passes, turn.control()));
    EXPECT_GT(turn.turns(), 1);
    EXPECT_FALSE(turn.held());
    EXPECT_TRUE(cut.out == whole.out && cut.lse == whole.lse);
  }
}

// The high-priority runs never let up, so this ends only if the long one makes progress among them.
TEST_P(Passes, ShortRunsDuringALongOne) {
  Problem prefill = MakeProblem(DType::kBF16, 128, {{700, 700}}, 8, 1);
  prefill.rules.causal = true;
  Problem decode = MakeProblem(DType::kBF16, 128, {{1, 1100}, {2, 70}}, 8, 2);
  UsePages(decode, 16);
  const auto& kernels = GetParam().backend->kernels;
  const Kernel* quick = std::ranges::find_if(kernels, [&](const auto& kernel) {
                          return kernel->Supports(decode);
                        })->get();
  if (!Supports(prefill)) return;
  Sample step(decode, 1);
  step.appended = 1;
  const Plan step_plan = PlanFor(decode, Phase::All(), quick);
  const std::array step_passes = {Pass{quick, &step_plan}};
  ASSERT_OK(RunPasses(step, step_passes, {.high_priority = true}));
  ASSERT_OK(reference::Compare(step));

  Sample sample(prefill, 0);
  std::atomic<bool> done = false;
  const std::jthread long_run([&] {
    Run(sample);
    done = true;
  });
  const Bytes expected = step.out;
  while (!done) {
    EXPECT_OK(RunPasses(step, step_passes, {.high_priority = true}));
    EXPECT_EQ(step.out, expected);
  }
  EXPECT_OK(reference::Compare(sample, 97));
}

// The second operation's q is the first one's output, which is complete only if they run in order.
TEST_P(OnDevice, ShortOperationsInFlightRunInOrder) {
  const Problem problem = MakeProblem(DType::kBF16, 64, {{1, 900}, {2, 70}}, 4, 2);
  ASSERT_TRUE(Supports(problem));
  const Plan plan = PlanFor(problem);
  const Pass pass{GetParam().kernel, &plan};
  reference::DeviceCopies copies(device());
  std::array samples = {Sample(problem, 1), Sample(problem, 2)};
  std::array<Tensors, 2> tensors;
  for (size_t i = 0; i < samples.size(); ++i) {
    samples[i].want_lse = false;
    samples[i].PrepareRun();
    tensors[i] = {.q = i == 0 ? copies.Upload(samples[i].q).value() : tensors[0].out,
                  .k = copies.Upload(samples[i].k).value(),
                  .v = copies.Upload(samples[i].v).value(),
                  .out = copies.Upload(samples[i].out).value(),
                  .memory = Memory::kDevice};
  }
  const auto first =
      device().Enqueue(AttentionOp{&problem, tensors[0], {&pass, 1}}, {.high_priority = true});
  const auto second =
      device().Enqueue(AttentionOp{&problem, tensors[1], {&pass, 1}}, {.high_priority = true});
  while (!second->Ready()) std::this_thread::yield();
  EXPECT_TRUE(first->Ready());
  ASSERT_OK(second->Wait().status());
  std::jthread([&] { EXPECT_OK(first->Wait().status()); }).join();
  for (size_t i = 0; i < samples.size(); ++i)
    ASSERT_OK(copies.Download(tensors[i].out, samples[i].out));
  samples[1].q = samples[0].out;
  for (const Sample& sample : samples) EXPECT_OK(reference::Compare(sample));
}

// Each sequence is one caller's. Heads of size 3 leave rows unaligned, and the longest caller's
// keys take several blocks to copy.
TEST_P(OnDevice, GatheredCallersGetTheirOwnRows) {
  for (const auto& [dim, high_priority] : {std::pair{64, true}, {64, false}, {3, true}}) {
    const Lengths lengths = {{1, 300}, {0, 5}, {3, 0}, {2, 17}};
    Sample sample(MakeProblem(DType::kBF16, dim, lengths, 3, 1), dim);
    const Problem& problem = sample.problem;
    const auto& kernels = GetParam().backend->kernels;
    const Kernel* kernel =
        std::ranges::find_if(kernels, [&](const auto& each) {
          return each->precision() == Precision::kExact && each->Supports(problem);
        })->get();
    const Plan plan = PlanFor(problem, Phase::All(), kernel);
    const Pass pass{kernel, &plan};
    sample.PrepareRun();
    const std::span lse(reinterpret_cast<uint8_t*>(sample.lse.data()),
                        sample.lse.size() * sizeof(float));

    reference::DeviceCopies copies(device());
    std::vector<AttentionRows> callers;
    std::vector<std::pair<void*, std::span<uint8_t>>> outputs;
    TensorBytes used;
    const auto upload = [&](std::span<uint8_t> tensor, int64_t& offset, int64_t bytes) {
      const std::span own = tensor.subspan(std::exchange(offset, offset + bytes), bytes);
      void* data = own.empty() ? nullptr : copies.Upload(std::span<const uint8_t>(own)).value();
      if (data != nullptr && (&offset == &used.out || &offset == &used.lse))
        outputs.emplace_back(data, own);
      return data;
    };
    for (const auto& length : lengths) {
      const TensorBytes bytes = BytesOf(MakeProblem(problem.dtype, dim, {length}, 3, 1));
      callers.push_back({upload(sample.q, used.q, bytes.q), upload(sample.k, used.k, bytes.k),
                         upload(sample.v, used.v, bytes.v), upload(sample.out, used.out, bytes.out),
                         static_cast<float*>(upload(lse, used.lse, bytes.lse)), bytes});
    }
    ASSERT_OK(RunAndWait(device(), GatheredAttentionOp{{&problem, {}, {&pass, 1}}, callers},
                         {.high_priority = high_priority})
                  .status());
    for (const auto& [data, own] : outputs) ASSERT_OK(copies.Download(data, own));
    EXPECT_OK(reference::Compare(sample)) << dim;
  }
}

}  // namespace
}  // namespace attnd::test
