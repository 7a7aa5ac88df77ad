#include "kernels/cpu/device.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "kernels/api/elements.h"
#include "kernels/api/rules/dense_tensors.h"
#include "kernels/api/rules/latent_stages.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/attention/heads.h"
#include "kernels/cpu/attention/kernel.h"
#include "kernels/cpu/attention/resolved_list.h"
#include "kernels/cpu/attention/store.h"
#include "kernels/cpu/host/counters.h"
#include "kernels/cpu/host/home_memory.h"
#include "kernels/cpu/host/memory.h"
#include "kernels/cpu/host/thread_pool.h"
#include "kernels/cpu/host/workspace.h"
#include "kernels/cpu/latent/head_product.h"
#include "kernels/cpu/latent/parts.h"
#include "kernels/cpu/projection/projection_kernel.h"
#include "kernels/cpu/projection/token_range.h"
#include "kernels/cpu/select/select_run.h"

namespace attnd::cpu {
namespace {

// Waking a worker and hearing back from it takes about this long, so it is woken only for as much
// work.
constexpr double kWakeSeconds = 40e-6;
// Starting and finishing a row costs about as much as this many keys.
constexpr int32_t kRowKeys = 32;
// Tokens that a worker stores, or makes the heads of, at a time.
constexpr int64_t kTokensAtOnce = 4;
// What one core takes to normalise, rotate and round an element of a head.
constexpr double kHeadElementSeconds = 3e-9;
// And to check an entry of an index list.
constexpr double kEntrySeconds = 1e-9;

// Times work(call) in the call's turns. A stop request may have left its results undefined.
template <typename Work>
absl::StatusOr<KernelTimes> Timed(const RunControl& control, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  Preemption call(control);
  ATTND_TRY(call.AwaitTurn());
  ATTND_TRY(work(call));
  if (control.stop.stop_requested()) return absl::CancelledError("stopped during the kernel");
  return KernelTimes{.wait = call.waited(),
                     .kernel = std::chrono::steady_clock::now() - start - call.waited()};
}

// The callers' rows for a layer's first projection, which writes `dense`.
std::vector<TokenRows> RowsInto(void* dense, const Projection& projection,
                                std::span<const TokenRows> callers) {
  std::vector<TokenRows> rows(callers.begin(), callers.end());
  for (TokenRows& each : rows) {
    each.y = dense;
    dense = ElementAt(projection.dtype, dense, int64_t{each.tokens} * projection.outputs);
  }
  return rows;
}

// The same for its last, which reads `dense`.
std::vector<TokenRows> RowsFrom(const void* dense, const Projection& projection,
                                std::span<const TokenRows> callers) {
  std::vector<TokenRows> rows(callers.begin(), callers.end());
  for (TokenRows& each : rows) {
    each.x = dense;
    dense = ElementAt(projection.dtype, dense, int64_t{each.tokens} * projection.inputs);
  }
  return rows;
}

class CpuDevice final : public Device {
 public:
  CpuDevice(const Host& host, const MicroKernels& micro, std::span<const DotKernels> dots,
            const BackendOptions& options)
      : micro_(micro),
        index_kernels_(micro, dots),
        rates_(micro),
        memory_(host.homes),
        workspace_(options.scratch_bytes),
        counters_(host, EventsToCount(host, options)),
        pool_(host.slots, [this](size_t slot) { counters_.CountThisThread(slot); }) {}

  const HomeMemory& memory() const { return memory_; }

  std::unique_ptr<Completion> Enqueue(const Operation& operation,
                                      const RunControl& control) override {
    return std::make_unique<Completed>(Timed(control, [&](Preemption& call) {
      return std::visit([&](const auto& each) { return Compute(each, call); }, operation);
    }));
  }

  absl::StatusOr<std::unique_ptr<Weight>> Pack(DType dtype, int32_t outputs, int32_t inputs,
                                               const void* weight, const void* bias) override {
    // Every domain reads a weight, and one node would fill up with them and crowd out its heads.
    absl::StatusOr<std::unique_ptr<Weight>> packed;
    memory_.Interleaving([&] {
      packed = PackedWeight::Make(micro_, {dtype, outputs, inputs, micro_.product.column_outputs},
                                  weight, bias);
    });
    return packed;
  }

  int64_t PackedBytes(DType dtype, int32_t outputs, int32_t inputs) const override {
    return WeightLayout{dtype, outputs, inputs, micro_.product.column_outputs}.bytes();
  }

  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override {
    return AllocateResident(bytes);
  }

  absl::StatusOr<std::unique_ptr<Buffer>> AllocateInHomes(
      int64_t bytes, std::span<const Segment> segments) override {
    return memory_.Allocate(bytes, segments);
  }

