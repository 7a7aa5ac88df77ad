// The interface between the engine and a device, and the entry point of a back-end module.
#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/api/heads.h"
#include "kernels/api/plan.h"
#include "kernels/api/problem.h"
#include "kernels/api/projection.h"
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
  // Such a kernel takes sequences of any length, but is chosen only for those that are decoding.
  virtual bool for_decode() const { return false; }

  // Whether the kernel honours every option of `problem`. With batch_invariant, the answer must
  // not depend on the sequences, as a sequence has to meet the same kernel in any batch.
  virtual bool Supports(const Problem& problem) const = 0;

  // With batch_invariant, this must not depend on the sequences either.
  virtual Tiling TilingFor(const Problem& problem) const = 0;
};

// A kernel of the device, and a plan made with its TilingFor.
struct Pass {
  const Kernel* kernel;
  const Plan* plan;
};

// One way to compute projections on one device. All methods are thread-safe.
class ProjectionKernel {
 public:
  virtual ~ProjectionKernel() = default;

  virtual std::string name() const = 0;
  virtual Precision precision() const { return Precision::kExact; }
  // With batch_invariant, the answer must not depend on the tokens.
  virtual bool Supports(const Projection& projection) const = 0;
  // The tiles that it can run, at least one. Of equally quick ones, the scheduler takes the first.
  virtual std::vector<TileShape> ShapesFor(const Projection& projection) const = 0;
};

// A weight and its bias, in the form that all of a device's projection kernels read. Destroying it
// frees it, which may block.
class Weight {
 public:
  virtual ~Weight() = default;
  virtual int64_t bytes() const = 0;  // Of the device's memory.
};

// A kernel and a weight of the device, and a plan made with one of the kernel's shapes.
struct BoundProjection {
  Projection projection;
  const ProjectionKernel* kernel;
  const ProjectionPlan* plan;
  const Weight* weight;
};

// What surrounds attention in a fused layer. Its tokens are the problem's query rows, of which
// there is at least one, and each has a slot.
struct FusedLayer {
  BoundProjection qkv;  // A token's outputs are all its heads of q, then of k, then of v.
  HeadRules heads;
  std::span<const int32_t> positions;  // On the host: each token's row of HeadRules::rotary.
  BoundProjection out;                 // Its inputs are a token's attention outputs.
  std::span<const TokenRows> rows;     // x goes into `qkv`, and y comes from `out`.
};

// A long call's right to compute, which one call on a device has at a time. The device takes it
// before its first kernel, offers it between pieces of the work, and releases it after the last.
class Turn {
 public:
  virtual ~Turn() = default;
  // Blocks until the call has the turn, and first gives it up if it has it already. Returns false
  // if a stop request comes first.
  virtual bool Take(const std::stop_token& stop) = 0;
  // Whether the call should end its piece and Take again. Thread-safe, and cheap enough for a tile.
  virtual bool Expired() = 0;
  // Does nothing unless the call has the turn.
  virtual void Release() = 0;
};

struct RunControl {
  std::stop_token stop;
  // A short call. Longer ones that are running make way for it, and then go on.
  bool high_priority = false;
  // Without it, a call keeps the device until it ends. The pieces change none of the result's bits.
  Turn* turn = nullptr;
  // The estimated time of a piece, on a device that must cut its work before it starts.
  Seconds piece{0.02};
};

// Memory that a device can address. Destroying it frees or unmaps it, which may block.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual void* data() const = 0;
};

// Bytes of a buffer that belong in one home's memory, or evenly in several.
struct Segment {
  int64_t offset = 0;
  int64_t bytes = 0;
  Homes homes;
};

// Another process's event.
class Signal {
 public:
  virtual ~Signal() = default;
  // Whether the work before its last recording has ended. Does not block.
  virtual absl::StatusOr<bool> Ready() const = 0;
};

// What the hardware has counted in one domain's L2 since the device was opened.
struct CacheCounts {
  uint64_t hit_bytes = 0;
  uint64_t miss_bytes = 0;
};

// All methods are thread-safe and block. Buffers and signals keep what they need of the device.
class Device {
 public:
  virtual ~Device() = default;

