// attnd_sweep: times prefill over a grid of shapes, kernels and mappings on one device, and prints
// speed and L2 hit rate as a Markdown table. It needs no server and no Python.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>

#include <CLI/CLI.hpp>

#include "absl/strings/str_format.h"
#include "bench/kernels/device_prefill.h"
#include "kernels/base/status_macros.h"
#include "server/engine/devices/devices.h"
#include "server/scheduler/attention/scheduler.h"
#include "server/scheduler/models/cache_model.h"

namespace attnd::bench {
namespace {

using scheduler::Mapping;

constexpr int64_t kModelledReads = 1 << 24;  // As in attnctl plan.

const std::map<std::string, Mapping> kMappings = {
    {"auto", Mapping::kAuto},
    {"block-first", Mapping::kBlockFirst},
    {"swizzled-block-first", Mapping::kSwizzledBlockFirst},
    {"head-first", Mapping::kHeadFirst},
    {"swizzled-head-first", Mapping::kSwizzledHeadFirst}};
const std::map<std::string, DType> kDTypes = {
    {"f32", DType::kF32}, {"f16", DType::kF16}, {"bf16", DType::kBF16}};
const std::map<std::string, Precision> kPrecisions = {
    {"exact", Precision::kExact}, {"fp8", Precision::kFp8}, {"int8", Precision::kInt8}};

// The defaults are the sweep of arXiv 2511.02132.
struct Options {
  std::string device;
  std::vector<int32_t> heads = {8, 16, 32, 64, 128};
  std::vector<int32_t> lengths = {2 << 10, 8 << 10, 32 << 10, 128 << 10};
  std::vector<int32_t> batches = {1, 2, 4, 8};
  std::vector<std::string> mappings = {"block-first", "swizzled-block-first", "head-first",
                                       "swizzled-head-first"};
  std::vector<std::string> kernels;
  int32_t queries = 0;
  int32_t kv_heads = 0;
  int32_t head_dim = 128;
  std::string dtype = "bf16";
  std::string precision = "exact";
  bool causal = false;
  int32_t cpu_threads = 0;
  double seconds = 0.3;
  bool dry_run = false;
};

void Declare(CLI::App& app, Options& options) {
  const auto list = [&](const char* name, auto& values, const char* help) {
    return app.add_option(name, values, help)->delimiter(',');
  };
  app.option_defaults()->always_capture_default();
  app.add_option("--device", options.device, "cpu, cuda:N or hip:N")->required();
  app.footer("On a CPU, the defaults are --heads 8,32 --seq 2K,8K --batch 1.");
  list("--heads", options.heads, "Query heads")->check(CLI::Range(1, 1024));
  list("--seq", options.lengths, "Lengths, such as 512 or 8K")
      ->transform(CLI::AsSizeValue(false).description(""))
      ->check(CLI::Range(1, 1 << 20));
  list("--batch", options.batches, "Sequences")->check(CLI::Range(1, 1024));
  list("--mapping", options.mappings, "Orders of work")->check(CLI::IsMember(kMappings));
  list("--kernel", options.kernels, "Names, or all. By default, the first that takes the shape");
  app.add_option("--queries", options.queries, "Of each sequence. 0 is as many as its length")
      ->check(CLI::Range(0, 1 << 20));
  app.add_option("--kv-heads", options.kv_heads, "0 is as many as the query heads")
      ->check(CLI::Range(0, 1024));
  app.add_option("--head-dim", options.head_dim)->check(CLI::Range(8, kMaxHeadDim));
  app.add_option("--dtype", options.dtype)->check(CLI::IsMember(kDTypes));
  app.add_option("--precision", options.precision, "Only kernels with this arithmetic run")
      ->check(CLI::IsMember(kPrecisions));
  app.add_flag("--causal", options.causal);
  app.add_option("--cpu-threads", options.cpu_threads, "0 is one for each core")
      ->check(CLI::Range(0, 4096));
  app.add_option("--seconds", options.seconds, "A row's call is repeated for this long")
      ->check(CLI::Range(0.0, 600.0));
  app.add_flag("--dry-run", options.dry_run, "Only check the options and open the device");
}

// The whole sweep would take a CPU hours or days.
void ShrinkDefaults(const CLI::App& app, Options& options) {
  if (app.count("--heads") == 0) options.heads = {8, 32};
  if (app.count("--seq") == 0) options.lengths = {2 << 10, 8 << 10};
  if (app.count("--batch") == 0) options.batches = {1};
}

absl::StatusOr<std::vector<Problem>> ListProblems(const Options& options) {
  std::vector<Problem> problems;
  for (const int32_t heads : options.heads) {
    const int32_t kv_heads = options.kv_heads > 0 ? options.kv_heads : heads;
    if (heads % kv_heads != 0) {
      return absl::InvalidArgumentError(
          absl::StrFormat("--kv-heads is %d, which does not divide %d heads", kv_heads, heads));
    }
    for (const int32_t length : options.lengths) {
      for (const int32_t batch : options.batches) {
        Problem problem{.dtype = kDTypes.at(options.dtype),
                        .q_heads = heads,
                        .kv_heads = kv_heads,
                        .key_dim = options.head_dim,
                        .value_dim = options.head_dim,
                        .rules = {.causal = options.causal},
                        .scale = static_cast<float>(1 / std::sqrt(options.head_dim))};
        problem.precision = kPrecisions.at(options.precision);
        const int32_t queries = options.queries > 0 ? options.queries : length;
        for (int32_t i = 0; i < batch; ++i) problem.Append(queries, length);
        problems.push_back(std::move(problem));
      }
    }
  }
  return problems;
}

// An empty name stands for the kernel that the server would choose.
absl::StatusOr<const Kernel*> FindKernel(const Backend& backend, const Problem& problem,
                                         const std::string& name) {
  std::string others;
  for (const auto& kernel : backend.kernels) {
    if (kernel->precision() != problem.precision || !kernel->Supports(problem)) continue;
    if (name.empty() ? !kernel->for_decode() : kernel->name() == name) return kernel.get();
    others += " " + kernel->name();
  }
  if (others.empty()) {
    return absl::InvalidArgumentError("no kernel of the device takes this shape and --precision");
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("--kernel is \"%s\", but those that take this shape are:%s", name, others));
}

// Of all domains.
absl::StatusOr<scheduler::Traffic> Counted(Device& device) {
  ATTND_ASSIGN(const std::vector<CacheCounts> domains, device.ReadCounters());
  scheduler::Traffic total;
  for (const CacheCounts& counts : domains) {
    total.hit_bytes += static_cast<double>(counts.hit_bytes);
    total.miss_bytes += static_cast<double>(counts.miss_bytes);
  }
  return total;
}

struct Measurement {
  Seconds median{};
  std::string counted_hits = "n/a";
};

// A call that is longer than `least` runs once. Otherwise the first is a warm-up.
absl::StatusOr<Measurement> Measure(Device& device, DevicePrefill& batch, const Pass& pass,
                                    Seconds least) {
  constexpr size_t kMostRuns = 200;
  const absl::StatusOr<scheduler::Traffic> before = Counted(device);
  std::vector<Seconds> times;
  Seconds total{};
  do {
    ATTND_ASSIGN(times.emplace_back(), batch.RunAndCheck(pass));
    total += times.back();
  } while (total < least && times.size() < kMostRuns);
  if (times.size() > 1) times.erase(times.begin());
  std::ranges::sort(times);
  Measurement measured{.median = times[times.size() / 2]};
  if (const auto after = Counted(device); before.ok() && after.ok()) {
    const scheduler::Traffic own{after->hit_bytes - before->hit_bytes,
                                 after->miss_bytes - before->miss_bytes};
    if (own.miss_bytes > 0) measured.counted_hits = absl::StrFormat("%.1f%%", 100 * own.hit_rate());
  }
  return measured;
}

absl::Status PrintRows(const Backend& backend, const Problem& problem, const Options& options) {
  const Topology& topology = backend.device.topology;
  const std::string shape =
      absl::StrFormat("| %5d | %6d | %5d |", problem.q_heads, problem.sequences.front().keys,
                      problem.sequences.size());
  const auto skip = [&](const char* why) {
    absl::PrintF("%s skipped: %s |\n", shape, why);
    return absl::OkStatus();
  };
  const TensorBytes bytes = BytesOf(problem);
  if (bytes.q + bytes.k + bytes.v + bytes.outputs() > backend.device.memory_bytes / 10 * 9) {
    return skip("the tensors do not fit");
  }
  const auto batch = DevicePrefill::Make(*backend.runtime, problem);
  if (absl::IsResourceExhausted(batch.status())) return skip("too little memory is free");
  ATTND_TRY(batch.status());

  for (const std::string& name : options.kernels) {
    ATTND_ASSIGN(const Kernel* kernel, FindKernel(backend, problem, name));
    const Tiling tiling = kernel->TilingFor(problem);
    if (scheduler::CountItems(problem, tiling) > scheduler::kMaxItems) {
      return skip("the plan is too large");
    }
    for (const std::string& mapping : options.mappings) {
      const Plan plan = scheduler::MakePlan(problem, topology, tiling, kMappings.at(mapping));
      const auto measured =
          Measure(*backend.runtime, **batch, {kernel, &plan}, Seconds(options.seconds));
      if (!measured.ok()) {
        return absl::InternalError(absl::StrFormat("%s %s | %s | failed: %s", shape, kernel->name(),
                                                   mapping, measured.status().message()));
      }
      const scheduler::Traffic model =
          scheduler::Total(scheduler::ModelTraffic(problem, topology, plan, kModelledReads));
      const double seconds = measured->median.count();
      absl::PrintF("%s %-18s | %-20s | %9.3f | %7.3f | %17s | %13.1f%% |\n", shape, kernel->name(),
                   mapping, seconds * 1e3, FlopsOf(problem) / seconds / 1e12,
                   measured->counted_hits, 100 * model.hit_rate());
      std::fflush(stdout);
    }
  }
  return absl::OkStatus();
}

absl::Status Sweep(Options options) {
  if (options.kernels.empty()) options.kernels.emplace_back();
  ATTND_ASSIGN(const std::vector<Problem> problems, ListProblems(options));
  ATTND_ASSIGN(const std::vector<Backend> backends,
               engine::OpenDevices({options.device}, {.cpu_threads = options.cpu_threads}));
  const Backend& backend = backends.front();
  if (options.kernels == std::vector<std::string>{"all"}) {
    options.kernels.clear();
    for (const auto& kernel : backend.kernels) {
      if (!kernel->for_decode() && FindKernel(backend, problems.front(), kernel->name()).ok()) {
        options.kernels.push_back(kernel->name());
      }
    }
  }
  for (const std::string& name : options.kernels) {
    ATTND_TRY(FindKernel(backend, problems.front(), name).status());
  }
  if (options.dry_run) return absl::OkStatus();

  const DeviceInfo& device = backend.device;
  if (options.kernels.empty()) {
    absl::PrintF("%s has no %s kernel for this shape.\n", device.name, options.precision);
    return absl::OkStatus();
  }
  absl::PrintF("%s: %s, %d workers behind %d x %s\n", device.name, device.model,
               device.topology.workers(), device.topology.domains.size(),
               device.topology.domain_kind);
  absl::PrintF(
      "%s, D = %d%s%s%s%s. Times are measured, and every run is checked against float64.\n",
      options.dtype, options.head_dim, options.causal ? ", causal" : "",
      options.precision != "exact" ? ", " + options.precision + " arithmetic" : "",
      options.queries > 0 ? absl::StrFormat(", %d queries", options.queries) : "",
      options.kv_heads > 0 ? absl::StrFormat(", %d KV heads", options.kv_heads) : "");
  if (const absl::Status counting = Counted(*backend.runtime).status(); !counting.ok()) {
    absl::PrintF("Only the model gives hit rates: %s.\n", counting.message());
  }
  absl::PrintF("\n| Heads | Length | Batch | %-18s | %-20s | %9s | %7s | %s | %s |\n", "Kernel",
               "Mapping", "ms", options.precision == "int8" ? "TOP/s" : "TFLOP/s",
               "L2 hits, hardware", "L2 hits, model");
  absl::PrintF("|---|---|---|---|---|---|---|---|---|\n");
  for (const Problem& problem : problems) ATTND_TRY(PrintRows(backend, problem, options));
  return absl::OkStatus();
}

}  // namespace
}  // namespace attnd::bench

int main(int argc, char** argv) {
  CLI::App app("Times prefill on one device. Lists are separated by commas.", "attnd_sweep");
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return absl::StrFormat("attnd_sweep: %s\n", error.what());
  });
  attnd::bench::Options options;
  attnd::bench::Declare(app, options);
  CLI11_PARSE(app, argc, argv);
  if (options.device == "cpu") attnd::bench::ShrinkDefaults(app, options);
  const absl::Status status = attnd::bench::Sweep(options);
  if (!status.ok()) absl::FPrintF(stderr, "attnd_sweep: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
