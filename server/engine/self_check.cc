#include "server/engine/self_check.h"

#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "kernels/api/status_macros.h"
#include "kernels/reference/sample.h"
#include "server/scheduler/scheduler.h"

namespace attnd::engine {
namespace {

constexpr int kQueryStep = 7;

// Ragged and grouped, with several tiles each way and a tail in both.
Problem CheckProblem(DType dtype, int32_t dim, bool modified) {
  Problem problem{.dtype = dtype, .q_heads = 2, .kv_heads = 1, .key_dim = dim, .value_dim = dim};
  problem.rules.causal = true;
  problem.scale = 0.125F;
  problem.sinks = {0.5F, -1};
  if (modified) {
    problem.softcap = 5;
    problem.alibi_slopes = {0.01F, 0.1F};
  }
  problem.Append(200, 270);
  problem.Append(9, 5);
  reference::AddMask(problem, 3);
  return problem;
}

absl::Status Check(const Backend& backend, const Kernel& kernel, const std::stop_token& stop) {
  bool checked = false;
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (const auto& [dim, modified] : {std::pair{64, false}, {128, false}, {37, true}}) {
      const Problem problem = CheckProblem(dtype, dim, modified);
      if (!kernel.Supports(problem)) continue;
      reference::Sample sample(problem, dim);
      const Plan plan = scheduler::MakePlan(problem, backend.device.topology,
                                            kernel.TilingFor(problem), scheduler::Mapping::kAuto);
      const Pass pass{&kernel, &plan};
      ATTND_TRY(backend.runtime->Run(problem, sample.PrepareRun(), {&pass, 1}, {stop}).status());
      ATTND_TRY(reference::Compare(sample, kQueryStep));
      checked = true;
    }
  }
  return checked ? absl::OkStatus()
                 : absl::InternalError("it supports none of the check's problems");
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
