#include "server/engine/planning/route.h"

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"

namespace attnd::engine {

std::optional<scheduler::Phase> Route::Runs(size_t pass) const {
  if (kernels[pass] == nullptr) return std::nullopt;
  const bool one_pass = kernels.front() != nullptr && kernels.back() != nullptr &&
                        tuned.front() == nullptr &&
                        (crossover.mixes || kernels.front() == kernels.back());
  if (!one_pass) return PhaseOf(pass);
  return pass == 0 ? std::nullopt : std::optional(scheduler::Phase::All());
}

bool Route::AgreesWith(const Route& other) const {
  const auto agree = [](auto* a, auto* b) { return a == nullptr || b == nullptr || a == b; };
  return mapping == other.mapping && crossover.queries == other.crossover.queries &&
         std::ranges::equal(kernels, other.kernels, agree);
}

// It has no tuned settings, since those were found for one call's shape.
Route Route::UnitedWith(const Route& other) const {
  Route united{.kernels = kernels,
               .mapping = mapping,
               .crossover = {crossover.queries, crossover.mixes && other.crossover.mixes}};
  for (size_t pass = 0; pass < kPasses; ++pass) {
    if (other.kernels[pass] != nullptr) united.kernels[pass] = other.kernels[pass];
  }
  return united;
}

Crossover CrossoverAmong(std::span<const CheckedKernel> kernels, const Problem& problem) {
  const auto prefills = std::ranges::find_if(kernels, [&](const CheckedKernel& checked) {
    return Suits(checked, scheduler::Phase::Prefill()) && Fits(checked, problem);
  });
  return prefills == kernels.end() ? Crossover() : prefills->kernel->CrossoverFor(problem);
}

absl::StatusOr<int64_t> CheckPlanSize(const Problem& problem, const Tiling& tiling,
                                      scheduler::Phase phase) {
  const int64_t items = scheduler::CountItems(problem, tiling, phase);
  if (items <= scheduler::kMaxItems) return items;
  return Exhausted("the batch makes ", items, " work items, but a plan holds at most ",
                   scheduler::kMaxItems, ": use a smaller batch");
}

absl::StatusOr<int64_t> CheckPlanSizes(const Problem& problem, const Route& route) {
  int64_t total = 0;
  for (size_t pass = 0; pass < kPasses; ++pass) {
    const std::optional<scheduler::Phase> phase = route.Runs(pass);
    if (!phase) continue;
    ATTND_ASSIGN(const int64_t items,
                 CheckPlanSize(problem, route.TilingFor(problem, pass), *phase));
    total += items;
  }
  return total;
}

}  // namespace attnd::engine
