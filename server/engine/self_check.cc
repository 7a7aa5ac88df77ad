#include "server/engine/self_check.h"

#include <algorithm>
#include <array>
#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "kernels/api/status_macros.h"
#include "kernels/reference/run.h"
#include "server/scheduler/key_parts.h"
#include "server/scheduler/scheduler.h"

namespace attnd::engine {
namespace {

constexpr int kQueryStep = 7;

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

// With `cut`, the keys come in parts if the kernel can merge them. batch_invariant makes sure of
// that on a device of any size.
Problem Decode(Problem problem, const Kernel& kernel, bool cut) {
  problem.batch_invariant = cut;
  const Tiling tiling = kernel.TilingFor(problem);
  int32_t keys = 150;
  while (cut && tiling.split_keys > 0 && scheduler::MostPartsAlone(keys, tiling) < 2) keys += 150;
  problem.Append(1, keys);
  problem.Append(3, 21);
  reference::AddMask(problem, 3);
  return problem;
}

// Each type meets each head size contiguous, and each kind of page once.
std::vector<Problem> ProblemsFor(const Kernel& kernel) {
  constexpr std::array kTypes = {DType::kF32, DType::kF16, DType::kBF16};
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
  for (Problem& problem : problems) problem.precision = kernel.precision();
  std::erase_if(problems, [&](const Problem& problem) { return !kernel.Supports(problem); });
  return problems;
}

absl::Status Check(const Backend& backend, const Kernel& kernel, const std::stop_token& stop) {
  const std::vector<Problem> problems = ProblemsFor(kernel);
  if (problems.empty()) return absl::InternalError("it supports none of the check's problems");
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

}  // namespace

absl::Status CheckKernel(const std::shared_ptr<const Backend>& backend, const Kernel& kernel,
                         Seconds limit) {
  std::promise<absl::Status> promise;
  std::future<absl::Status> result = promise.get_future();
  std::jthread check(
      [backend, &kernel, promise = std::move(promise)](const std::stop_token& stop) mutable {
        promise.set_value(Check(*backend, kernel, stop));
      });
  if (result.wait_for(limit) == std::future_status::ready) return result.get();
  check.request_stop();
  check.detach();
  return absl::DeadlineExceededError(absl::StrCat("no result within ", limit.count(), " s"));
}

}  // namespace attnd::engine
