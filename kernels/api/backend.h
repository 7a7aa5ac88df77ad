// The interface between the engine and a device, and the entry point of a back-end module.
#pragma once

#include <chrono>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/api/plan.h"
#include "kernels/api/problem.h"
#include "kernels/api/topology.h"

namespace attnd {

using Seconds = std::chrono::duration<double>;

struct KernelTimes {
  Seconds wait{};    // Waiting for other calls to leave the device.
  Seconds copy{};    // Moving inputs to the device and outputs back.
  Seconds kernel{};  // All device work.
};

// One way to compute attention on one device. All methods are thread-safe.
class Kernel {
 public:
  virtual ~Kernel() = default;

  virtual std::string name() const = 0;
  virtual Precision precision() const { return Precision::kExact; }

  // Whether the kernel honours every option of `problem`. The answer must not depend on the
  // sequences: with batch_invariant, a sequence has to meet the same kernel in any batch.
  virtual bool Supports(const Problem& problem) const = 0;

  // With batch_invariant, this must not depend on the sequences either.
  virtual Tiling TilingFor(const Problem& problem) const = 0;

  // Executes a plan made with TilingFor(problem), and blocks until the outputs are complete. After
  // a stop request it returns CANCELLED soon, with the outputs undefined and no longer in use.
  virtual absl::StatusOr<KernelTimes> Run(const Problem& problem, const Tensors& tensors,
                                          const Plan& plan, const std::stop_token& stop) const = 0;
};

struct DeviceInfo {
  std::string name;   // "cpu" or "cuda:0".
  std::string model;  // "NVIDIA H200".
  int64_t memory_bytes = 0;
  Topology topology;
  // How many Run calls at once keep the device busy. On a GPU, some copy while another computes.
  int32_t lanes = 1;
};

// An open device.
struct Backend {
  DeviceInfo device;
  std::vector<std::unique_ptr<Kernel>> kernels;  // Fastest first.
};

struct BackendOptions {
  int32_t cpu_threads = 0;      // 0 is one for each core that the process may use.
  bool poison_buffers = false;  // Fill device buffers with NaN before each call.
};

// A GPU back end is a shared library, libattnd_<kind>.so, that exports this as `attnd_module`. It
// shares C++ types with the server, so the two must come from one build.
struct Module {
  const char* version;
  absl::StatusOr<int> (*count_devices)();
  absl::StatusOr<Backend> (*open)(int index, const BackendOptions& options);
};

}  // namespace attnd
