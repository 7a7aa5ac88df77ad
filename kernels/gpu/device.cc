#include "kernels/gpu/device.h"

#include <algorithm>
#include <limits>

#include "kernels/base/status_macros.h"
#include "kernels/gpu/attention.h"
#include "kernels/gpu/gathered_attention.h"
#include "kernels/gpu/memory.h"
#include "kernels/gpu/pinned.h"
#include "kernels/gpu/projections.h"
#include "kernels/gpu/select.h"
#include "kernels/gpu/stream_pool.h"
#include "kernels/gpu/weight.h"

namespace attnd::gpu {
namespace {

// One call can copy in, a second compute and a third copy out.
constexpr int kLongCalls = 3;
// One short call computes while the next is staged and enqueued behind it. Each further one would
// take calls from the queue that could have shared a later launch.
constexpr int kShortCalls = 2;
// Two channels can each have one layer running and the next staged.
constexpr int kStagedCalls = 4;

// An operation on a stream context, which it holds until it has been waited for.
class GpuCompletion final : public StagedOperation {
 public:
  GpuCompletion(Gpu& gpu, StreamPool::Loan slot, Operation operation, const RunControl& control,
                void* flag = nullptr, uint32_t flag_value = 0)
      : slot_(std::move(slot)),
        operation_(std::move(operation)),
        stop_(control.stop),
        call_{gpu,   *slot_->context, slot_->tables,
              stop_, TurnOf(control), TurnOf(control) == nullptr ? Seconds() : control.piece,
              flag,  flag_value},
        work_(std::visit([this](const auto& each) { return MakeWork(call_, each); }, operation_)),
        execution_(std::make_unique<Execution>(call_, *work_)),
        started_(execution_->Prepare()) {}

  bool prepared() const { return started_.ok(); }
  void Launch() override {
    if (started_.ok()) started_ = execution_->Launch();
  }

  static Turn* TurnOf(const RunControl& control) {
    return control.high_priority ? nullptr : control.turn;
  }

  bool Ready() override { return !started_.ok() || !execution_ || execution_->KernelsEnded(); }

  absl::StatusOr<KernelTimes> Wait() override {
    // This may be another thread than the one that enqueued.
    started_.Update(ToStatus(ATTND_GPU(SetDevice)(call_.gpu.index), "choosing the device"));
    absl::StatusOr<KernelTimes> times = started_.ok() ? execution_->Finish() : started_;
    execution_.reset();
    const StreamPool::Loan slot = std::move(slot_);
    // What the call did get would stay in the pool, and leave the driver none for other needs.
    if (absl::IsResourceExhausted(times.status())) {
      slot->context->Reset();
      ATTND_GPU_CHECK(slot->context->Drain());
      ATTND_TRY(TrimPool(call_.gpu.index));
    }
    return times;
  }

 private:
  StreamPool::Loan slot_;
  const Operation operation_;
  const std::stop_token stop_;
  const Call call_;
  const std::unique_ptr<Work> work_;
  std::unique_ptr<Execution> execution_;
  absl::Status started_;
};

absl::StatusOr<Blocks> UploadList(StreamContext& context, std::span<void* const> blocks) {
  ATTND_ASSIGN(void* list,
               context.Upload(static_cast<const void*>(blocks.data()), blocks.size_bytes(), {}));
  return Blocks{.list = static_cast<void**>(list)};
}

class GpuDevice final : public Device {
 public:
  absl::Status Open(const Description& description, const BackendOptions& options) {
    gpu_.index = description.index;
    gpu_.multiprocessors = description.properties.multiProcessorCount;
    gpu_.flops_per_second = description.info.flops_per_second;
    for (const ScoreSpec& spec : description.score_kernels) {
      if (spec.runs_on(description.properties)) gpu_.score_kernels.push_back(spec);
    }
    gpu_.score_kernels.push_back(GeneralScoreKernel());
    gpu_.multiply_heads = description.multiply_heads;
    read_counters_ = description.read_counters;
    ATTND_GPU_TRY(SetDevice(gpu_.index));
    // Freed buffers stay in the pool, since mapping them again costs more than most kernels. A
    // high-priority call must not be made to wait for another's buffer.
    ATTND_GPU(MemPool_t) pool = nullptr;
    uint64_t keep = std::numeric_limits<uint64_t>::max();
    int never = 0;
    ATTND_GPU_TRY(DeviceGetDefaultMemPool(&pool, gpu_.index));
    ATTND_GPU_TRY(MemPoolSetAttribute(pool, ATTND_GPU(MemPoolAttrReleaseThreshold), &keep));
    ATTND_GPU_TRY(
        MemPoolSetAttribute(pool, ATTND_GPU(MemPoolReuseAllowInternalDependencies), &never));
    ATTND_GPU_CHECK(Create(gpu_.compute));
    ATTND_GPU_CHECK(Create(gpu_.overlap));
    ATTND_ASSIGN(weights_, WeightMemory::Open(gpu_.index));
    ATTND_TRY(ordinary_.Open(kLongCalls, false, options.poison_buffers));
    ATTND_TRY(high_priority_.Open(kShortCalls, true, options.poison_buffers));
    ATTND_TRY(staged_.Open(kStagedCalls, true, options.poison_buffers));
    // A step may be waiting for its page to be copied, beside a large transfer.
    return movers_.Open(2, true, options.poison_buffers);
  }

