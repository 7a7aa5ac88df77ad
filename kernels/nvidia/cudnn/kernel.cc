#include "kernels/nvidia/cudnn/kernel.h"

#include <algorithm>
#include <bit>
#include <map>
#include <memory>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "kernels/api/rules/softmax.h"
#include "kernels/base/status_macros.h"
#include "kernels/nvidia/ampere/general.h"
#include "kernels/nvidia/common/plain.h"
#include "kernels/nvidia/common/widen.h"
#include "kernels/nvidia/cudnn/graph.h"
#include "kernels/nvidia/cudnn/passes.h"

namespace attnd::cudnn {
namespace {

constexpr int32_t kMostDim = 128;
constexpr size_t kMostSequences = 1 << 12;
constexpr size_t kMostPlans = 64;

// cuDNN aligns a sequence bottom-right, and does not promise 0 for a row with no key.
bool IsPlain(const Sequence& sequence, bool causal) {
  if (sequence.queries == 0) return true;
  const int64_t diagonal = DiagonalOf(sequence, 0);
  return sequence.mask_keys == 0 && sequence.keys > 0 &&
         (!causal || (diagonal >= 0 && diagonal == sequence.keys - sequence.queries));
}

// The answer may depend on the sequences, as batch_invariant is refused.
bool Supports(const Problem& problem) {
  const PositionRules plain{.causal = problem.rules.causal};
  return cuda::HasAlignedHeads(problem) &&
         std::max(problem.key_dim, problem.value_dim) <= kMostDim &&
         cuda::HasPlainScores(problem) && problem.sinks.empty() && problem.rules == plain &&
         !problem.v_in_k && !problem.quantized && !problem.batch_invariant &&
         problem.sequences.size() <= kMostSequences &&
         std::ranges::all_of(problem.sequences,
                             [&](const Sequence& each) { return IsPlain(each, plain.causal); });
}

// cuDNN cuts and orders the work itself. The plan says which sequences it takes, and LaunchRepair
// runs the general kernel on it.
Tiling TilingFor(const Problem& problem) {
  Tiling tiling = cuda::GeneralKernel().tiling(problem);
  tiling.split_keys = 0;
  return tiling;
}

// Sizes are rounded up to powers of two, so that a few plans serve all lengths.
GraphShape ShapeOf(const Problem& problem) {
  uint32_t queries = 1024;
  uint32_t keys = queries;
  for (const Sequence& sequence : problem.sequences) {
    queries = std::max<uint32_t>(queries, sequence.queries);
    keys = std::max<uint32_t>(keys, sequence.keys);
  }
  return {.dtype = problem.dtype,
          .causal = problem.rules.causal,
          .q_heads = problem.q_heads,
          .kv_heads = problem.kv_heads,
          .key_dim = problem.key_dim,
          .value_dim = problem.value_dim,
          .sequences = static_cast<int64_t>(std::bit_ceil(problem.sequences.size())),
          .queries = std::bit_ceil(queries),
          .keys = std::bit_ceil(std::max(keys, queries))};
}

// A device's handle, which lives as long as the process, and its plans. Thread-safe.
class Session {
 public:
  gpu::Scratch Prepare(const Problem& problem, int64_t items) {
    const std::scoped_lock lock(mutex_);
    const GraphShape shape = ShapeOf(problem);
    const absl::StatusOr<const GraphPlan*> plan = PlanFor(shape);
    if (!plan.ok()) return {.failure = absl::StrCat("cuDNN failed: ", plan.status().message())};
    return {.bytes = Lists::BytesFor(shape.sequences, items) + (*plan)->workspace_bytes()};
  }

  cudaError_t Launch(const Problem& problem, const cuda::Arguments& arguments,
                     cudaStream_t stream) {
    const GraphShape shape = ShapeOf(problem);
    const Lists lists(arguments.scratch, shape.sequences);
    const cudaError_t error = LaunchLists(problem, arguments, lists, stream);
    if (error != cudaSuccess) return error;

    const CacheLayer keys = problem.paged() ? cuda::WidenedOf(arguments) : arguments.caches[0];
    std::array<const void*, kOperands> operands = {arguments.q, keys.k, keys.v, arguments.out,
                                                   arguments.lse};
    for (int i = 0; i < Lists::kTensors; ++i)
      operands[kQStarts + i] = lists.starts + i * lists.pitch;
    operands[kQueryCounts] = lists.counts;
    operands[kKeyCounts] = lists.counts + lists.pitch;
    operands[kScale] = &problem.scale;
    operands[kPaddingScore] = operands[kFutureScore] = &kNoScore;
    void* workspace = static_cast<char*>(arguments.scratch) +
                      Lists::BytesFor(shape.sequences, arguments.item_count);

    const std::scoped_lock lock(mutex_);
    const absl::StatusOr<const GraphPlan*> plan = PlanFor(shape);
    const bool started = plan.ok() && ToStatus(FindLibrary()->set_stream(handle_, stream)).ok() &&
                         (*plan)->Enqueue(handle_, operands, workspace).ok();
    return started ? LaunchRepair(problem, arguments, lists, stream) : cudaErrorUnknown;
  }

 private:
  struct Kept {
    GraphPlan plan;
    int64_t last_use;
  };

  absl::StatusOr<const GraphPlan*> PlanFor(const GraphShape& shape) {
    auto found = plans_.find(shape);
    if (found == plans_.end()) {
      if (handle_ == nullptr) ATTND_TRY(ToStatus(FindLibrary()->create(&handle_)));
      ATTND_ASSIGN(GraphPlan plan, GraphPlan::Compile(handle_, shape));
      if (plans_.size() == kMostPlans) {
        plans_.erase(std::ranges::min_element(
            plans_, std::less(), [](const auto& entry) { return entry.second.last_use; }));
      }
      found = plans_.emplace(shape, Kept{std::move(plan), 0}).first;
    }
    found->second.last_use = ++uses_;
    return &found->second.plan;
  }

  std::mutex mutex_;
  cudnnHandle_t handle_ = nullptr;
  std::map<GraphShape, Kept> plans_;
  int64_t uses_ = 0;
};

}  // namespace

cuda::KernelSpec CudnnKernel() {
  const auto session = std::make_shared<Session>();
  return {
      .name = "cudnn",
      .runs_on =
          [](const cudaDeviceProp& device) {
            return device.major >= 9 && FindLibrary() != nullptr;
          },
      .supports = Supports,
      .tiling = TilingFor,
      .packed_bytes = cuda::BytesToWidenPages,
      .pack = cuda::LaunchWiden,
      .prepare = [session](const Problem& problem,
                           int64_t items) { return session->Prepare(problem, items); },
      .launch = [session](
                    const Problem& problem, const cuda::Arguments& arguments, uint32_t,
                    cudaStream_t stream) { return session->Launch(problem, arguments, stream); },
      .ignores_items = true};
}

}  // namespace attnd::cudnn
