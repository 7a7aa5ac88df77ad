// Runs attnd's scheduler and kernels on another library's tensors, for bridge.py. A peer can then
// be timed in the same process, on the same memory, turn by turn.
#include <algorithm>
#include <cmath>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "server/engine/devices/devices.h"
#include "server/engine/devices/router.h"
#include "server/scheduler/attention/shared_keys.h"
#include "server/scheduler/models/projection_traffic.h"

namespace attnd::bench {

// Mirrored by Request in bridge.py. The tensors are on the device, and the rest on the host.
struct Request {
  int32_t batch, heads, kv_heads, key_dim, value_dim, v_in_k, causal;
  int32_t dtype, kv_dtype, scaling, precision, page_size, mapping;
  KeyLists lists;        // Of `indices`, unless that is null.
  int32_t bias_queries;  // `bias`, unless null, is [heads, bias_queries, bias_keys] in q's type.
  int32_t bias_keys;
  int32_t window_left;     // -1 for none.
  int32_t appends;         // Whether rows of q are stored as each sequence's last token.
  float softcap;           // 0 for none.
  float sink;              // For every head. NaN for none.
  const char* kernel;      // Empty for the server's choice.
  const int32_t* queries;  // Of each sequence.
  const int32_t* keys;     // Likewise.
  const int32_t* pages;    // Each sequence's in turn.
  void *q, *k, *v, *out;
  float *lse, *k_scales, *v_scales;
  const int32_t* indices;
  const void* bias;
};

// An open device, with the server's own router and runner for attention.
struct Bench {
  explicit Bench(Backend opened)
      : backend(std::move(opened)),
        worker(AddWorker()),
        device_metrics(metrics.DeclareDevice(backend.device.name)),
        plans(backend.device.topology),
        runner(backend, plans, worker.projector(), worker.traffic(), device_metrics) {}

  // The benchmarks check each result against float64, so the checks at start are left out.
  engine::Worker& AddWorker() {
    const engine::Checkers none{
        .attention = [](const auto&, const Kernel&, Seconds) { return absl::OkStatus(); },
        .select = [](const auto&, Seconds) { return absl::OkStatus(); }};
    router.Add(std::make_unique<engine::Worker>(
        Backend{backend.device, std::move(backend.kernels), backend.runtime}, none, Seconds(),
        metrics));
    return *router.workers().front();
  }

  Backend backend;  // Its attention kernels belong to the worker.
  telemetry::Metrics metrics;
  engine::Router router;
  engine::Worker& worker;
  const telemetry::DeviceMetrics device_metrics;
  engine::PlanCache plans;
  engine::JobRunner runner;
};

// A planned call.
struct Job {
  Bench* bench = nullptr;
  Problem problem;
  CacheLayer cache;
  std::vector<Slot> slots;
  Tensors tensors;
  engine::Job launch;
  RunControl control;
};

// A Select. Its job holds the problem and the tensors, and is not planned.
struct SelectJob {
  Job keys;
  Selector selector;
  SelectTensors own;
};

// Mirrored by ProductRequest in bridge.py. x and y are on the device.
struct ProductRequest {
  int32_t dtype, tokens, inputs, outputs, precision;
  int32_t stationary;  // -1 for the scheduler's choice.
  int32_t shape;       // An index into the kernel's offer, or -1 for the scheduler's choice.
  const char* kernel;  // Empty for the first that fits.
  const Weight* weight;
  void *x, *y;
};

// A planned projection.
struct ProductJob {
  const Backend* backend = nullptr;
  BoundProjection bound;
  ProjectionPlan plan;
  TokenRows rows;
  std::string description;  // In JSON.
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
    problem.scaling = static_cast<Scaling>(request.scaling);
  }
  if (problem.quantized && problem.scaling == Scaling::kFixed) {
    problem.key_scales = problem.value_scales = std::vector<float>(request.kv_heads, 1);
  }
  if (request.indices != nullptr) problem.lists = request.lists;
  if (request.bias != nullptr) {
    const int64_t head = int64_t{request.bias_queries} * request.bias_keys;
    problem.bias = {.dtype = problem.dtype,
                    .elements = request.heads * head,
                    .head_stride = head,
                    .query_stride = request.bias_keys,
                    .key_stride = 1};
  }
  int32_t pages = 0;
  for (int i = 0; i < request.batch; ++i) {
    problem.Append(request.queries[i], request.keys[i]).first_page = pages;
    if (!problem.paged()) continue;
    pages += CeilDiv(request.keys[i], request.page_size);
    const int64_t last_page = request.pages[pages - 1];
    job.slots.push_back(
        {last_page * request.page_size + (request.keys[i] - 1) % request.page_size});
  }
  job.tensors = {.q = request.q,
                 .out = request.out,
                 .lse = request.lse,
                 .memory = Memory::kDevice,
                 .bias = request.bias,
                 .indices = request.indices,
                 .indices_memory = Memory::kDevice};
  if (problem.paged()) {
    job.cache = {request.k, request.v, request.k_scales, request.v_scales};
    job.tensors.caches = {&job.cache, 1};
    job.tensors.pages =
        std::make_shared<std::vector<int32_t>>(request.pages, request.pages + pages);
    if (scheduler::MayShareKeys(problem)) {
      problem.shared = scheduler::FindSharedKeys(problem, *job.tensors.pages);
    }
    if (request.appends == 0) return;
    job.tensors.k = job.tensors.v = request.q;
    job.tensors.slots = job.slots;
  } else {
    job.tensors.k = request.k;
    job.tensors.v = request.v;
  }
}

