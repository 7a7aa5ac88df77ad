#include "kernels/cuda/device.h"

#include <cstring>
#include <limits>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "kernels/api/status_macros.h"
#include "kernels/cuda/lane.h"

namespace attnd::cuda {
namespace {

using Clock = std::chrono::steady_clock;

// One call can copy in, a second compute and a third copy out.
constexpr int kLanes = 3;

// Gathers a call's small tables, so that they cross to the device in one copy.
class Tables {
 public:
  template <typename T>
  size_t Add(std::span<const T> values) {
    const size_t offset = RoundUp<size_t>(bytes_.size(), alignof(WorkItem));
    bytes_.resize(offset + values.size_bytes());
    if (!values.empty()) std::memcpy(&bytes_[offset], values.data(), values.size_bytes());
    return offset;
  }
  const std::vector<char>& bytes() const { return bytes_; }

 private:
  std::vector<char> bytes_;
};

// Returns device copies of host tensors, with room for the outputs.
absl::StatusOr<Tensors> Stage(Lane& lane, const Problem& problem, const TensorBytes& bytes,
                              Tensors tensors, const std::stop_token& stop) {
  if (tensors.memory == Memory::kDevice) return tensors;
  ATTND_ASSIGN(tensors.out, lane.Allocate(bytes.out));
  ATTND_ASSIGN(void* lse, lane.Allocate(bytes.lse));
  tensors.lse = static_cast<float*>(lse);
  ATTND_ASSIGN(tensors.q, lane.Upload(tensors.q, bytes.q, stop));
  ATTND_ASSIGN(tensors.k, lane.Upload(tensors.k, bytes.k, stop));
  if (problem.v_in_k) {
    tensors.v = tensors.k;
  } else {
    ATTND_ASSIGN(tensors.v, lane.Upload(tensors.v, bytes.v, stop));
  }
  return tensors;
}

absl::StatusOr<Arguments> Describe(Lane& lane, const Problem& problem, const TensorBytes& bytes,
                                   const Tensors& staged, const Plan& plan,
                                   const std::stop_token& stop) {
  const uint32_t no_tickets = 0;
  Tables tables;
  const size_t tickets = tables.Add(std::span(&no_tickets, 1));
  const size_t sinks = tables.Add(std::span(problem.sinks));
  const size_t slopes = tables.Add(std::span(problem.alibi_slopes));
  const size_t sequences = tables.Add(std::span(problem.sequences));
  const size_t items = tables.Add(std::span(plan.domains.front()));
  void* masks = nullptr;
  if (bytes.masks > 0) {
    ATTND_ASSIGN(masks, lane.Upload(staged.masks, bytes.masks, stop));
  }
  ATTND_ASSIGN(void* uploaded,
               lane.Upload(tables.bytes().data(), std::ssize(tables.bytes()), stop));
  const auto at = [&](size_t offset) -> void* { return static_cast<char*>(uploaded) + offset; };
  return Arguments{
      .q = staged.q,
      .k = staged.k,
      .v = staged.v,
      .out = staged.out,
      .lse = staged.lse,
      .masks = static_cast<uint8_t*>(masks),
      .sinks = problem.sinks.empty() ? nullptr : static_cast<float*>(at(sinks)),
      .alibi_slopes = problem.alibi_slopes.empty() ? nullptr : static_cast<float*>(at(slopes)),
      .sequences = static_cast<Sequence*>(at(sequences)),
      .items = static_cast<WorkItem*>(at(items)),
      .tickets = static_cast<uint32_t*>(at(tickets)),
      .item_count = static_cast<uint32_t>(plan.size()),
      .q_heads = problem.q_heads,
      .kv_heads = problem.kv_heads,
      .key_dim = problem.key_dim,
      .value_dim = problem.value_dim,
      .value_stride = problem.value_stride(),
      .scale = problem.scale,
      .softcap = problem.softcap.value_or(0),
      .visibility = Visibility(problem.rules)};
}

// Returns only once the kernel has ended, even after a stop request: its buffers are freed next.
absl::Status AwaitKernel(int device, Lane& lane, const Arguments& arguments,
                         const std::stop_token& stop) {
  // Runs on the thread that asks to stop, while this one leaves the lane's stream alone.
  const std::stop_callback use_up_tickets(stop, [&] {
    if (cudaSetDevice(device) == cudaSuccess) lane.Overwrite(arguments.tickets, 0x7f).IgnoreError();
  });
  const cudaError_t state = cudaEventSynchronize(lane.finished.get());
  if (state != cudaSuccess) return ToStatus(state, "the kernel");
  return stop.stop_requested() ? absl::CancelledError("stopped during the kernel")
                               : absl::OkStatus();
}

absl::StatusOr<Seconds> Between(const Event& from, const Event& to) {
  float milliseconds = 0;
  ATTND_CUDA_TRY(cudaEventElapsedTime(&milliseconds, from.get(), to.get()));
  return Seconds(milliseconds / 1e3);
}

class Device {
 public:
  absl::Status Open(int index, int multiprocessors, const BackendOptions& options) {
    index_ = index;
    multiprocessors_ = multiprocessors;
    ATTND_CUDA_TRY(cudaSetDevice(index));
    // Freed buffers stay in the pool, since mapping them again costs more than most kernels.
    cudaMemPool_t pool = nullptr;
    uint64_t keep = std::numeric_limits<uint64_t>::max();
    ATTND_CUDA_TRY(cudaDeviceGetDefaultMemPool(&pool, index));
    ATTND_CUDA_TRY(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep));
    ATTND_CUDA_TRY(Create(compute_));
    for (int i = 0; i < kLanes; ++i) {
      ATTND_ASSIGN(idle_.emplace_back(), Lane::Open(options.poison_buffers));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<KernelTimes> Run(const KernelSpec& kernel, const Problem& problem,
                                  const Tensors& tensors, const Plan& plan,
                                  const std::stop_token& stop) {
    if (plan.size() == 0) return KernelTimes{};
    ATTND_CUDA_TRY(cudaSetDevice(index_));
    std::unique_ptr<Lane> lane = TakeLane();
    const absl::Cleanup give_back = [&] {
      lane->Reset();
      const absl::MutexLock lock(&lanes_mutex_);
      idle_.push_back(std::move(lane));
    };

    const TensorBytes bytes = BytesOf(problem);
    ATTND_CUDA_TRY(cudaEventRecord(lane->began.get(), lane->stream()));
    ATTND_ASSIGN(const Tensors staged, Stage(*lane, problem, bytes, tensors, stop));
    ATTND_ASSIGN(const Arguments arguments, Describe(*lane, problem, bytes, staged, plan, stop));
    ATTND_CUDA_TRY(cudaEventRecord(lane->uploaded.get(), lane->stream()));
    ATTND_TRY(Launch(*lane, kernel, problem, arguments));
    ATTND_TRY(AwaitKernel(index_, *lane, arguments, stop));

    const Clock::time_point download_began = Clock::now();
    if (tensors.memory == Memory::kHost) {
      ATTND_TRY(lane->Download(tensors.out, staged.out, bytes.out, stop));
      ATTND_TRY(lane->Download(tensors.lse, staged.lse, bytes.lse, stop));
    }
    KernelTimes times{.copy = Clock::now() - download_began};
    ATTND_ASSIGN(const Seconds upload, Between(lane->began, lane->uploaded));
    times.copy += upload;
    ATTND_ASSIGN(times.wait, Between(lane->uploaded, lane->launched));
    ATTND_ASSIGN(times.kernel, Between(lane->launched, lane->finished));
    return times;
  }

 private:
  std::unique_ptr<Lane> TakeLane() {
    const auto has_lane = [this] { return !idle_.empty(); };
    const absl::MutexLock lock(&lanes_mutex_, absl::Condition(&has_lane));
    std::unique_ptr<Lane> lane = std::move(idle_.back());
    idle_.pop_back();
    return lane;
  }

  // Kernels share one stream: each fills the GPU, and its time is then its own.
  absl::Status Launch(Lane& lane, const KernelSpec& kernel, const Problem& problem,
                      const Arguments& arguments) {
    const std::lock_guard lock(compute_mutex_);
    ATTND_CUDA_TRY(cudaStreamWaitEvent(compute_.get(), lane.uploaded.get()));
    ATTND_CUDA_TRY(cudaEventRecord(lane.launched.get(), compute_.get()));
    ATTND_CUDA_TRY(kernel.launch(problem, arguments, multiprocessors_, compute_.get()));
    ATTND_CUDA_TRY(cudaEventRecord(lane.finished.get(), compute_.get()));
    return absl::OkStatus();
  }

  int index_ = 0;
  int multiprocessors_ = 0;
  std::mutex compute_mutex_;
  Stream compute_;
  absl::Mutex lanes_mutex_;
  std::vector<std::unique_ptr<Lane>> idle_;
};

class DeviceKernel final : public Kernel {
 public:
  DeviceKernel(std::shared_ptr<Device> device, const KernelSpec& spec)
      : device_(std::move(device)), spec_(spec) {}

