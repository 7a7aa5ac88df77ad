// Runs attnd's scheduler and kernels on another library's tensors, for prefill.py. A peer can then
// be timed in the same process, on the same memory, turn by turn.
#include <cmath>
#include <string>

#include "server/engine/devices.h"
#include "server/engine/plan_cache.h"

namespace attnd::bench {

// Mirrored by Request in bridge.py. Tensors are [batch, seq, heads, dim] on the device.
struct Request {
  int32_t batch, seq, heads, kv_heads, dim, causal, dtype, mapping;
  const char* kernel;  // Empty for the fastest.
  const void *q, *k, *v;
  void* out;
  float* lse;
};

struct Device {
  explicit Device(Backend opened) : backend(std::move(opened)), plans(backend.device.topology) {}

  Backend backend;
  engine::PlanCache plans;
  std::string kernel;  // The last one that ran.
};

namespace {

std::string last_error;

absl::Status Attend(Device& device, const Request& request) {
  Problem problem{.dtype = static_cast<DType>(request.dtype),
                  .q_heads = request.heads,
                  .kv_heads = request.kv_heads,
                  .key_dim = request.dim,
                  .value_dim = request.dim,
                  .rules = {.causal = request.causal != 0},
                  .scale = static_cast<float>(1 / std::sqrt(request.dim))};
  for (int i = 0; i < request.batch; ++i) problem.Append(request.seq, request.seq);
  const Tensors tensors{.q = request.q,
                        .k = request.k,
                        .v = request.v,
                        .out = request.out,
                        .lse = request.lse,
                        .memory = Memory::kDevice};
  for (const auto& kernel : device.backend.kernels) {
    if (!kernel->Supports(problem) || (*request.kernel != 0 && kernel->name() != request.kernel)) {
      continue;
    }
    device.kernel = kernel->name();
    const auto planned = device.plans.Get(problem, kernel->TilingFor(problem),
                                          static_cast<scheduler::Mapping>(request.mapping));
    const Pass pass{kernel.get(), &planned->plan};
    return device.backend.runtime->Run(problem, tensors, {&pass, 1}, {}).status();
  }
  return absl::NotFoundError("no such kernel takes this shape");
}

}  // namespace

// On failure the next two return null, and attnd_bench_error says why.
extern "C" Device* attnd_bench_open(const char* name, int threads) {
  auto backends = engine::OpenDevices({name}, {.cpu_threads = threads});
  if (backends.ok()) return new Device(std::move(backends->front()));
  last_error = backends.status().ToString();
  return nullptr;
}

// Blocks until the result is complete, and returns the kernel's name.
extern "C" const char* attnd_bench_attend(Device* device, const Request* request) {
  const absl::Status status = Attend(*device, *request);
  if (status.ok()) return device->kernel.c_str();
  last_error = status.ToString();
  return nullptr;
}

extern "C" const char* attnd_bench_error() { return last_error.c_str(); }

}  // namespace attnd::bench