  absl::Status Gather(void* host, std::span<void* const> sources, int64_t bytes) override {
    for (size_t i = 0; i < sources.size(); ++i) {
      std::memcpy(static_cast<char*>(host) + i * bytes, sources[i], bytes);
    }
    return absl::OkStatus();
  }

  absl::Status Scatter(std::span<void* const> targets, const void* host, int64_t bytes) override {
    for (size_t i = 0; i < targets.size(); ++i) {
      std::memcpy(targets[i], static_cast<const char*>(host) + i * bytes, bytes);
    }
    return absl::OkStatus();
  }

  absl::Status Copy(std::span<void* const> targets, std::span<void* const> sources,
                    int64_t bytes) override {
    for (size_t i = 0; i < targets.size(); ++i) std::memcpy(targets[i], sources[i], bytes);
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<CacheCounts>> ReadCounters() override { return counters_.Read(); }

 private:
  // Runs a task that takes `seconds` on one core, on as many workers as it is worth, and in as many
  // turns as it needs.
  absl::Status Share(const ThreadPool::Task& task, double seconds, int64_t pieces,
                     Preemption& call) {
    const auto worth = static_cast<int64_t>(seconds / kWakeSeconds);
    if (worth < 2) return ThreadPool::RunHere(task);
    const ThreadPool::Task pausable = [&](Worker& worker) {
      const int64_t before = PausedItems::BytesOf(worker.scratch());
      const absl::Cleanup leave = [&] {
        worker.set_preemption(nullptr);
        const int64_t grown = PausedItems::BytesOf(worker.scratch()) - before;
        if (grown != 0) workspace_.Count(grown);
      };
      worker.set_preemption(&call);
      task(worker);
    };
    for (;;) {
      ATTND_TRY(pool_.Run(pausable, std::min(worth, pieces), call.control().high_priority));
      if (!call.paused()) return absl::OkStatus();
      ATTND_TRY(call.AwaitTurn());
    }
  }

  // Calls step(token) for each token. They take `seconds` in all on one core.
  template <typename Step>
  absl::Status ShareTokens(int64_t tokens, double seconds, Preemption& call, const Step& step) {
    std::atomic<int64_t> next = 0;
    const auto task = [&](Worker& worker) {
      for (int64_t first = 0; (first = next.fetch_add(kTokensAtOnce)) < tokens;) {
        if (!worker.Proceed(call.control().stop)) return;
        for (int64_t token = first; token < std::min(first + kTokensAtOnce, tokens); ++token) {
          step(token);
        }
        if (worker.ShouldPause()) return;
      }
    };
    return Share(task, seconds, CeilDiv(tokens, kTokensAtOnce), call);
  }

  // x is packed in at most half of the workspace's room, which leaves some for calls that pass.
  absl::Status Multiply(const BoundProjection& bound, std::span<const TokenRows> rows,
                        Preemption& call) {
    const int32_t tokens = bound.projection.tokens;
    const int32_t tile_tokens = bound.plan->shape.tokens;
    const int64_t token_bytes = PackedInputs::BytesOf(bound.projection) / tokens;
    const int64_t fitting = std::max<int64_t>(workspace_.room() / 2 / token_bytes, tile_tokens);
    if (tokens <= fitting) return MultiplyAtOnce(bound, rows, call);
    const auto step = static_cast<int32_t>(fitting / tile_tokens * tile_tokens);
    for (int32_t first = 0; first < tokens && !call.control().stop.stop_requested();
         first += step) {
      const TokenRange range(bound, rows, first, std::min(step, tokens - first));
      ATTND_TRY(MultiplyAtOnce(range.product(), range.rows(), call));
    }
    return absl::OkStatus();
  }

  absl::Status MultiplyAtOnce(const BoundProjection& bound, std::span<const TokenRows> rows,
                              Preemption& call) {
    const Projection& projection = bound.projection;
    const auto& kernel = static_cast<const CpuProjectionKernel&>(*bound.kernel);
    ATTND_ASSIGN(const std::unique_ptr<Buffer> inputs,
                 workspace_.Borrow(PackedInputs::BytesOf(projection)));
    ProductRun run(bound, rows, static_cast<float*>(inputs->data()), call.control().stop);
    const double seconds =
        std::max(projection.flops() / rates_.flops_per_second,
                 static_cast<double>(bound.weight->bytes()) / rates_.bytes_per_second);
    return Share([&](Worker& worker) { kernel.Work(run, worker); }, seconds, bound.plan->size(),
                 call);
  }

  absl::Status Compute(const ProjectionOp& operation, Preemption& call) {
    return Multiply(operation.bound, operation.rows, call);
  }

  absl::Status Compute(const AttentionOp& operation, Preemption& call) {
    return StoreAndAttend(*operation.problem, operation.tensors, operation.passes, call);
  }

  absl::Status Compute(const GatheredAttentionOp& operation, Preemption& call) {
    auto [problem, tensors, passes] = operation.attention;
    const TensorBytes bytes = BytesOf(*problem, std::ssize(tensors.slots));
    ATTND_ASSIGN(const std::unique_ptr<Buffer> buffer,
                 workspace_.Borrow(DenseTensors::BytesFor(bytes)));
    const DenseTensors dense = DenseTensors::In(buffer->data(), bytes);
    dense.LendTo(*problem, tensors);
    const auto copy = [](void* to, const void* from, int64_t size) { std::memcpy(to, from, size); };
    dense.ForEachInput(operation.callers, copy);
    ATTND_TRY(StoreAndAttend(*problem, tensors, passes, call));
    // Rows that a stopped operation has not written hold what another call left there.
    if (!call.control().stop.stop_requested()) dense.ForEachOutput(operation.callers, copy);
    return absl::OkStatus();
  }

  absl::Status Compute(const SelectOp& operation, Preemption& call) {
    ATTND_TRY(StoreAndAttend(*operation.problem, operation.tensors, {}, call));
    SelectRun run(operation, pool_.size(), call.control().stop, workspace_);
    return Share([&](Worker& worker) { run.Work(index_kernels_, worker); },
                 SecondsOf(*operation.problem, run.plan), run.plan.size(), call);
  }

  // After a stop request, each stage returns at once.
  absl::Status Compute(const FusedLayerOp& operation, Preemption& call) {
    const FusedLayer& layer = operation.layer;
    const Problem& problem = *operation.attention.problem;
    Tensors tensors = operation.attention.tensors;
    const int32_t tokens = layer.qkv.projection.tokens;
    const TensorBytes bytes = BytesOf(problem, tokens);
    const int64_t head_bytes = bytes.q + bytes.k + bytes.v;
    ATTND_ASSIGN(const std::unique_ptr<Buffer> buffer,
                 workspace_.Borrow(head_bytes + std::max(head_bytes, bytes.out)));
    char* const q = static_cast<char*>(buffer->data());
    const SplitHeads heads{.q = q, .k = q + bytes.q, .v = q + bytes.q + bytes.k};
    // The projected heads are split by the time that attention writes its outputs over them.
    void* const joined = tensors.out = q + head_bytes;
    tensors.q = heads.q;
    tensors.k = heads.k;
    tensors.v = heads.v;

    ATTND_TRY(Multiply(layer.qkv, RowsInto(joined, layer.qkv.projection, layer.rows), call));
    const double seconds = kHeadElementSeconds * tokens * layer.qkv.projection.outputs;
    ATTND_TRY(ShareTokens(tokens, seconds, call, [&](int64_t token) {
      MakeHeads(micro_, problem, layer, token, joined, heads);
    }));
    ATTND_TRY(StoreAndAttend(problem, tensors, operation.attention.passes, call));
    return Multiply(layer.out, RowsFrom(joined, layer.out.projection, layer.rows), call);
  }

  absl::Status Compute(const LatentLayerOp& operation, Preemption& call) {
    const LatentLayer& layer = operation.layer;
    const Problem& problem = *operation.attention.problem;
    ATTND_ASSIGN(const std::unique_ptr<Buffer> buffer,
                 workspace_.Borrow(LatentSizes::Of(layer).StageBytes(problem)));
    const LatentStages stages(problem, layer, buffer->data());
    Tensors tensors = operation.attention.tensors;
    stages.LendTo(tensors);

    ATTND_TRY(Multiply(layer.down, RowsInto(stages.down, layer.down.projection, layer.rows), call));
    if (layer.q_up) {
      ATTND_TRY(ShareParts(stages.query_latent, {}, call));
      const TokenRows rows{stages.normed_query(), stages.query, layer.down.projection.tokens};
      ATTND_TRY(Multiply(*layer.q_up, {&rows, 1}, call));
    }
    ATTND_TRY(ShareParts(stages.key_and_rotary, layer.positions, call));
    ATTND_TRY(MultiplyHeads(stages.absorb, problem.batch_invariant, call));
    ATTND_TRY(StoreAndAttend(problem, tensors, operation.attention.passes, call));
    ATTND_TRY(MultiplyHeads(stages.expand, problem.batch_invariant, call));
    return Multiply(layer.out, RowsFrom(stages.expand.y.data, layer.out.projection, layer.rows),
                    call);
  }

  absl::Status ShareParts(const HeadParts& all, std::span<const int32_t> positions,
                          Preemption& call) {
    double seconds = 0;
    for (const HeadPart& part : all.parts) {
      seconds += kHeadElementSeconds * all.tokens * part.heads * part.width;
    }
    return ShareTokens(all.tokens, seconds, call,
                       [&](int64_t token) { MakeParts(micro_, all, positions, token); });
  }

  absl::Status MultiplyHeads(const HeadProduct& product, bool batch_invariant, Preemption& call) {
    HeadProductRun run(micro_, product, batch_invariant, call.control().stop);
    const double weights = static_cast<double>(product.heads) * product.inputs * product.outputs;
    const double seconds = weights * std::max(2.0 * product.tokens / rates_.flops_per_second,
                                              SizeOf(product.dtype) / rates_.bytes_per_second);
    return Share([&](Worker& worker) { run.Work(worker); }, seconds, run.items(), call);
  }

  absl::Status StoreAndAttend(const Problem& problem, const Tensors& tensors,
                              std::span<const Pass> passes, Preemption& call) {
    if (problem.lists) ATTND_TRY(CheckIndices(problem, *problem.lists, tensors, call));
    if (!tensors.slots.empty()) ATTND_TRY(Store(problem, tensors, call));
    return passes.empty() ? absl::OkStatus() : Attend(problem, tensors, passes, call);
  }

  // It comes before the store, so a refused call changes nothing. The error is the first row's.
  absl::Status CheckIndices(const Problem& problem, KeyLists lists, const Tensors& tensors,
                            Preemption& call) {
    std::mutex mutex;
    std::pair<int64_t, absl::Status> first(problem.query_rows(), absl::OkStatus());
    const double entries = static_cast<double>(BytesOf(problem).indices) / sizeof(int32_t);
    ATTND_TRY(ShareTokens(problem.query_rows(), entries * kEntrySeconds, call, [&](int64_t row) {
      absl::Status checked = CheckLists(problem, lists, tensors, row);
      if (checked.ok()) return;
      const std::scoped_lock lock(mutex);
      if (row < first.first) first = {row, std::move(checked)};
    }));
    return first.second;
  }

  absl::Status Store(const Problem& problem, const Tensors& tensors, Preemption& call) {
    const int64_t tokens = std::ssize(tensors.slots);
    const TensorBytes bytes = BytesOf(problem, tokens);
    // Each byte is read, and its target is fetched and written.
    const double seconds = 3.0 * static_cast<double>(bytes.k + bytes.v) / rates_.bytes_per_second;
    return ShareTokens(tokens, seconds, call,
                       [&](int64_t token) { StoreToken(micro_, problem, tensors, token); });
  }

  // A worker that finds no more items in one pass goes on to the next without waiting.
  absl::Status Attend(const Problem& problem, const Tensors& tensors, std::span<const Pass> passes,
                      Preemption& call) {
    std::list<PassRun> runs;
    double seconds = 0;
    int64_t items = 0;
    for (const Pass& pass : passes) {
      runs.emplace_back(problem, tensors, *pass.plan, call.control().stop, workspace_).state =
          static_cast<const CpuKernel*>(pass.kernel)->Prepare(problem, *pass.plan, workspace_);
      seconds += SecondsOf(problem, *pass.plan);
      items += pass.plan->size();
    }
    const auto task = [&](Worker& worker) {
      const Pass* pass = passes.data();
      for (PassRun& run : runs) {
        if (!call.paused()) static_cast<const CpuKernel*>(pass++->kernel)->Work(run, worker);
      }
    };
    return Share(task, seconds, items, call);
  }

  // On one core. It stops counting once the plan is worth every worker.
  double SecondsOf(const Problem& problem, const Plan& plan) const {
    const double elements = problem.key_dim + problem.value_dim;
    const double per_key = elements * SizeOf(problem.kv_dtype()) / rates_.bytes_per_second;
    const double per_pair = 2 * elements / rates_.flops_per_second;
    double seconds = 0;
    for (const std::vector<WorkItem>& items : plan.domains) {
      for (const WorkItem& item : items) {
        seconds += (item.keys.size() + kRowKeys) * std::max(per_key, item.rows() * per_pair);
        if (seconds > (pool_.size() + 1) * kWakeSeconds) return seconds;
      }
    }
    return seconds;
  }

  const MicroKernels micro_;
  const IndexKernels index_kernels_;
  const CoreRates rates_;
  const HomeMemory memory_;
  Workspace workspace_;
  Counters counters_;
  ThreadPool pool_;
};

}  // namespace

std::shared_ptr<Device> MakeDevice(const Host& host, const MicroKernels& micro,
                                   std::span<const DotKernels> dots, const BackendOptions& options,
                                   std::vector<std::string>& warnings) {
  auto device = std::make_shared<CpuDevice>(host, micro, dots, options);
  if (const absl::Status& refusal = device->memory().refusal(); !refusal.ok()) {
    warnings.emplace_back(refusal.message());
  }
  return device;
}

}  // namespace attnd::cpu
