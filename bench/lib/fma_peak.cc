// Keeps a CPU's f32 multiply-add units as busy as they can be, for bridge.py.
#include <atomic>
#include <cstdint>

#include "kernels/base/host_device.h"
#include "kernels/cpu/host/host.h"
#include "kernels/cpu/host/thread_pool.h"

namespace attnd::bench {
namespace {

constexpr int kChains = 12;  // More than two units' latency.
constexpr int kRounds = 1 << 14;

// Returns the FLOPs that it did.
template <typename Floats>
ATTND_SHARED int64_t MultiplyAndAdd() {
  Floats chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = Floats{} + static_cast<float>(i);
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Floats& chain : chains) chain = chain * -0.999F + 0.7F;
  }
  [[maybe_unused]] volatile Floats kept;
#pragma GCC unroll 12
  for (const Floats& chain : chains) kept = chain;
  return int64_t{2} * kRounds * kChains * (sizeof(Floats) / sizeof(float));
}

#ifdef __x86_64__
[[gnu::target("avx512f")]] int64_t OnAvx512() {
  return MultiplyAndAdd<float __attribute__((vector_size(64)))>();
}

[[gnu::target("avx2,fma")]] int64_t OnAvx2() {
  return MultiplyAndAdd<float __attribute__((vector_size(32)))>();
}
#endif

// 0 on a processor that this file has no loop for.
int64_t OnWidest() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return OnAvx512();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return OnAvx2();
#endif
  return 0;
}

}  // namespace

// Its threads are seated as a device's are. Null on failure.
extern "C" cpu::ThreadPool* attnd_bench_fma_open(int threads) {
  const absl::StatusOr<cpu::Host> host = cpu::DescribeHost(threads, std::nullopt);
  return host.ok() && OnWidest() > 0 ? new cpu::ThreadPool(host->slots) : nullptr;
}

// Does at least `flops`, which the threads share as they go.
extern "C" bool attnd_bench_fma_run(cpu::ThreadPool* pool, int64_t flops) {
  const int64_t piece = OnWidest();
  std::atomic<int64_t> left = flops - piece;
  const auto task = [&](cpu::Worker& /*worker*/) {
    while (left.fetch_sub(piece) > 0) OnWidest();
  };
  return pool->Run(task, pool->size(), false).ok();
}

}  // namespace attnd::bench
