#include "client/cpp/state/staging.h"

#include <algorithm>

#include "client/cpp/base/cuda.h"

namespace attnd::client {
namespace {

constexpr int kHost = TensorView::kHost;
constexpr int64_t kMiB = 1 << 20;
// A host region takes at most half of a call that is not small. A larger part goes through the
// socket, which takes no memory.
constexpr int64_t kSmallCall = 16 * kMiB;
constexpr int64_t kMostOnHost = 64 * kMiB;
// Each part of a call on a GPU that two processes share costs two switches between them.
constexpr int64_t kMostOnGpu = 1152 * kMiB;
// Shorter stretches are quicker to gather than to send one by one.
constexpr int64_t kLeastRun = 256;

}  // namespace

absl::StatusOr<Staging::Area*> Staging::Reserve(int gpu, const std::string& device, int64_t bytes,
                                                const Budget& budget) {
  Area& area = areas_[gpu];
  const bool suits = area.shared != nullptr && (device.empty() || device == area.device);
  if (!suits || area.shared->region.size() < bytes) {
    const int64_t size = AreaSizeFor(bytes);
    if (!sharing_.MayShare(gpu, size)) return nullptr;
    ATTND_ASSIGN(const std::string name, NameOfGpu(*sharing_.server(), gpu, device, budget));
    if (gpu != kHost && name.empty()) return nullptr;
    area = {.device = name};
    ATTND_ASSIGN(area.shared, sharing_.Share(gpu, name, size, budget));
    if (area.shared == nullptr) return nullptr;
  }
  if (area.shared->region.busy()) {
    const auto generations = sharing_.server()->regions().Find(area.shared->region.handle());
    ATTND_TRY(generations->Reach(generations->wanted, *sharing_.server(), budget));
  }
  return &area;
}

absl::StatusOr<bool> Staging::RunInRegion(const Tensors& tensors, int gpu,
                                          const std::string& device, int64_t most_bytes,
                                          const Budget& budget,
                                          absl::FunctionRef<absl::Status(Operands&)> send,
                                          bool in_stream) {
  StagedTensors placed(tensors, gpu, in_stream ? nullptr : &sharing_);
  Area* area = nullptr;
  if (placed.wanted > 0) {
    if (placed.wanted > most_bytes) return false;
    ATTND_ASSIGN(area, Reserve(gpu, device, placed.wanted, budget));
    if (area == nullptr) return false;
  }
  Operands operands = area == nullptr ? placed.Place(nullptr, {}, gpu)
                                      : placed.Place(area->shared->memory.get(),
                                                     area->shared->region.Slice(0, 0), gpu);
  const Tensors& staged = placed.staged;
  if (gpu == kHost) {
    ATTND_TRY(CopyInputs(tensors, staged));
    ATTND_TRY(send(operands));
    ATTND_TRY(CopyOutputs(staged, tensors));
    return true;
  }
  void* const stream = PlaceOf(tensors).stream;
  ATTND_TRY(cuda::On(gpu, [&]() -> absl::Status {
    // The last call's outputs may still be on their way out, on another stream.
    if (area != nullptr && area->read) ATTND_TRY(cuda::await_event(stream, area->read.get(), 0));
    ATTND_TRY(CopyInputs(tensors, staged));
    constexpr unsigned char kByteOfNan = 0xff;
    ATTND_TRY(in_stream ? cuda::fill(staged.out.data, kByteOfNan,
                                     placed.wanted - placed.input_bytes, stream)
                        : cuda::synchronize(stream));
    ATTND_TRY(send(operands));
    if (area == nullptr) return absl::OkStatus();
    ATTND_TRY(CopyOutputs(staged, tensors));
    if (!area->read) {
      ATTND_ASSIGN(area->read, cuda::NewEvent(cuda::kEventWithoutTiming));
    }
    ATTND_TRY(cuda::record_event(area->read.get(), stream));
    if (in_stream) cuda::NoteUnawaitedWork(gpu, area->read);
    return absl::OkStatus();
  }));
  return true;
}

absl::StatusOr<bool> Staging::RunInStream(const Tensors& tensors, const std::string& device,
                                          const Budget& budget,
                                          absl::FunctionRef<absl::Status(Operands&)> send) {
  return RunInRegion(tensors, tensors.q.gpu, device, kMostOnGpu, budget, send, true);
}

absl::Status Staging::RunInline(const Tensors& tensors,
                                absl::FunctionRef<absl::Status(Operands&)> send) {
  Tensors staged = tensors;
  std::array<std::unique_ptr<char[]>, kMembers.size()> memory;
  for (size_t i = 0; i < memory.size(); ++i) {
    TensorView& view = staged.*kMembers[i];
    if (view.bytes() == 0) continue;
    if (view.gpu == kHost && RunBytes(view) >= std::min(view.bytes(), kLeastRun)) continue;
    memory[i] = std::make_unique_for_overwrite<char[]>(view.bytes());
    view = TensorView::Dense(view.dtype, view.shape, memory[i].get());
  }
  ATTND_TRY(CopyInputs(tensors, staged));
  Operands operands = Operands::Inline(staged);
  ATTND_TRY(send(operands));
  return CopyOutputs(staged, tensors);
}

absl::Status Staging::Run(const Tensors& tensors, int64_t call_bytes, const Device& device,
                          const Budget& budget, absl::FunctionRef<absl::Status(Operands&)> send) {
  if (!sharing_.server()->settings()->options.regions) return RunInline(tensors, send);
  if (const int gpu = PlaceOf(tensors).gpu; gpu != kHost && device) {
    ATTND_ASSIGN(const bool done, RunInRegion(tensors, gpu, *device, INT64_MAX, budget, send));
    if (done) return absl::OkStatus();
  }
  const int64_t most = std::clamp(call_bytes / 2, kSmallCall, kMostOnHost);
  ATTND_ASSIGN(const bool done, RunInRegion(tensors, kHost, "", most, budget, send));
  return done ? absl::OkStatus() : RunInline(tensors, send);
}

absl::StatusOr<PartLimits> Staging::Widen(PartLimits limits, const Tensors& tensors,
                                          const Device& device, int64_t other_bytes,
                                          const Budget& budget) {
  const int gpu = PlaceOf(tensors).gpu;
  if (gpu == kHost || !device || other_bytes > limits.bytes / 4) return limits;
  const int64_t bytes = BytesOf(tensors) + std::ssize(kMembers) * kAlignment;
  if (sharing_.Holding(tensors.q) == nullptr) {
    ATTND_ASSIGN(const Area* area, Reserve(gpu, *device, std::min(bytes, kMostOnGpu), budget));
    if (area == nullptr) return limits;
  }
  // The limit is for a request, and again for its response.
  limits.bytes = bytes <= kMostOnGpu ? INT64_MAX / 4 : kMostOnGpu / 2;
  return limits;
}

PartLimits Staging::Narrow(PartLimits limits, const Tensors& tensors) {
  const int64_t bytes = BytesOf(tensors);
  const int64_t narrow = std::min(bytes / 5, kMostOnHost / 2);
  // Each part may need all of a bias that is broadcast, and would then have room for little else.
  if (bytes > kSmallCall && tensors.bias.bytes() <= narrow / 2 && PlaceOf(tensors).gpu == kHost &&
      sharing_.MayShare(kHost, 0) && sharing_.Holding(tensors.q) == nullptr) {
    limits.bytes = std::min(limits.bytes, narrow);
  }
  return limits;
}

}  // namespace attnd::client