  std::unique_ptr<Completion> Enqueue(const Operation& operation,
                                      const RunControl& control) override {
    StreamPool& pool = control.high_priority ? high_priority_ : ordinary_;
    auto slot = pool.Borrow(gpu_.index, GpuCompletion::TurnOf(control) != nullptr);
    if (!slot.ok()) return std::make_unique<Completed>(slot.status());
    auto completion = std::make_unique<GpuCompletion>(gpu_, *std::move(slot), operation, control);
    completion->Launch();
    return completion;
  }

  std::unique_ptr<StagedOperation> Stage(const Operation& operation, uint32_t* flag,
                                         uint32_t value) override {
    StreamPool::Loan slot = staged_.TryBorrow(gpu_.index);
    void* word = nullptr;
    if (slot == nullptr || !IsPinned(flag, sizeof(*flag)) ||
        !ToStatus(ATTND_GPU(HostGetDevicePointer)(&word, flag, 0), "finding a flag").ok()) {
      return nullptr;
    }
    auto staged = std::make_unique<GpuCompletion>(gpu_, std::move(slot), operation,
                                                  RunControl{.high_priority = true}, word, value);
    if (!staged->prepared()) return nullptr;
    return staged;
  }

  // The stream context is given up between pieces, so that a step's page copy does not wait for all
  // of them.
  absl::StatusOr<std::unique_ptr<Weight>> Pack(DType dtype, int32_t outputs, int32_t inputs,
                                               const void* weight, const void* bias) override {
    constexpr int64_t kPieceBytes = int64_t{8} << 20;
    const WeightSource source{dtype, outputs, inputs, weight, bias};
    std::unique_ptr<DeviceWeight> packed;
    for (int64_t begin = 0; begin < source.bytes(); begin += kPieceBytes) {
      ATTND_ASSIGN(const StreamPool::Loan slot, movers_.Borrow(gpu_.index));
      StreamContext& context = *slot->context;
      if (packed == nullptr) {
        ATTND_ASSIGN(void* data, weights_->Allocate(source.bytes(), context.stream()));
        packed = std::make_unique<DeviceWeight>(weights_, data, source);
      }
      const absl::Status sent = context.Send(
          packed->data() + begin, std::min(kPieceBytes, source.bytes() - begin), {},
          [&](char* to, int64_t offset, int64_t size) { source.Read(to, begin + offset, size); });
      ATTND_GPU_CHECK(context.Drain());
      ATTND_TRY(sent);
    }
    return packed;
  }

  int64_t PackedBytes(DType dtype, int32_t outputs, int32_t inputs) const override {
    return WeightSource{dtype, outputs, inputs}.bytes();
  }

  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override {
    return AllocateZeros(gpu_.index, bytes);
  }

  absl::Status Gather(void* host, std::span<void* const> sources, int64_t bytes) override {
    return InPieces(sources, bytes,
                    [&](StreamContext& context, Blocks list, int64_t first, int64_t count) {
                      ATTND_ASSIGN(void* packed, context.Allocate(count * bytes));
                      ATTND_TRY(CopyAndWait(context, {.first = packed}, list, count, bytes));
                      return context.Download(static_cast<char*>(host) + first * bytes, packed,
                                              count * bytes, {});
                    });
  }

  absl::Status Scatter(std::span<void* const> targets, const void* host, int64_t bytes) override {
    return InPieces(
        targets, bytes, [&](StreamContext& context, Blocks list, int64_t first, int64_t count) {
          ATTND_ASSIGN(void* packed, context.Upload(static_cast<const char*>(host) + first * bytes,
                                                    count * bytes, {}));
          return CopyAndWait(context, list, {.first = packed}, count, bytes);
        });
  }

