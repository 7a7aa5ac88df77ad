#include "server/engine/devices/self_check.h"

#include <algorithm>
#include <array>
#include <functional>
#include <future>
#include <iterator>
#include <thread>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/reference/layer.h"
#include "kernels/reference/run.h"
#include "server/scheduler/attention/scheduler.h"
#include "server/scheduler/attention/split_k.h"
#include "server/scheduler/projection/projection_plan.h"

namespace attnd::engine {
namespace {

constexpr int kQueryStep = 7;
constexpr std::array kTypes = {DType::kF32, DType::kF16, DType::kBF16};

Problem Options(DType dtype, int32_t dim, bool modified) {
  Problem problem{.dtype = dtype, .q_heads = 2, .kv_heads = 1, .key_dim = dim, .value_dim = dim};
  problem.rules.causal = true;
  problem.scale = 0.125F;
  problem.sinks = {0.5F, -1};
  if (modified) {
    problem.softcap = 5;
    problem.alibi_slopes = {0.01F, 0.1F};
  }
  return problem;
}

// Ragged and grouped, with several tiles each way and a tail in both.
Problem Prefill(Problem problem) {
  problem.Append(200, 270);
  problem.Append(9, 5);
  reference::AddMask(problem, 3);
  return problem;
}

// With `cut`, the kernel uses split-K if it can. batch_invariant forces the splits on a device of
// any size.
Problem Decode(Problem problem, const Kernel& kernel, bool cut) {
  problem.batch_invariant = cut;
  const Tiling tiling = kernel.TilingFor(problem);
  int32_t keys = 150;
  while (cut && tiling.split_keys > 0 &&
         scheduler::MostInvariantSplits(problem, 1, keys, tiling) < 2)
    keys += 150;
  problem.Append(1, keys);
  problem.Append(3, 21);
  reference::AddMask(problem, 3);
  return problem;
}

Problem Latent() {
  Problem problem = Options(DType::kBF16, 576, false);
  problem.value_dim = MlaRecord::kLatent;
  problem.v_in_k = true;
  return problem;
}

// Each of the options that a kernel takes only if it says so. They are short, to keep the start
// quick.
std::vector<Problem> ProblemsWithExtras(const Kernel& kernel) {
  const auto with_sequences = [&](Problem problem, int32_t keys) {
    problem.precision = kernel.precision();
    problem.Append(kernel.for_decode() ? 2 : 7, keys);
    problem.Append(1, 5);
    return problem;
  };
  const auto paged = [&](Problem problem, std::optional<DType> type, Scaling scaling) {
    reference::UsePages(problem, 16, type, scaling);
    return problem;
  };
  const Problem plain = with_sequences(Options(DType::kBF16, 128, false), 70);
  const Problem latent = with_sequences(Latent(), 35);
  std::vector<Problem> problems = {paged(plain, DType::kFp8, Scaling::kByToken),
                                   paged(plain, DType::kInt8, Scaling::kByToken),
                                   paged(latent, DType::kFp8, Scaling::kByToken),
                                   paged(latent, DType::kFp8, Scaling::kMlaRecord)};
  problems.emplace_back(problems.back()).lists = KeyLists{20};
  problems.emplace_back(paged(latent, {}, Scaling::kFixed)).lists = KeyLists{20};
  problems.emplace_back(paged(plain, {}, Scaling::kFixed)).lists = KeyLists{3, 16};
  for (const DType dtype : {DType::kF32, DType::kF16}) {
    Problem& problem =
        problems.emplace_back(with_sequences(Options(dtype, 64, dtype == DType::kF32), 70));
    reference::AddBias(problem, dtype);
    if (dtype == DType::kF32) problem.lists = KeyLists{40};
  }
  // A kernel for one family of models may take only what they use.
  for (Problem& problem : problems) {
    if (kernel.Supports(problem)) continue;
    problem.sinks.clear();
    problem.softcap.reset();
    problem.alibi_slopes.clear();
    if (!kernel.Supports(problem) && problem.v_in_k) problem.q_heads = 64;
  }
  return problems;
}

// Runs each type with each head size on contiguous K/V, and with each kind of page once.
std::vector<Problem> ProblemsFor(const Kernel& kernel) {
  constexpr std::array kDims = {64, 128, 37};
  constexpr std::array<std::optional<DType>, 3> kCaches = {DType::kInt8, std::nullopt, DType::kFp8};
  std::vector<Problem> problems;
  for (size_t type = 0; type < kTypes.size(); ++type) {
    for (size_t dim = 0; dim < kDims.size(); ++dim) {
      Problem problem = Options(kTypes[type], kDims[dim], kDims[dim] == 37);
      if (!kernel.for_decode() || dim == type) problems.push_back(Prefill(problem));
      reference::UsePages(problem, 16, kCaches[(type + dim + 1) % kCaches.size()]);
      if (kernel.Supports(problem)) problems.push_back(Decode(problem, kernel, dim == type));
    }
  }
  // GPU kernels have other code for large heads. The reference is slow there, so they are short.
  for (const auto& [key_dim, value_dim] : {std::pair{192, 128}, {256, 256}, {512, 512}}) {
    Problem& problem = problems.emplace_back(Options(DType::kBF16, key_dim, false));
    problem.value_dim = value_dim;
    problem.Append(40, 170);
  }
  if (kernel.Supports(Latent())) problems.push_back(Decode(Latent(), kernel, false));
  for (Problem& problem : problems) problem.precision = kernel.precision();
  const auto unsupported = [&](const Problem& problem) { return !kernel.Supports(problem); };
  // A vendor's library may take neither sinks nor masks.
  if (std::ranges::all_of(problems, unsupported)) {
    for (const DType type : kTypes) {
      Problem& problem = problems.emplace_back(Options(type, 128, false));
      problem.sinks.clear();
      problem.Append(200, 270);
      problem.Append(9, 9);
    }
  }
  std::ranges::move(ProblemsWithExtras(kernel), std::back_inserter(problems));
  std::erase_if(problems, unsupported);
  return problems;
}

absl::Status NothingToCheck() {
  return absl::InternalError("it supports none of the check's problems");
}

absl::Status Check(const Backend& backend, const Kernel& kernel, const std::stop_token& stop) {
  const std::vector<Problem> problems = ProblemsFor(kernel);
  if (problems.empty()) return NothingToCheck();
  for (const Problem& problem : problems) {
    reference::Sample sample(problem, problem.key_dim);
    sample.appended = 3;
    const Plan plan = scheduler::MakePlan(problem, backend.device.topology,
                                          kernel.TilingFor(problem), scheduler::Mapping::kAuto);
    const Pass pass{&kernel, &plan};
    ATTND_TRY(reference::RunOn(*backend.runtime, sample, {&pass, 1}, {stop}));
    ATTND_TRY(reference::Compare(sample, kQueryStep));
  }
  return absl::OkStatus();
}

// One token, a few and many, with tails in every size.
std::vector<Projection> ProblemsFor(const ProjectionKernel& kernel) {
  std::vector<Projection> projections;
  for (const DType dtype : kTypes) {
    for (const auto [tokens, inputs, outputs] :
         {std::array{1, 264, 136}, {5, 37, 19}, {20, 136, 72}, {130, 72, 40}}) {
      const Projection projection{dtype, tokens, inputs, outputs, false, kernel.precision()};
      if (kernel.Supports(projection)) projections.push_back(projection);
    }
  }
  return projections;
}

absl::Status Check(const Backend& backend, const ProjectionKernel& kernel,
                   const std::stop_token& stop) {
  const std::vector<Projection> projections = ProblemsFor(kernel);
  if (projections.empty()) return NothingToCheck();
  for (const Projection& projection : projections) {
    reference::ProjectionSample sample(projection, projection.inputs, projection.tokens != 20);
    const std::vector<double> expected = sample.Expected();
    ATTND_ASSIGN(const std::unique_ptr<Weight> weight, sample.linear.PackOn(*backend.runtime));
    for (const TileShape& shape : kernel.ShapesFor(projection)) {
      const ProjectionPlan plan =
          scheduler::PlanProjection(projection, backend.device.topology, {&shape, 1});
      const TokenRows rows = sample.PrepareRun();
      ATTND_TRY(RunAndWait(*backend.runtime,
                           ProjectionOp{{projection, &kernel, &plan, weight.get()}, {&rows, 1}},
                           {stop})
                    .status());
      ATTND_TRY(reference::Compare(sample, expected));
    }
  }
  return absl::OkStatus();
}

template <typename Kind, typename Work>
absl::StatusOr<const Kind*> FirstFor(const std::vector<const Kind*>& kernels, const Work& work) {
  const auto found = std::ranges::find_if(kernels, [&](const Kind* kernel) {
    return kernel->precision() == Precision::kExact && kernel->Supports(work);
  });
  if (found == kernels.end()) return NothingToCheck();
  return *found;
}

// A plain layer, and MLA with few tokens. Many tokens take other kernels, and run in one type.
std::vector<reference::LayerSample> LayerSamples(DType dtype) {
  Problem problem = Options(dtype, 32, false);
  reference::UsePages(problem, 16);
  problem.Append(3, 21);
  problem.Append(1, 40);
  reference::LayerOptions options{.hidden = 40,
                                  .bias = true,
                                  .q_norm = true,
                                  .k_norm = true,
                                  .rotary_dim = 24,
                                  .interleaved = dtype == DType::kF16};
  std::vector<reference::LayerSample> samples;
  samples.emplace_back(problem, options, 1);
  problem.key_dim += options.rotary_dim;
  problem.v_in_k = true;
  options.latent = {.query_latent = 16, .plain_dim = 32, .output_dim = 24};
  samples.emplace_back(problem, options, 1);
  if (dtype != DType::kBF16) return samples;
  problem.Append(66, 66);
  samples.emplace_back(problem, options, 1);
  return samples;
}

absl::Status CheckLayer(const Backend& backend, const std::vector<const Kernel*>& attention,
                        const std::vector<const ProjectionKernel*>& projection,
                        reference::LayerSample& sample, const std::stop_token& stop) {
  const Topology& topology = backend.device.topology;
  ATTND_ASSIGN(const Kernel* const kernel, FirstFor(attention, sample.problem));
  const Plan plan = scheduler::MakePlan(sample.problem, topology, kernel->TilingFor(sample.problem),
                                        scheduler::Mapping::kAuto);
  const Pass pass{kernel, &plan};
  const auto prepare = [&](const Projection& each, ProjectionPlan& tiles,
                           BoundProjection& bound) -> absl::Status {
    ATTND_ASSIGN(bound.kernel, FirstFor(projection, each));
    tiles = scheduler::PlanProjection(each, topology, bound.kernel->ShapesFor(each));
    bound.plan = &tiles;
    return absl::OkStatus();
  };
  reference::LayerRun layer{};
  std::array<ProjectionPlan, 3> plans;
  ATTND_TRY(prepare(sample.qkv_projection, plans[0], layer.qkv));
  ATTND_TRY(prepare(sample.out_projection, plans[1], layer.out));
  if (const auto& q_up = sample.latent.q_projection)
    ATTND_TRY(prepare(*q_up, plans[2], layer.q_up));
  ATTND_TRY(reference::RunOn(*backend.runtime, sample, {&pass, 1}, layer, {stop}));
  return reference::Compare(sample);
}

// The indexers of DeepSeek and MiniMax, and sizes that no tuned kernel takes.
absl::Status CheckSelectors(const Backend& backend, const std::stop_token& stop) {
  struct Case {
    DType dtype;
    std::optional<DType> quantized;
    int32_t heads;
    int32_t dim;
    Selector selector;
  };
  for (const Case& each :
       {Case{DType::kBF16, DType::kFp8, 32, 128, {20}}, Case{DType::kBF16, {}, 4, 128, {3, 16, 1}},
        Case{DType::kF32, {}, 3, 37, {20}}}) {
    Problem problem{.dtype = each.dtype,
                    .q_heads = each.heads,
                    .key_dim = each.dim,
                    .value_dim = each.dim,
                    .v_in_k = true,
                    .rules = {.causal = true},
                    .scale = 0.125F};
    reference::UsePages(problem, 16, each.quantized, Scaling::kByToken);
    problem.Append(1, 150);
    problem.Append(9, 25);
    reference::SelectSample sample(problem, each.selector, each.dim);
    sample.keys.appended = 3;
    ATTND_TRY(reference::RunOn(*backend.runtime, sample, {stop}));
    ATTND_TRY(reference::Compare(sample, kQueryStep));
  }
  return absl::OkStatus();
}

// `check` owns all that it uses.
absl::Status Within(Seconds limit, std::function<absl::Status(const std::stop_token&)> check) {
  std::promise<absl::Status> promise;
  std::future<absl::Status> result = promise.get_future();
  std::jthread thread([check = std::move(check), promise = std::move(promise)](
                          const std::stop_token& stop) mutable { promise.set_value(check(stop)); });
  if (result.wait_for(limit) == std::future_status::ready) return result.get();
  thread.request_stop();
  thread.detach();
  return absl::DeadlineExceededError(absl::StrCat("no result within ", limit.count(), " s"));
}

}  // namespace

absl::Status CheckKernel(const std::shared_ptr<const Backend>& backend, const Kernel& kernel,
                         Seconds limit) {
  return Within(limit, [backend, &kernel](auto& stop) { return Check(*backend, kernel, stop); });
}

absl::Status CheckKernel(const std::shared_ptr<const Backend>& backend,
                         const ProjectionKernel& kernel, Seconds limit) {
  return Within(limit, [backend, &kernel](auto& stop) { return Check(*backend, kernel, stop); });
}

absl::Status CheckFusedLayer(const std::shared_ptr<const Backend>& backend,
                             std::vector<const Kernel*> attention,
                             std::vector<const ProjectionKernel*> projection, Seconds limit) {
  return Within(limit,
                [backend, attention = std::move(attention),
                 projection = std::move(projection)](auto& stop) -> absl::Status {
                  for (const DType dtype : kTypes) {
                    for (reference::LayerSample& sample : LayerSamples(dtype)) {
                      ATTND_TRY(CheckLayer(*backend, attention, projection, sample, stop));
                    }
                  }
                  return absl::OkStatus();
                });
}

absl::Status CheckSelect(const std::shared_ptr<const Backend>& backend, Seconds limit) {
  return Within(limit, [backend](auto& stop) { return CheckSelectors(*backend, stop); });
}

}  // namespace attnd::engine
