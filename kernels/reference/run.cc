#include "kernels/reference/run.h"

#include "kernels/api/status_macros.h"

namespace attnd::reference {

absl::Status RunOn(Device& device, Sample& sample, std::span<const Pass> passes,
                   const RunControl& control) {
  const Problem& problem = sample.problem;
  Tensors tensors = sample.PrepareRun();
  std::vector<std::unique_ptr<Buffer>> buffers;
  const auto upload = [&](const std::vector<uint8_t>& bytes, void*& data) -> absl::Status {
    ATTND_ASSIGN(buffers.emplace_back(), device.Allocate(std::ssize(bytes)));
    data = buffers.back()->data();
    return device.Scatter({&data, 1}, bytes.data(), std::ssize(bytes));
  };
  std::vector<CacheLayer> caches;
  for (const CacheBytes& bytes : sample.pages.before) {
    CacheLayer& cache = caches.emplace_back();
    ATTND_TRY(upload(bytes.k, cache.k));
    cache.v = cache.k;
    if (!problem.v_in_k) ATTND_TRY(upload(bytes.v, cache.v));
  }
  tensors.caches = caches;
  ATTND_TRY(device.Run(problem, tensors, passes, control).status());

  for (size_t i = 0; i < caches.size(); ++i) {
    CacheBytes held = sample.pages.before[i];
    ATTND_TRY(device.Gather(held.k.data(), {&caches[i].k, 1}, std::ssize(held.k)));
    if (!problem.v_in_k) {
      ATTND_TRY(device.Gather(held.v.data(), {&caches[i].v, 1}, std::ssize(held.v)));
    }
    ATTND_TRY(CompareCache(problem.kv_dtype(), held, sample.pages.after[i]));
  }
  return absl::OkStatus();
}

}  // namespace attnd::reference