  absl::Status Copy(std::span<void* const> targets, std::span<void* const> sources,
                    int64_t bytes) override {
    return InPieces(
        targets, bytes, [&](StreamContext& context, Blocks list, int64_t first, int64_t count) {
          ATTND_ASSIGN(const Blocks from, UploadList(context, sources.subspan(first, count)));
          return CopyAndWait(context, list, from, count, bytes);
        });
  }

  std::unique_ptr<Buffer> Pin(std::span<char> host) override { return PinHost(gpu_.index, host); }

  absl::StatusOr<std::unique_ptr<Buffer>> OpenMemory(std::string_view handle, int64_t offset,
                                                     int64_t bytes) override {
    return OpenIpcMemory(gpu_.index, handle, offset, bytes);
  }

  absl::StatusOr<std::unique_ptr<Signal>> OpenSignal(std::string_view handle) override {
    return OpenIpcEvent(gpu_.index, handle);
  }

  // An error that has poisoned the context is the answer to every query.
  absl::Status Health() override {
    Error error = gpu_.fault;
    if (error == kSuccess) error = ATTND_GPU(SetDevice)(gpu_.index);
    if (error == kSuccess) error = ATTND_GPU(StreamQuery)(gpu_.compute.get());
    Forget(error);
    if (error == kSuccess || error == ATTND_GPU(ErrorNotReady)) return absl::OkStatus();
    return absl::InternalError(ATTND_GPU(GetErrorString)(error));
  }

  absl::StatusOr<std::vector<CacheCounts>> ReadCounters() override {
    return read_counters_ ? read_counters_() : Device::ReadCounters();
  }

 private:
  absl::Status CopyAndWait(StreamContext& context, Blocks targets, Blocks sources, int64_t count,
                           int64_t bytes) {
    if (count * bytes == 0) return absl::OkStatus();
    ATTND_GPU_CHECK(LaunchCopy(targets, sources, count, bytes, context.stream()));
    return gpu_.NoteWait(context.Drain());
  }

  // Calls move(context, list, first, count) on pieces of `blocks`. They fit the stream
  // context's own memory, so that pages can be read off a GPU that pools have filled, and other
  // work can pass between them.
  template <typename Move>
  absl::Status InPieces(std::span<void* const> blocks, int64_t bytes, Move move) {
    const int64_t step = std::max<int64_t>(1, StreamContext::kArenaBytes * 3 / 4 / (bytes + 16));
    for (int64_t first = 0; first < std::ssize(blocks); first += step) {
      const int64_t count = std::min(step, std::ssize(blocks) - first);
      ATTND_ASSIGN(const StreamPool::Loan slot, movers_.Borrow(gpu_.index));
      ATTND_ASSIGN(const Blocks list, UploadList(*slot->context, blocks.subspan(first, count)));
      ATTND_TRY(move(*slot->context, list, first, count));
    }
    return absl::OkStatus();
  }

  Gpu gpu_;
  decltype(Description::read_counters) read_counters_;
  std::shared_ptr<WeightMemory> weights_;
  StreamPool ordinary_;
  StreamPool high_priority_;
  StreamPool staged_;
  StreamPool movers_;
};

}  // namespace

Backend Offer(const Description& gpu) {
  Backend backend{.device = gpu.info};
  backend.device.model = gpu.properties.name;
  backend.device.memory_bytes = static_cast<int64_t>(gpu.properties.totalGlobalMem);
  backend.device.integrated = gpu.properties.integrated != 0;
  backend.device.concurrent_calls = kLongCalls;
  backend.device.short_calls_in_flight = kShortCalls;
  for (const KernelSpec& spec : gpu.kernels) {
    if (!spec.runs_on(gpu.properties)) continue;
    backend.kernels.push_back(std::make_unique<DeviceKernel>(spec));
  }
  for (const ProjectionSpec& spec : gpu.projection_kernels) {
    if (!spec.runs_on(gpu.properties)) continue;
    backend.projection_kernels.push_back(
        std::make_unique<DeviceProjectionKernel>(spec, gpu.properties.multiProcessorCount));
  }
  return backend;
}

absl::StatusOr<Backend> OpenDevice(const Description& gpu, const BackendOptions& options) {
  Backend backend = Offer(gpu);
  auto device = std::make_shared<GpuDevice>();
  ATTND_TRY(device->Open(gpu, options));
  backend.runtime = std::move(device);
  return backend;
}

}  // namespace attnd::gpu
