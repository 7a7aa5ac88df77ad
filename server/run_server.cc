#include "server/run_server.h"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>

#include <malloc.h>
#include <spdlog/spdlog.h>

#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"
#include "server/engine/devices/host_memory.h"
#include "server/options.h"
#include "server/rpc/convert/tuning_file.h"
#include "server/telemetry/http_server.h"
#include "server/telemetry/log.h"

namespace attnd {
namespace {

// Memory that glibc keeps after it is freed counts against the limit too. Each arena keeps the
// requests freed in it, so there are only two, and on a small host large blocks go straight back.
// Must precede the first thread.
void LimitMalloc(int64_t host_limit) {
  if (std::getenv("MALLOC_ARENA_MAX") == nullptr) mallopt(M_ARENA_MAX, 2);
  const auto largest_kept =
      static_cast<int>(std::clamp<int64_t>(host_limit / 512, 1 << 20, 32 << 20));
  mallopt(M_MMAP_THRESHOLD, largest_kept);
  mallopt(M_TRIM_THRESHOLD, 4 * largest_kept);
}

// These would end the process at once, and its caches with it. Operators send the first three to
// have a server reload, which this one does by itself.
void IgnoreStraySignals() {
  for (const int signal : {SIGHUP, SIGUSR1, SIGUSR2, SIGPIPE, SIGXFSZ})
    std::signal(signal, SIG_IGN);
}

// Must precede the first thread, so that every thread inherits the mask.
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

// Ctrl-C during the grace period ends it. A repeated SIGTERM does not.
void ExitOnInterrupt(sigset_t stop_signals) {
  for (int signal = 0; signal != SIGINT;) sigwait(&stop_signals, &signal);
  spdlog::warn("interrupted: state and admitted calls are dropped");
  std::_Exit(EXIT_FAILURE);
}

// Calls on a hung device never end, so nothing is waited for. The pause lets errors reach their
// clients, and probes see the failure.
void ExitAfterFault(const absl::Status& cause) {
  spdlog::error("exiting, as {}", std::string(cause.message()));
  std::this_thread::sleep_for(std::chrono::seconds(1));
  std::_Exit(EXIT_FAILURE);
}

template <typename Kind>
std::string EnabledNames(const std::vector<engine::Checked<Kind>>& kernels) {
  std::vector<std::string> names;
  for (const engine::Checked<Kind>& kernel : kernels) {
    if (kernel.check.ok()) names.push_back(kernel.name);
  }
  return absl::StrJoin(names, ", ");
}

void LogDevice(const engine::Worker& worker) {
  const DeviceInfo& device = worker.device();
  spdlog::info("device {}: {}, {} workers, kernels {}; projection kernels {}", device.name,
               device.model, device.topology.workers(), EnabledNames(worker.kernels()),
               EnabledNames(worker.projector().kernels()));
}

void LoadTuning(const std::string& path, const engine::Engine& engine) {
  const auto classes = rpc::ReadTuningFile(path);
  if (!classes.ok()) {
    spdlog::warn("--tuning {} is ignored, and the defaults are used: {}", path,
                 std::string(classes.status().message()));
    return;
  }
  for (const auto& worker : engine.workers()) worker->Adopt(*classes);
}

absl::Status Serve(int argc, const char* const* argv, DeviceOpener open_devices) {
  ATTND_ASSIGN(std::optional<Options> options, ParseOptions(argc, argv));
  if (!options) return absl::OkStatus();
  const int64_t host_limit = engine::HostMemoryLimit();
  LimitMalloc(host_limit);
  options->engine.scratch_bytes = options->backend.scratch_bytes = engine::ScratchFor(host_limit);
  const sigset_t stop_signals = BlockStopSignals();
  telemetry::StartLogging(options->log_level);

  telemetry::Metrics metrics;
  const Address& probes = options->metrics_listen;
  ATTND_ASSIGN(const auto http, telemetry::HttpServer::Start(probes.host, probes.port, metrics));
  ATTND_ASSIGN(auto backends, open_devices(options->devices, options->backend));
  ATTND_ASSIGN(const auto engine,
               engine::Engine::Start(std::move(backends), options->engine, metrics));
  if (!options->tuning.empty()) LoadTuning(options->tuning, *engine);
  ATTND_ASSIGN(const auto server, rpc::Server::Start(options->rpc, *engine, metrics));
  const std::stop_callback on_fault(engine->fault().token(), [&] {
    server->FailHealth();
    http->SetFailed();
    std::thread(ExitAfterFault, engine->fault().cause()).detach();
  });
  http->SetReady(true);
  for (const std::string& warning : options->warnings) spdlog::warn(warning);
  for (const auto& worker : engine->workers()) LogDevice(*worker);
  if (server->ucx_port() != 0) spdlog::info("channels over UCX: port {}", server->ucx_port());
  telemetry::Announce(fmt::format("attnd {} serves gRPC on {}:{} and metrics on {}:{}",
                                  ATTND_VERSION, options->listen.host, server->port(), probes.host,
                                  http->port()));

  int signal = 0;
  sigwait(&stop_signals, &signal);
  http->SetReady(false);
  std::thread(ExitOnInterrupt, stop_signals).detach();
  if (!server->Drain(options->shutdown_grace)) {
    spdlog::warn("calls that outlasted --shutdown-grace-seconds were cancelled");
  }
  spdlog::info("stopped");
  return engine->fault().cause();
}

}  // namespace

int RunServer(int argc, const char* const* argv, DeviceOpener open_devices) {
  IgnoreStraySignals();
  const absl::Status status = Serve(argc, argv, open_devices);
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << "attnd: " << status.message() << "\n";
  // A kernel that hung in its check would hang the CUDA runtime's exit handlers too.
  std::_Exit(EXIT_FAILURE);
}

}  // namespace attnd