std::string Describe(const BoundProjection& bound, const scheduler::ProjectionLayout& layout,
                     std::span<const TileShape> offer) {
  const auto name = [](std::string* out, const TileShape& shape) {
    absl::StrAppendFormat(out, R"("%dx%d/%d")", shape.tokens, shape.outputs, shape.workers);
  };
  std::string tile;
  name(&tile, layout.shape);
  const scheduler::ProjectionTraffic model = scheduler::ModelTraffic(bound.projection, layout);
  return absl::StrFormat(
      R"({"kernel": "%s", "tile": %s, "offer": [%s], "order": "%s", "block": %d,)"
      R"( "read_bytes": %.0f, "written_bytes": %.0f, "precision": %d})",
      bound.kernel->name(), tile, absl::StrJoin(offer, ", ", name),
      layout.stationary == Stationary::kInput ? "input" : "weight", layout.block(),
      model.input_bytes + model.weight_bytes, model.output_bytes,
      static_cast<int>(bound.kernel->precision()));
}

}  // namespace

// On failure these return null, and attnd_bench_error says why.
extern "C" Bench* attnd_bench_open(const char* name, int threads) {
  // The profiler that times the kernels needs the counters.
  auto backends = engine::OpenDevices({name}, {.cpu_threads = threads, .hardware_counters = false});
  if (backends.ok()) return new Bench(std::move(backends->front()));
  last_error = backends.status().ToString();
  return nullptr;
}

extern "C" Job* attnd_bench_plan(Bench* bench, const Request* request) {
  auto job = std::make_unique<Job>(Job{.bench = bench});
  Describe(*request, *job);
  const auto choice = bench->router.Choose(
      job->problem,
      {.kernel = request->kernel, .mapping = static_cast<scheduler::Mapping>(request->mapping)});
  const absl::Status status =
      choice.ok() ? engine::CheckPlanSizes(job->problem, choice->route).status() : choice.status();
  if (!status.ok()) {
    last_error = status.ToString();
    return nullptr;
  }
  const engine::Route& route = choice->route;
  job->launch.call.work = engine::AttentionWork{&job->problem, job->tensors, route,
                                                bench->worker.Plan(job->problem, route)};
  job->control.high_priority = std::ranges::all_of(route.kernels, [](const auto* checked) {
    return checked == nullptr || checked->kernel->for_decode();
  });
  return job.release();
}

// Blocks until the result is complete, and returns the kernels' names until the job's next run.
extern "C" const char* attnd_bench_run(Job* job) {
  job->bench->runner.Run({&job->launch, 1}, job->control, [] {});
  if (job->launch.result.ok()) return job->launch.result->kernel.c_str();
  last_error = job->launch.result.status().ToString();
  return nullptr;
}

