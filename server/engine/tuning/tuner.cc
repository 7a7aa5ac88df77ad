#include "server/engine/tuning/tuner.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>

#include "kernels/api/elements.h"
#include "kernels/base/status_macros.h"
#include "server/engine/planning/projector.h"
#include "server/store/kv/layout.h"

namespace attnd::engine {
namespace {

constexpr int64_t kBlockBytes = 1 << 20;
// A setting must beat the one before it by more than the noise.
constexpr double kLeastGain = 1.03;
// A setting that is this much slower than the best in its second run is not timed again.
constexpr double kHopeless = 1.5;
constexpr size_t kLeastRounds = 5;
constexpr size_t kMostRounds = 41;
constexpr Seconds kTimeForEach(0.02);

int64_t PagesOf(const Problem& problem) {
  int64_t pages = 0;
  for (const Sequence& each : problem.sequences)
    pages += CeilDiv<int64_t>(each.keys, problem.page_size);
  return pages;
}

// A pool with one layer, which just holds the keys of a paged problem.
store::PoolSpec PoolFor(const Problem& problem) {
  return {.dtype = problem.kv_dtype(),
          .groups = {{.layers = {0},
                      .kv_heads = problem.kv_heads,
                      .key_dim = problem.key_dim,
                      .value_dim = problem.value_dim,
                      .page_size = problem.page_size,
                      .pages = static_cast<int32_t>(PagesOf(problem)),
                      .scaling = problem.scaling}}};
}

Memory MemoryOf(const DeviceInfo& info) { return info.is_gpu() ? Memory::kDevice : Memory::kHost; }

// Zeros would draw less power, and run faster than real data does.
class RandomData {
 public:
  explicit RandomData(MemoryManager& device) : device_(device) {}

  // At least `bytes` of the device's memory, which last as long as this does.
  absl::StatusOr<void*> Normal(DType type, int64_t bytes, std::span<const Segment> segments = {}) {
    const int64_t blocks = bytes / kBlockBytes + 1;
    ATTND_ASSIGN(buffers_.emplace_back(), device_.AllocateInHomes(blocks * kBlockBytes, segments));
    void* first = buffers_.back()->data();
    ATTND_TRY(device_.Scatter({&first, 1}, Block(type).data(), kBlockBytes));
    std::vector<void*> others;
    for (int64_t i = 1; i < blocks; ++i)
      others.push_back(static_cast<char*>(first) + i * kBlockBytes);
    ATTND_TRY(device_.Copy(others, std::vector(others.size(), first), kBlockBytes));
    return first;
  }

  absl::StatusOr<std::unique_ptr<Weight>> WeightFor(const Projection& projection) {
    const std::vector<uint8_t> block = Block(projection.dtype);
    std::vector<uint8_t> all;
    all.reserve(RoundUp(WeightBytes(projection), kBlockBytes));
    while (std::ssize(all) < WeightBytes(projection)) {
      all.insert(all.end(), block.begin(), block.end());
    }
    return device_.Pack(projection.dtype, projection.outputs, projection.inputs, all.data(),
                        nullptr);
  }

 private:
  std::vector<uint8_t> Block(DType type) {
    std::vector<uint8_t> block(kBlockBytes);
    std::normal_distribution<float> normal;
    for (int64_t i = 0; i < kBlockBytes / SizeOf(type); ++i) {
      StoreElement(type, block.data(), i, normal(random_));
    }
    return block;
  }

  MemoryManager& device_;
  std::minstd_rand random_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
};

// A problem with its tensors.
class Workload {
 public:
  Workload(Device& device, Problem problem)
      : device_(device), data_(device), problem_(std::move(problem)) {}

  absl::Status Fill(const DeviceInfo& info) {
    const TensorBytes bytes = BytesOf(problem_);
    tensors_.memory = MemoryOf(info);
    ATTND_ASSIGN(tensors_.q, data_.Normal(problem_.dtype, bytes.q));
    ATTND_ASSIGN(tensors_.out, data_.Normal(problem_.dtype, bytes.out));
    if (!problem_.paged()) {
      ATTND_ASSIGN(tensors_.k, data_.Normal(problem_.dtype, bytes.k));
      ATTND_ASSIGN(tensors_.v, data_.Normal(problem_.dtype, bytes.v));
      return absl::OkStatus();
    }
    ATTND_TRY(FillCache(info.topology.homes()));
    std::vector<int32_t> pages;
    for (Sequence& sequence : problem_.sequences) {
      sequence.first_page = static_cast<int32_t>(pages.size());
      pages.resize(pages.size() + CeilDiv<int64_t>(sequence.keys, problem_.page_size));
    }
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, std::minstd_rand());
    tensors_.pages = std::make_shared<const std::vector<int32_t>>(std::move(pages));
    tensors_.caches = {&cache_, 1};
    return absl::OkStatus();
  }