  // Stores the new tokens, runs the passes, and returns when the outputs are complete. Together the
  // passes cover each sequence that has queries once; with none, the call only stores. After a stop
  // request it returns CANCELLED soon. After any error, the outputs and the new tokens' slots are
  // undefined and no longer in use.
  virtual absl::StatusOr<KernelTimes> Run(const Problem& problem, const Tensors& tensors,
                                          std::span<const Pass> passes,
                                          const RunControl& control) = 0;

  // The product's tokens are those of `rows`, in turn. It stops and fails as Run does.
  virtual absl::StatusOr<KernelTimes> Project(const BoundProjection& product,
                                              std::span<const TokenRows> rows,
                                              const RunControl& control) = 0;

  // Run, with q, k and v made from the layer's inputs and `out` projected to its outputs. The
  // problem is paged and has no v_in_k, and the q, k, v, out and lse of `tensors` are null.
  virtual absl::StatusOr<KernelTimes> RunLayer(const Problem& problem, const Tensors& tensors,
                                               std::span<const Pass> passes,
                                               const FusedLayer& layer,
                                               const RunControl& control) = 0;

  // `weight` is [outputs, inputs] and `bias` [outputs] or null, both on the host with any
  // alignment. Fails with RESOURCE_EXHAUSTED when there is no room.
  virtual absl::StatusOr<std::unique_ptr<Weight>> Pack(DType dtype, int32_t outputs, int32_t inputs,
                                                       const void* weight, const void* bias) = 0;
  // At least the bytes() of what Pack makes.
  virtual int64_t PackedBytes(DType dtype, int32_t outputs, int32_t inputs) const = 0;

  // Zeros, aligned to 256 bytes and backed by real memory, or RESOURCE_EXHAUSTED.
  virtual absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) = 0;
  // The same, with each segment in its homes as far as the system allows. They rise, and none
  // overlaps another.
  virtual absl::StatusOr<std::unique_ptr<Buffer>> AllocateInHomes(
      int64_t bytes, std::span<const Segment> /*segments*/) {
    return Allocate(bytes);
  }

  // These move blocks of `bytes` each, which lie in allocated buffers. On the host they lie end to
  // end. No target may overlap another block.
  virtual absl::Status Gather(void* host, std::span<void* const> sources, int64_t bytes) = 0;
  virtual absl::Status Scatter(std::span<void* const> targets, const void* host, int64_t bytes) = 0;
  virtual absl::Status Copy(std::span<void* const> targets, std::span<void* const> sources,
                            int64_t bytes) = 0;

  // Maps [offset, offset + bytes) of another process's allocation, which must be that large.
  virtual absl::StatusOr<std::unique_ptr<Buffer>> OpenMemory(std::string_view /*handle*/,
                                                             int64_t /*offset*/,
                                                             int64_t /*bytes*/) {
    return absl::InvalidArgumentError("the device has no IPC memory");
  }
  virtual absl::StatusOr<std::unique_ptr<Signal>> OpenSignal(std::string_view /*handle*/) {
    return absl::InvalidArgumentError("the device has no IPC events");
  }

  // Ask after a call has failed. An error means that no later call of this process can succeed.
  virtual absl::Status Health() { return absl::OkStatus(); }

  // Parallel to Topology::domains, and never falling. The error says why the counters cannot be
  // read at present: a later call may succeed. Counting may start only with the first call, and
  // may need one every few seconds.
  virtual absl::StatusOr<std::vector<CacheCounts>> ReadCounters() {
    return absl::UnimplementedError("the back end reads no hardware counters");
  }
};

struct DeviceInfo {
  std::string name;   // "cpu" or "cuda:0".
  std::string model;  // "NVIDIA H200".
  int64_t memory_bytes = 0;
  Topology topology;
  // How many Run calls at once keep the device busy. On a GPU, some copy while another computes.
  // It takes one high-priority call beside these, and further calls that have a Turn.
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

// What ReadCounters gives without BackendOptions::hardware_counters.
inline absl::Status CountersAreOff() {
  return absl::UnimplementedError("--hardware-counters is off");
}

// A GPU back end is a shared library, libattnd_<kind>.so, that exports this as `attnd_module`. It
// shares C++ types with the server, so the two must come from one build.
struct Module {
  const char* version;
  absl::StatusOr<int> (*count_devices)(const BackendOptions& options);
  absl::StatusOr<Backend> (*open)(int index, const BackendOptions& options);
};

}  // namespace attnd
