#include "client/cpp/state/staging.h"

#include <algorithm>
#include <bit>

#include "client/cpp/base/cuda.h"

namespace attnd::client {
namespace {

constexpr int kHost = TensorView::kHost;
constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kAlignment = 256;
// A host region takes at most half of a call that is not small. A larger part goes through the
// socket, which takes no memory.
constexpr int64_t kSmallCall = 16 * kMiB;
constexpr int64_t kMostOnHost = 64 * kMiB;
// Each part of a call on a GPU that two processes share costs two switches between them.
constexpr int64_t kMostOnGpu = 1152 * kMiB;
// Shorter stretches are quicker to gather than to send one by one.
constexpr int64_t kLeastRun = 256;

using Member = TensorView Tensors::*;
constexpr std::array<Member, 5> kMembers = {&Tensors::q, &Tensors::k, &Tensors::v, &Tensors::out,
                                            &Tensors::lse};
constexpr size_t kInputs = 3;

int64_t AlignedUp(int64_t bytes, int64_t unit = kAlignment) {
  return (bytes + unit - 1) / unit * unit;
}

// One of the views that are on a GPU, if any is.
const TensorView& PlaceOf(const Tensors& tensors) {
  return tensors.*std::ranges::max(kMembers, {}, [&](Member each) { return (tensors.*each).gpu; });
}

// Copies those of some members that have been given another place.
absl::Status CopyMoved(const Tensors& from, const Tensors& to, std::span<const Member> members) {
  for (const Member each : members) {
    if ((from.*each).data != (to.*each).data) ATTND_TRY(Copy(from.*each, to.*each));
  }
  return absl::OkStatus();
}

}  // namespace

Operands Operands::Inline(const Tensors& tensors) {
  return {.inputs = {Operand::Of(tensors.q), Operand::Of(tensors.k), Operand::Of(tensors.v)},
          .out = tensors.out,
          .lse = tensors.lse};
}

void Operands::Encode(std::array<int, 3> numbers, int regions_number, RegionGuard& guard,
                      Encoder& encoder) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (numbers[i] != 0) guard.Encode(numbers[i], inputs[i], encoder);
  }
  guard.Stamp(regions);
  if (regions.ByteSizeLong() > 0) encoder.AddField(regions_number, regions);
}

absl::StatusOr<Staging::Area*> Staging::Reserve(int gpu, const std::string& device, int64_t bytes,
                                                const Budget& budget) {
  Area& area = areas_[gpu];
  const bool suits = area.shared != nullptr && (device.empty() || device == area.device);
  if (!suits || area.shared->region.size() < bytes) {
    // Registering takes time, so small regions double.
    const int64_t size = bytes > 16 * kMiB ? AlignedUp(bytes, 2 * kMiB)
                                           : std::bit_ceil<uint64_t>(std::max(bytes, 2 * kMiB));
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
                                          absl::FunctionRef<absl::Status(Operands&)> send) {
  std::array<std::shared_ptr<SharedMemory>, kMembers.size()> homes;
  int64_t wanted = 0;
  for (size_t i = 0; i < homes.size(); ++i) {
    const TensorView& view = tensors.*kMembers[i];
    if (view.gpu == gpu && view.bytes() > 0) homes[i] = sharing_.Holding(view);
    if (homes[i] == nullptr) wanted += AlignedUp(view.bytes());
  }
  Area* area = nullptr;
  if (wanted > 0) {
    if (wanted > most_bytes) return false;
    ATTND_ASSIGN(area, Reserve(gpu, device, wanted, budget));
    if (area == nullptr) return false;
  }

  void* const stream = PlaceOf(tensors).stream;
  Tensors staged = tensors;
  Operands operands = Operands::Inline(tensors);
  for (size_t i = 0, used = 0; i < homes.size(); ++i) {
    TensorView& view = staged.*kMembers[i];
    if (view.bytes() == 0) continue;
    if (homes[i] == nullptr) {
      homes[i] = area->shared;
      view = TensorView::Dense(view.dtype, view.shape, area->shared->memory.get() + used);
      view.gpu = gpu;
      view.stream = stream;
      used += AlignedUp(view.bytes());
    }
    v1::RegionSlice& slice =
        i < kInputs    ? *operands.inputs[i].emplace(Operand{HeaderOf(view)}).header.mutable_slice()
        : i == kInputs ? *operands.regions.mutable_out()
                       : *operands.regions.mutable_lse();
    slice = homes[i]->region.Slice(view.data - homes[i]->memory.get(), view.bytes());
    if (i >= kInputs) (i == kInputs ? operands.out : operands.lse) = {};
  }

  const auto inputs = std::span(kMembers).first(kInputs);
  const auto outputs = std::span(kMembers).subspan(kInputs);
  if (gpu == kHost) {
    ATTND_TRY(CopyMoved(tensors, staged, inputs));
    ATTND_TRY(send(operands));
    ATTND_TRY(CopyMoved(staged, tensors, outputs));
    return true;
  }
  ATTND_TRY(cuda::On(gpu, [&]() -> absl::Status {
    // The last call's outputs may still be on their way out, on another stream.
    if (area != nullptr && area->read) ATTND_TRY(cuda::await_event(stream, area->read.get(), 0));
    ATTND_TRY(CopyMoved(tensors, staged, inputs));
    ATTND_TRY(cuda::synchronize(stream));
    ATTND_TRY(send(operands));
    if (area == nullptr) return absl::OkStatus();
    ATTND_TRY(CopyMoved(staged, tensors, outputs));
    if (!area->read) {
      ATTND_ASSIGN(area->read, cuda::NewEvent(cuda::kEventWithoutTiming));
    }
    return cuda::record_event(area->read.get(), stream);
  }));
  return true;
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
  ATTND_TRY(CopyMoved(tensors, staged, std::span(kMembers).first(kInputs)));
  Operands operands = Operands::Inline(staged);
  ATTND_TRY(send(operands));
  return CopyMoved(staged, tensors, std::span(kMembers).subspan(kInputs));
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
  if (bytes > kSmallCall && PlaceOf(tensors).gpu == kHost && sharing_.MayShare(kHost, 0) &&
      sharing_.Holding(tensors.q) == nullptr) {
    limits.bytes = std::min({limits.bytes, bytes / 5, kMostOnHost / 2});
  }
  return limits;
}

}  // namespace attnd::client