  const Problem& problem() const { return problem_; }

  absl::StatusOr<KernelTimes> Run(const Pass& pass, const RunControl& control) const {
    return RunAndWait(device_, AttentionOp{&problem_, tensors_, {&pass, 1}}, control);
  }

 private:
  // Places pages as a pool does, so that a mapping gains from running each head on its NUMA node.
  absl::Status FillCache(int32_t homes) {
    ATTND_ASSIGN(const store::Layout layout, store::Layout::Of(PoolFor(problem_), homes));
    ATTND_ASSIGN(void* const memory,
                 data_.Normal(problem_.kv_dtype(), layout.bytes, layout.segments));
    cache_ = layout.layers.front().In(memory);
    head_stride_ = layout.layers.front().head_stride;
    if (head_stride_ != 0) tensors_.head_strides = {&head_stride_, 1};
    if (problem_.scaling != Scaling::kByToken) return absl::OkStatus();
    // As scales, those bytes could be subnormal, which is slow.
    const std::vector<float> ones(PagesOf(problem_) * problem_.page_size, 1);
    const auto bytes = static_cast<int64_t>(std::span(ones).size_bytes());
    for (float* const scales : {cache_.k_scales, cache_.v_scales}) {
      for (int32_t head = 0; head < problem_.kv_heads && bytes > 0; ++head) {
        void* const target =
            reinterpret_cast<char*>(scales) + head * (head_stride_ == 0 ? bytes : head_stride_);
        ATTND_TRY(device_.Scatter({&target, 1}, ones.data(), bytes));
      }
    }
    return absl::OkStatus();
  }

  Device& device_;
  RandomData data_;
  Problem problem_;
  CacheLayer cache_;
  int64_t head_stride_ = 0;
  Tensors tensors_;
};

struct Entrant {
  Setting setting;
  std::function<absl::StatusOr<KernelTimes>()> run;
  std::vector<Seconds> times;

  Seconds Median() const {
    std::vector<Seconds> sorted = times;
    std::ranges::sort(sorted);
    return sorted[sorted.size() / 2];
  }
};

// Runs the entrants in turn, so that they share clocks and cache state. The first round warms up.
absl::Status Race(std::span<Entrant> entrants) {
  const Entrant& holder = entrants.front();
  for (size_t round = 0; round <= kMostRounds; ++round) {
    for (Entrant& entrant : entrants) {
      if (round > 1 && entrant.Median() > kHopeless * holder.Median()) continue;
      ATTND_ASSIGN(const KernelTimes times, entrant.run());
      if (round > 0) entrant.times.push_back(times.kernel);
    }
    if (round >= kLeastRounds && holder.Median() * round >= kTimeForEach) break;
  }
  return absl::OkStatus();
}

// The first entrant is the best setting so far, and the others may replace it.
absl::Status Challenge(std::span<Entrant> entrants, TuneResult& result) {
  const bool timed = !result.candidates.empty();
  if (timed && entrants.size() == 1) return absl::OkStatus();
  ATTND_TRY(Race(entrants));
  for (const Entrant& entrant : entrants.subspan(timed ? 1 : 0)) {
    result.candidates.push_back({entrant.setting, entrant.Median()});
  }
  const Entrant& fastest = *std::ranges::min_element(entrants, std::less(), &Entrant::Median);
  if (fastest.Median() * kLeastGain < entrants.front().Median()) {
    result.best.setting = fastest.setting;
  }
  return absl::OkStatus();
}

enum class Stage : uint8_t { kKernel, kTile, kCut, kMapping };

std::vector<Setting> Rivals(const Setting& best, Stage stage, scheduler::Phase phase,
                            std::span<const Setting> defaults) {
  if (stage == Stage::kKernel) return {defaults.begin() + 1, defaults.end()};
  std::vector<Setting> rivals;
  const auto vary = [&](auto field, auto value) {
    if (best.*field != value) rivals.emplace_back(best).*field = value;
  };
  if (stage == Stage::kTile) vary(&Setting::tile_rows, std::max(best.tile_rows / 2, 1));
  if (stage == Stage::kCut && phase.decodes() && best.split_keys > 0) {
    for (const int32_t halves : {0, 1, 4, 16})
      vary(&Setting::split_keys, best.split_keys / 2 * halves);
  }
  if (stage == Stage::kMapping) {
    for (const scheduler::Mapping mapping : scheduler::kMappings) vary(&Setting::mapping, mapping);
  }
  return rivals;
}

}  // namespace

