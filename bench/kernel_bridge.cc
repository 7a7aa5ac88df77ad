// Runs attnd's scheduler and kernels on another library's tensors, for bridge.py. A peer can then
// be timed in the same process, on the same memory, turn by turn.
#include <cmath>
#include <string>

#include "server/engine/devices.h"
#include "server/scheduler/scheduler.h"
#include "server/scheduler/shared_keys.h"

namespace attnd::bench {

// Mirrored by Request in bridge.py. The tensors are on the device, and the rest on the host.
struct Request {
  int32_t batch, queries, heads, kv_heads, key_dim, value_dim, v_in_k, causal;
  int32_t dtype, kv_dtype, precision, page_size, mapping;
  int32_t window_left;   // -1 for none.
  float softcap;         // 0 for none.
  float sink;            // For every head. NaN for none.
  const char* kernel;    // Empty for the server's choice.
  const int32_t* keys;   // Of each sequence.
  const int32_t* pages;  // Each sequence's in turn.
  void *q, *k, *v, *out;
  float* lse;
};

// A planned call.
struct Job {
  const Backend* backend = nullptr;
  const Kernel* kernel = nullptr;
  std::string name;
  Problem problem;
  CacheLayer cache;
  Tensors tensors;
  Plan plan;
};

namespace {

std::string last_error;

void Describe(const Request& request, Job& job) {
  Problem& problem = job.problem;
  problem = {.dtype = static_cast<DType>(request.dtype),
             .q_heads = request.heads,
             .kv_heads = request.kv_heads,
             .key_dim = request.key_dim,
             .value_dim = request.value_dim,
             .v_in_k = request.v_in_k != 0,
             .rules = {.causal = request.causal != 0},
             .scale = static_cast<float>(1 / std::sqrt(request.key_dim)),
             .precision = static_cast<Precision>(request.precision),
             .page_size = request.page_size};
  if (request.window_left >= 0) problem.rules.window_left = request.window_left;
  if (request.softcap > 0) problem.softcap = request.softcap;
  if (!std::isnan(request.sink)) problem.sinks.assign(request.heads, request.sink);
  if (request.kv_dtype != request.dtype) {
    problem.quantized = static_cast<DType>(request.kv_dtype);
    problem.key_scales = problem.value_scales = std::vector<float>(request.kv_heads, 1);
  }
  int32_t pages = 0;
  for (int i = 0; i < request.batch; ++i) {
    problem.Append(request.queries, request.keys[i]).first_page = pages;
    if (problem.paged()) pages += CeilDiv(request.keys[i], request.page_size);
  }
  job.tensors = {.q = request.q, .out = request.out, .lse = request.lse, .memory = Memory::kDevice};
  if (problem.paged()) {
    job.cache = {request.k, request.v};
    job.tensors.caches = {&job.cache, 1};
    job.tensors.pages =
        std::make_shared<std::vector<int32_t>>(request.pages, request.pages + pages);
    problem.shared = scheduler::FindSharedKeys(problem, *job.tensors.pages);
  } else {
    job.tensors.k = request.k;
    job.tensors.v = request.v;
  }
}

}  // namespace

// On failure the next three return null, and attnd_bench_error says why.
extern "C" Backend* attnd_bench_open(const char* name, int threads) {
  auto backends = engine::OpenDevices({name}, {.cpu_threads = threads});
  if (backends.ok()) return new Backend(std::move(backends->front()));
  last_error = backends.status().ToString();
  return nullptr;
}

extern "C" Job* attnd_bench_plan(const Backend* backend, const Request* request) {
  auto job = std::make_unique<Job>(Job{.backend = backend});
  Describe(*request, *job);
  for (const auto& kernel : backend->kernels) {
    const bool chosen = *request->kernel != 0
                            ? kernel->name() == request->kernel
                            : !kernel->for_decode() || request->queries <= kMaxDecodeQueries;
    const bool permitted =
        kernel->precision() == Precision::kExact || kernel->precision() == job->problem.precision;
    if (!chosen || !permitted || !kernel->Supports(job->problem)) continue;
    job->kernel = kernel.get();
    job->name = kernel->name();
    job->plan =
        scheduler::MakePlan(job->problem, backend->device.topology, kernel->TilingFor(job->problem),
                            static_cast<scheduler::Mapping>(request->mapping));
    return job.release();
  }
  last_error = "no such kernel takes this shape";
  return nullptr;
}

// Blocks until the result is complete, and returns the kernel's name.
extern "C" const char* attnd_bench_run(const Job* job) {
  const Pass pass{job->kernel, &job->plan};
  const auto times = job->backend->runtime->Run(job->problem, job->tensors, {&pass, 1},
                                                {.urgent = job->kernel->for_decode()});
  if (times.ok()) return job->name.c_str();
  last_error = times.status().ToString();
  return nullptr;
}

extern "C" const char* attnd_bench_error() { return last_error.c_str(); }

}  // namespace attnd::bench
