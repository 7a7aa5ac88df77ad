#include "kernels/gpu/device.h"

#include <algorithm>
#include <limits>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/gpu/attention.h"
#include "kernels/gpu/memory.h"
#include "kernels/gpu/products.h"
#include "kernels/gpu/weight.h"

namespace attnd::gpu {
namespace {

// One call can copy in, a second compute and a third copy out.
constexpr int kLanes = 3;
// The tables that a lane keeps, on the GPU and on the host. Spare lanes may be many.
constexpr int64_t kTableBytes = int64_t{32} << 20;
constexpr int64_t kSpareTableBytes = int64_t{1} << 20;

struct Seat {
  explicit Seat(std::unique_ptr<Lane> opened) : lane(std::move(opened)), tables(*lane) {}

  std::unique_ptr<Lane> lane;
  TableCache tables;
  bool spare = false;  // Opened for a call that passes others.
};

// Lanes of one kind. Thread-safe.
class Seats {
 public:
  absl::Status Open(int count, bool urgent, bool poison) {
    poison_ = poison;
    for (int i = 0; i < count; ++i) {
      ATTND_ASSIGN(std::unique_ptr<Lane> lane, Lane::Open(urgent, poison));
      idle_.push_back(std::make_unique<Seat>(std::move(lane)));
    }
    return absl::OkStatus();
  }

  // Waits for a free seat on GPU `device`, and returns body(seat). The calls that hold the
  // seats may be waiting for one that has a Turn, so that one gets a spare seat, memory permitting.
  template <typename Body>
  auto Use(int device, Body body, bool has_turn = false) -> decltype(body(std::declval<Seat&>())) {
    ATTND_GPU_TRY(SetDevice(device));
    std::unique_ptr<Seat> seat = has_turn ? TakeOrOpen() : Take();
    const absl::Cleanup give_back = [&] {
      seat->lane->Reset();
      seat->tables.Trim(seat->spare ? kSpareTableBytes : kTableBytes);
      const absl::MutexLock lock(&mutex_);
      const auto place = seat->spare ? idle_.begin() : idle_.end();
      idle_.insert(place, std::move(seat));
    };
    return body(*seat);
  }

 private:
  std::unique_ptr<Seat> Take() {
    const auto has_seat = [this] { return !idle_.empty(); };
    const absl::MutexLock lock(&mutex_, absl::Condition(&has_seat));
    return Pop();
  }

  std::unique_ptr<Seat> TakeOrOpen() {
    if (const absl::MutexLock lock(&mutex_); !idle_.empty()) return Pop();
    absl::StatusOr<std::unique_ptr<Lane>> lane = Lane::Open(false, poison_);
    if (!lane.ok()) return Take();
    auto seat = std::make_unique<Seat>(*std::move(lane));
    seat->spare = true;
    return seat;
  }

  std::unique_ptr<Seat> Pop() {
    std::unique_ptr<Seat> seat = std::move(idle_.back());
    idle_.pop_back();
    return seat;
  }

  bool poison_ = false;
  absl::Mutex mutex_;
  std::vector<std::unique_ptr<Seat>> idle_;
};

absl::StatusOr<Blocks> UploadList(Lane& lane, std::span<void* const> blocks) {
  ATTND_ASSIGN(void* list,
               lane.Upload(static_cast<const void*>(blocks.data()), blocks.size_bytes(), {}));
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
    // urgent call must not be made to wait for another's buffer.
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
    ATTND_TRY(ordinary_.Open(kLanes, false, options.poison_buffers));
    ATTND_TRY(urgent_.Open(1, true, options.poison_buffers));
    // A step may be waiting for its page to be copied, beside a large transfer.
    return movers_.Open(2, true, options.poison_buffers);
  }

  absl::StatusOr<KernelTimes> Run(const Problem& problem, const Tensors& tensors,
                                  std::span<const Pass> passes,
                                  const RunControl& control) override {
    return OnLane(control, [&](const Call& call) {
      Attention attention(call, problem, tensors, passes);
      return Execute(call, attention);
    });
  }

  absl::StatusOr<KernelTimes> Project(const Product& product, std::span<const TokenRows> rows,
                                      const RunControl& control) override {
    return OnLane(control, [&](const Call& call) { return ExecuteProduct(call, product, rows); });
  }

  absl::StatusOr<KernelTimes> RunLayer(const Problem& problem, const Tensors& tensors,
                                       std::span<const Pass> passes, const FusedLayer& layer,
                                       const RunControl& control) override {
    return OnLane(control, [&](const Call& call) {
      return ExecuteLayer(call, problem, tensors, passes, layer);
    });
  }