int64_t BytesToTune(const Problem& problem) {
  const TensorBytes bytes = BytesOf(problem);
  const int64_t pages = problem.paged() ? PagesOf(problem) : 0;
  // Each page has an entry in the table, and each token a scale on its way to the device.
  const int64_t token = problem.kv_heads * scheduler::BytesPerKey(problem) + int64_t{sizeof(float)};
  const int64_t page = problem.page_size * token + int64_t{sizeof(int32_t)};
  return bytes.q + bytes.k + bytes.v + bytes.outputs() + pages * page + 5 * kBlockBytes;
}

absl::StatusOr<TuneResult> Tune(Device& device, const DeviceInfo& info,
                                std::span<const CheckedKernel* const> kernels, Problem problem,
                                scheduler::Phase phase, const RunControl& control) {
  std::vector<Setting> defaults;
  for (const CheckedKernel* checked : kernels) {
    const Tiling tiling = checked->kernel->TilingFor(problem);
    defaults.push_back({checked->name, tiling.rows, tiling.split_keys});
  }
  TuneResult result{
      .best = {info.model, info.topology.workers(), ClassOf(problem, phase), defaults.front()}};
  Workload workload(device, std::move(problem));
  ATTND_TRY(workload.Fill(info));

  const Setting& best = result.best.setting;
  for (const Stage stage : {Stage::kKernel, Stage::kTile, Stage::kCut, Stage::kMapping}) {
    std::vector<Setting> settings = Rivals(best, stage, phase, defaults);
    settings.insert(settings.begin(), best);
    std::vector<Entrant> entrants;
    for (const Setting& setting : settings) {
      const Kernel& kernel =
          *(*std::ranges::find(kernels, setting.kernel, &CheckedKernel::name))->kernel;
      const Tiling tiling = setting.Adjust(kernel.TilingFor(workload.problem()), phase);
      if (absl::Status fits = CheckPlanSize(workload.problem(), tiling, phase).status();
          !fits.ok()) {
        if (entrants.empty()) return fits;
        continue;
      }
      Plan plan =
          scheduler::MakePlan(workload.problem(), info.topology, tiling, setting.mapping, phase);
      entrants.push_back({setting, [&workload, &kernel, &control, plan = std::move(plan)] {
                            return workload.Run({&kernel, &plan}, control);
                          }});
    }
    ATTND_TRY(Challenge(entrants, result));
  }
  return result;
}

int64_t BytesToTune(const Projection& projection) {
  return WeightBytes(projection) + InputBytes(projection) + OutputBytes(projection) +
         4 * kBlockBytes;
}

absl::StatusOr<TuneResult> Tune(Device& device, const DeviceInfo& info,
                                std::span<const CheckedProjectionKernel* const> kernels,
                                const Projection& projection, const RunControl& control) {
  RandomData data(device);
  TokenRows rows{.tokens = projection.tokens, .memory = MemoryOf(info)};
  ATTND_ASSIGN(rows.x, data.Normal(projection.dtype, InputBytes(projection)));
  ATTND_ASSIGN(rows.y, data.Normal(projection.dtype, OutputBytes(projection)));
  ATTND_ASSIGN(const std::unique_ptr<Weight> weight, data.WeightFor(projection));

  std::vector<Entrant> entrants;
  const auto enter = [&](const CheckedProjectionKernel& kernel,
                         std::optional<Stationary> order) -> absl::Status {
    ATTND_ASSIGN(const auto planned,
                 PlannedProjection::Make(projection, {}, kernel, info.topology, order));
    Entrant& entrant = entrants.emplace_back();
    entrant.setting = {.kernel = kernel.name, .tile_rows = 0, .stationary = order};
    entrant.run = [&, planned] {
      return RunAndWait(device, ProjectionOp{planned->With(weight.get()), {&rows, 1}}, control);
    };
    return absl::OkStatus();
  };
  for (const CheckedProjectionKernel* kernel : kernels) ATTND_TRY(enter(*kernel, std::nullopt));
  TuneResult result{
      .best = {info.model, info.topology.workers(), ClassOf(projection), entrants.front().setting}};
  ATTND_TRY(Challenge(entrants, result));

  const CheckedProjectionKernel& fastest =
      **std::ranges::find(kernels, result.best.setting.kernel, &CheckedProjectionKernel::name);
  const bool input_stays = scheduler::AdaptiveOrder(projection) == Stationary::kInput;
  entrants.clear();
  ATTND_TRY(enter(fastest, std::nullopt));
  ATTND_TRY(enter(fastest, input_stays ? Stationary::kWeight : Stationary::kInput));
  ATTND_TRY(Challenge(entrants, result));
  return result;
}

}  // namespace attnd::engine