// `weights` and `indices` are on the device.
extern "C" SelectJob* attnd_bench_plan_select(Bench* bench, const Request* request, int32_t count,
                                              int32_t block, int32_t local_blocks,
                                              const float* weights, int32_t* indices) {
  auto* job = new SelectJob{.keys = {.bench = bench},
                            .selector = {count, block, local_blocks},
                            .own = {weights, indices, Memory::kDevice}};
  Job& keys = job->keys;
  Describe(*request, keys);
  keys.tensors.out = keys.tensors.lse = nullptr;
  keys.control.high_priority = std::ranges::all_of(
      keys.problem.sequences, [](const auto& each) { return each.queries <= kMaxDecodeQueries; });
  return job;
}

// Blocks until the result is complete, and returns the job.
extern "C" const SelectJob* attnd_bench_select(const SelectJob* job) {
  const Job& keys = job->keys;
  const auto times =
      RunAndWait(*keys.bench->backend.runtime,
                 SelectOp{&keys.problem, keys.tensors, job->selector, job->own}, keys.control);
  if (times.ok()) return job;
  last_error = times.status().ToString();
  return nullptr;
}

// `weight` and `bias` are on the host.
extern "C" Weight* attnd_bench_pack(const Bench* bench, int32_t dtype, int32_t outputs,
                                    int32_t inputs, const void* weight, const void* bias) {
  auto packed =
      bench->backend.runtime->Pack(static_cast<DType>(dtype), outputs, inputs, weight, bias);
  if (packed.ok()) return packed->release();
  last_error = packed.status().ToString();
  return nullptr;
}

extern "C" ProductJob* attnd_bench_plan_product(const Bench* bench, const ProductRequest* request) {
  const Backend* backend = &bench->backend;
  const Projection projection{.dtype = static_cast<DType>(request->dtype),
                              .tokens = request->tokens,
                              .inputs = request->inputs,
                              .outputs = request->outputs,
                              .precision = static_cast<Precision>(request->precision)};
  const auto kernel = std::ranges::find_if(backend->projection_kernels, [&](const auto& each) {
    return (*request->kernel == 0 || each->name() == request->kernel) && each->Supports(projection);
  });
  if (kernel == backend->projection_kernels.end()) {
    last_error = "no such kernel takes this shape";
    return nullptr;
  }
  const std::vector<TileShape> offer = (*kernel)->ShapesFor(projection);
  std::optional<Stationary> order;
  if (request->stationary >= 0) order = static_cast<Stationary>(request->stationary);
  const scheduler::ProjectionLayout layout = scheduler::LayOutProjection(
      projection, backend->device.topology,
      request->shape < 0 ? std::span(offer) : std::span(offer).subspan(request->shape, 1), order);
  auto* job = new ProductJob{.backend = backend,
                             .plan = scheduler::ListTiles(layout),
                             .rows = {request->x, request->y, request->tokens, Memory::kDevice}};
  job->bound = {projection, kernel->get(), &job->plan, request->weight};
  job->description = Describe(job->bound, layout, offer);
  return job;
}

extern "C" const char* attnd_bench_describe(const ProductJob* job) {
  return job->description.c_str();
}

// Blocks until the result is complete, and returns the job.
extern "C" const ProductJob* attnd_bench_project(const ProductJob* job) {
  const auto times = RunAndWait(*job->backend->runtime, ProjectionOp{job->bound, {&job->rows, 1}});
  if (times.ok()) return job;
  last_error = times.status().ToString();
  return nullptr;
}

// The name of the device's kernel at `index`, or null after the last.
extern "C" const char* attnd_bench_kernel(const Bench* bench, size_t index) {
  const std::vector<engine::CheckedKernel>& kernels = bench->worker.kernels();
  return index < kernels.size() ? kernels[index].name.c_str() : nullptr;
}

extern "C" const char* attnd_bench_error() { return last_error.c_str(); }

}  // namespace attnd::bench