  // The lane is given up between pieces, so that a step's page copy does not wait for all of them.
  absl::StatusOr<std::unique_ptr<Weight>> Pack(DType dtype, int32_t outputs, int32_t inputs,
                                               const void* weight, const void* bias) override {
    constexpr int64_t kPieceBytes = int64_t{8} << 20;
    const WeightSource source{dtype, outputs, inputs, weight, bias};
    std::unique_ptr<DeviceWeight> packed;
    for (int64_t begin = 0; begin < source.bytes(); begin += kPieceBytes) {
      ATTND_TRY(movers_.Use(gpu_.index, [&](Seat& seat) -> absl::Status {
        Lane& lane = *seat.lane;
        if (packed == nullptr) {
          ATTND_ASSIGN(void* data, weights_->Allocate(source.bytes(), lane.stream()));
          packed = std::make_unique<DeviceWeight>(weights_, data, source);
        }
        absl::Status sent = lane.Send(
            packed->data() + begin, std::min(kPieceBytes, source.bytes() - begin), {},
            [&](char* to, int64_t offset, int64_t size) { source.Read(to, begin + offset, size); });
        ATTND_GPU_CHECK(lane.Drain());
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
    return InPieces(sources, bytes, [&](Lane& lane, Blocks list, int64_t first, int64_t count) {
      ATTND_ASSIGN(void* packed, lane.Allocate(count * bytes));
      ATTND_TRY(CopyAndWait(lane, {.first = packed}, list, count, bytes));
      return lane.Download(static_cast<char*>(host) + first * bytes, packed, count * bytes, {});
    });
  }

  absl::Status Scatter(std::span<void* const> targets, const void* host, int64_t bytes) override {
    return InPieces(targets, bytes, [&](Lane& lane, Blocks list, int64_t first, int64_t count) {
      ATTND_ASSIGN(void* packed,
                   lane.Upload(static_cast<const char*>(host) + first * bytes, count * bytes, {}));
      return CopyAndWait(lane, list, {.first = packed}, count, bytes);
    });
  }

  absl::Status Copy(std::span<void* const> targets, std::span<void* const> sources,
                    int64_t bytes) override {
    return InPieces(targets, bytes, [&](Lane& lane, Blocks list, int64_t first, int64_t count) {
      ATTND_ASSIGN(const Blocks from, UploadList(lane, sources.subspan(first, count)));
      return CopyAndWait(lane, list, from, count, bytes);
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
  absl::StatusOr<KernelTimes> OnLane(const RunControl& control, Body body) {
    auto& seats = control.urgent ? urgent_ : ordinary_;
    Turn* const turn = control.urgent ? nullptr : control.turn;
    const Seconds piece = turn == nullptr ? Seconds() : control.piece;
    const auto on_seat = [&](Seat& seat) -> absl::StatusOr<KernelTimes> {
      auto times = body(Call{gpu_, *seat.lane, seat.tables, control.stop, turn, piece});
      // What the call did get would stay in the pool, and leave the driver none for other needs.
      if (absl::IsResourceExhausted(times.status())) {
        seat.lane->Reset();
        ATTND_GPU_CHECK(seat.lane->Drain());
        ATTND_TRY(TrimPool(gpu_.index));
      }
      return times;
    };
    return seats.Use(gpu_.index, on_seat, turn != nullptr);
  }

  absl::Status CopyAndWait(Lane& lane, Blocks targets, Blocks sources, int64_t count,
                           int64_t bytes) {
    if (count * bytes == 0) return absl::OkStatus();
    ATTND_GPU_CHECK(LaunchCopy(targets, sources, count, bytes, lane.stream()));
    return gpu_.NoteWait(lane.Drain());
  }

  // Calls move(lane, list, first, count) on pieces of `blocks`. They fit the lane's own memory, so
  // that pages can be read off a GPU that pools have filled, and other work can pass between them.
  template <typename Move>
  absl::Status InPieces(std::span<void* const> blocks, int64_t bytes, Move move) {
    const int64_t step = std::max<int64_t>(1, Lane::kArenaBytes * 3 / 4 / (bytes + 16));
    for (int64_t first = 0; first < std::ssize(blocks); first += step) {
      const int64_t count = std::min(step, std::ssize(blocks) - first);
      ATTND_TRY(movers_.Use(gpu_.index, [&](Seat& seat) -> absl::Status {
        ATTND_ASSIGN(const Blocks list, UploadList(*seat.lane, blocks.subspan(first, count)));
        return move(*seat.lane, list, first, count);
      }));
    }
    return absl::OkStatus();
  }

  Gpu gpu_;
  decltype(Description::read_counters) read_counters_;
  std::shared_ptr<WeightMemory> weights_;
  Seats ordinary_;
  Seats urgent_;
  Seats movers_;
};

}  // namespace

Backend Offer(const Description& gpu) {
  Backend backend{.device = gpu.info};
  backend.device.model = gpu.properties.name;
  backend.device.memory_bytes = static_cast<int64_t>(gpu.properties.totalGlobalMem);
  backend.device.integrated = gpu.properties.integrated != 0;
  backend.device.lanes = kLanes;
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
