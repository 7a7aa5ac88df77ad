#include "kernels/gpu/device.h"

#include <algorithm>
#include <limits>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/gpu/attention.h"
#include "kernels/gpu/memory.h"
#include "kernels/gpu/projections.h"
#include "kernels/gpu/weight.h"

namespace attnd::gpu {
namespace {

// One call can copy in, a second compute and a third copy out.
constexpr int kLongCalls = 3;
// The tables that a stream context keeps, on the GPU and on the host. Spare stream contexts may be
// many.
constexpr int64_t kTableBytes = int64_t{32} << 20;
constexpr int64_t kSpareTableBytes = int64_t{1} << 20;

struct StreamSlot {
  explicit StreamSlot(std::unique_ptr<StreamContext> opened)
      : context(std::move(opened)), tables(*context) {}

  std::unique_ptr<StreamContext> context;
  TableCache tables;
  bool spare = false;  // Opened for a call that passes others.
};

// Stream contexts of one kind. Thread-safe.
class StreamPool {
 public:
  absl::Status Open(int count, bool high_priority, bool poison) {
    poison_ = poison;
    for (int i = 0; i < count; ++i) {
      ATTND_ASSIGN(std::unique_ptr<StreamContext> context,
                   StreamContext::Open(high_priority, poison));
      idle_.push_back(std::make_unique<StreamSlot>(std::move(context)));
    }
    return absl::OkStatus();
  }

  // Waits for a free slot on GPU `device`, and returns body(slot). The calls that hold the
  // slots may be waiting for one that has a Turn, so that one gets a spare slot, memory permitting.
  template <typename Body>
  auto Use(int device, Body body, bool has_turn = false)
      -> decltype(body(std::declval<StreamSlot&>())) {
    ATTND_GPU_TRY(SetDevice(device));
    std::unique_ptr<StreamSlot> slot = has_turn ? TakeOrOpen() : Take();
    const absl::Cleanup give_back = [&] {
      slot->context->Reset();
      slot->tables.Trim(slot->spare ? kSpareTableBytes : kTableBytes);
      const absl::MutexLock lock(&mutex_);
      const auto place = slot->spare ? idle_.begin() : idle_.end();
      idle_.insert(place, std::move(slot));
    };
    return body(*slot);
  }

 private:
  std::unique_ptr<StreamSlot> Take() {
    const auto has_slot = [this] { return !idle_.empty(); };
    const absl::MutexLock lock(&mutex_, absl::Condition(&has_slot));
    return Pop();
  }

  std::unique_ptr<StreamSlot> TakeOrOpen() {
    if (const absl::MutexLock lock(&mutex_); !idle_.empty()) return Pop();
    absl::StatusOr<std::unique_ptr<StreamContext>> context = StreamContext::Open(false, poison_);
    if (!context.ok()) return Take();
    auto slot = std::make_unique<StreamSlot>(*std::move(context));
    slot->spare = true;
    return slot;
  }

  std::unique_ptr<StreamSlot> Pop() {
    std::unique_ptr<StreamSlot> slot = std::move(idle_.back());
    idle_.pop_back();
    return slot;
  }

  bool poison_ = false;
  absl::Mutex mutex_;
  std::vector<std::unique_ptr<StreamSlot>> idle_;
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
    read_counters_ = description.read_counters;
    ATTND_GPU_TRY(SetDevice(gpu_.index));
    // Freed buffers stay in the pool, since mapping them again costs more than most kernels. An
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
    ATTND_TRY(high_priority_.Open(1, true, options.poison_buffers));
    // A step may be waiting for its page to be copied, beside a large transfer.
    return movers_.Open(2, true, options.poison_buffers);
  }

  absl::StatusOr<KernelTimes> Run(const Problem& problem, const Tensors& tensors,
                                  std::span<const Pass> passes,
                                  const RunControl& control) override {
    return OnStream(control, [&](const Call& call) {
      Attention attention(call, problem, tensors, passes);
      return Execute(call, attention);
    });
  }

  absl::StatusOr<KernelTimes> Project(const BoundProjection& product,
                                      std::span<const TokenRows> rows,
                                      const RunControl& control) override {
    return OnStream(control, [&](const Call& call) { return ExecuteProduct(call, product, rows); });
  }

  absl::StatusOr<KernelTimes> RunLayer(const Problem& problem, const Tensors& tensors,
                                       std::span<const Pass> passes, const FusedLayer& layer,
                                       const RunControl& control) override {
    return OnStream(control, [&](const Call& call) {
      return ExecuteLayer(call, problem, tensors, passes, layer);
    });
  }

  // The stream context is given up between pieces, so that a step's page copy does not wait for all
  // of them.
  absl::StatusOr<std::unique_ptr<Weight>> Pack(DType dtype, int32_t outputs, int32_t inputs,
                                               const void* weight, const void* bias) override {
    constexpr int64_t kPieceBytes = int64_t{8} << 20;
    const WeightSource source{dtype, outputs, inputs, weight, bias};
    std::unique_ptr<DeviceWeight> packed;
    for (int64_t begin = 0; begin < source.bytes(); begin += kPieceBytes) {
      ATTND_TRY(movers_.Use(gpu_.index, [&](StreamSlot& slot) -> absl::Status {
        StreamContext& context = *slot.context;
        if (packed == nullptr) {
          ATTND_ASSIGN(void* data, weights_->Allocate(source.bytes(), context.stream()));
          packed = std::make_unique<DeviceWeight>(weights_, data, source);
        }
        absl::Status sent = context.Send(
            packed->data() + begin, std::min(kPieceBytes, source.bytes() - begin), {},
            [&](char* to, int64_t offset, int64_t size) { source.Read(to, begin + offset, size); });
        ATTND_GPU_CHECK(context.Drain());
        return sent;
      }));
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
  template <typename Body>
  absl::StatusOr<KernelTimes> OnStream(const RunControl& control, Body body) {
    auto& slots = control.high_priority ? high_priority_ : ordinary_;
    Turn* const turn = control.high_priority ? nullptr : control.turn;
    const Seconds piece = turn == nullptr ? Seconds() : control.piece;
    const auto on_slot = [&](StreamSlot& slot) -> absl::StatusOr<KernelTimes> {
      auto times = body(Call{gpu_, *slot.context, slot.tables, control.stop, turn, piece});
      // What the call did get would stay in the pool, and leave the driver none for other needs.
      if (absl::IsResourceExhausted(times.status())) {
        slot.context->Reset();
        ATTND_GPU_CHECK(slot.context->Drain());
        ATTND_TRY(TrimPool(gpu_.index));
      }
      return times;
    };
    return slots.Use(gpu_.index, on_slot, turn != nullptr);
  }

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
      ATTND_TRY(movers_.Use(gpu_.index, [&](StreamSlot& slot) -> absl::Status {
        ATTND_ASSIGN(const Blocks list, UploadList(*slot.context, blocks.subspan(first, count)));
        return move(*slot.context, list, first, count);
      }));
    }
    return absl::OkStatus();
  }

  Gpu gpu_;
  decltype(Description::read_counters) read_counters_;
  std::shared_ptr<WeightMemory> weights_;
  StreamPool ordinary_;
  StreamPool high_priority_;
  StreamPool movers_;
};

}  // namespace

Backend Offer(const Description& gpu) {
  Backend backend{.device = gpu.info};
  backend.device.model = gpu.properties.name;
  backend.device.memory_bytes = static_cast<int64_t>(gpu.properties.totalGlobalMem);
  backend.device.integrated = gpu.properties.integrated != 0;
  backend.device.concurrent_calls = kLongCalls;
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
