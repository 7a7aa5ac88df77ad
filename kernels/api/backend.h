// An open device with its kernels, and the entry point of a back-end module.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/api/executor.h"
#include "kernels/api/health_monitor.h"
#include "kernels/api/kernel.h"
#include "kernels/api/memory_manager.h"
#include "kernels/api/topology.h"

namespace attnd {

// What a back end implements. Code that needs only one of the three takes that one.
class Device : public Executor, public MemoryManager, public HealthMonitor {};

struct DeviceInfo {
  std::string name;   // "cpu" or "cuda:0".
  std::string model;  // "NVIDIA H200".
  int64_t memory_bytes = 0;
  Topology topology;
  // How many long calls at once keep the device busy. On a GPU, some copy while another computes.
  // It takes short calls beside these, and further calls that have a Turn.
  int32_t concurrent_calls = 1;
  std::string uuid;  // Of a GPU: 32 hexadecimal digits.
  // Rough rates, which tell a short call from a long one.
  double flops_per_second = 1e11;
  double bytes_per_second = 1e10;
  // What users should know of where this back end has and has not run. Status shows it.
  std::string caveat;
  bool caveat_applies = true;         // To this device, so that the log has it as a warning.
  std::vector<std::string> warnings;  // Found while opening it, for the log.
  bool integrated = false;            // A GPU whose memory is the host's.
  // How many high-priority operations may have been enqueued and not yet waited for.
  int32_t short_calls_in_flight = 1;

  // A GPU that must switch between this process and others, as NVIDIA's does without MPS.
  bool time_sliced = false;

  bool is_gpu() const { return !uuid.empty(); }
  bool uses_host_memory() const { return !is_gpu() || integrated; }
};

// An open device.
struct Backend {
  DeviceInfo device;
  std::vector<std::unique_ptr<Kernel>> kernels;  // Fastest first.
  std::shared_ptr<Device> runtime;
  std::vector<std::unique_ptr<ProjectionKernel>> projection_kernels;  // Fastest first.
};

struct BackendOptions {
  int32_t cpu_threads = 0;        // 0 is one for each core that the process may use.
  bool poison_buffers = false;    // Fill device buffers with NaN before each call.
  bool hardware_counters = true;  // Without it, a back end leaves them to other programs.
  // The most working memory that a CPU device uses and keeps, over all its calls. Less costs speed,
  // and changes no result. See cpu::Workspace for what a call may need beyond it.
  int64_t scratch_bytes = int64_t{448} << 20;
};

// A GPU back end is a shared library, libattnd_<kind>.so, that exports this as `attnd_module`. It
// shares C++ types with the server, so the two must come from one build.
struct Module {
  const char* version;
  absl::StatusOr<int> (*count_devices)(const BackendOptions& options);
  absl::StatusOr<Backend> (*open)(int index, const BackendOptions& options);
};

}  // namespace attnd