  std::string name() const override { return spec_.name; }
  bool Supports(const Problem& problem) const override { return spec_.supports(problem); }
  Tiling TilingFor(const Problem& problem) const override { return spec_.tiling(problem); }
  absl::StatusOr<KernelTimes> Run(const Problem& problem, const Tensors& tensors, const Plan& plan,
                                  const std::stop_token& stop) const override {
    return device_->Run(spec_, problem, tensors, plan, stop);
  }

 private:
  std::shared_ptr<Device> device_;
  KernelSpec spec_;
};

}  // namespace

absl::StatusOr<Backend> OpenDevice(int index, const BackendOptions& options,
                                   std::span<const KernelSpec> kernels) {
  cudaDeviceProp properties{};
  ATTND_CUDA_TRY(cudaGetDeviceProperties(&properties, index));
  Backend backend{
      .device = {.name = absl::StrCat("cuda:", index),
                 .model = properties.name,
                 .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem),
                 .topology = {"L2", {{properties.multiProcessorCount, properties.l2CacheSize}}},
                 .lanes = kLanes}};
  auto device = std::make_shared<Device>();
  for (const KernelSpec& spec : kernels) {
    if (!spec.runs_on(properties)) continue;
    backend.kernels.push_back(std::make_unique<DeviceKernel>(device, spec));
  }
  if (backend.kernels.empty()) {
    return absl::FailedPreconditionError(absl::StrCat(properties.name, " has compute capability ",
                                                      properties.major, ".", properties.minor,
                                                      ", but 8.0 or later is needed"));
  }
  ATTND_TRY(device->Open(index, properties.multiProcessorCount, options));
  return backend;
}

}  // namespace attnd::cuda
