#include "client/cpp/state/staged_tensors.h"

#include <algorithm>
#include <bit>
#include <span>

namespace attnd::client {
namespace {

absl::Status CopyMoved(const Tensors& from, const Tensors& to,
                       std::span<TensorView Tensors::* const> members) {
  for (const auto each : members) {
    if ((from.*each).data != (to.*each).data) ATTND_TRY(Copy(from.*each, to.*each));
  }
  return absl::OkStatus();
}

}  // namespace

Operands Operands::Inline(const Tensors& tensors) {
  return {.inputs = {Operand::Of(tensors.q), Operand::Of(tensors.k), Operand::Of(tensors.v),
                     Operand::Of(tensors.indices), Operand::Of(tensors.bias),
                     Operand::Of(tensors.weights)},
          .out = tensors.out,
          .lse = tensors.lse};
}

void Operands::Encode(std::array<int, kInputs> numbers, int regions_number, RegionGuard& guard,
                      Encoder& encoder) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (numbers[i] != 0) guard.Encode(numbers[i], inputs[i], encoder);
  }
  guard.Stamp(regions);
  if (regions.ByteSizeLong() > 0) encoder.AddField(regions_number, regions);
}

// Registering takes time, so small areas double.
int64_t AreaSizeFor(int64_t bytes) {
  constexpr int64_t kUnit = 2 << 20;
  return bytes > 8 * kUnit ? AlignedUp(bytes, kUnit)
                           : static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(bytes, kUnit)));
}

absl::Status CopyInputs(const Tensors& given, const Tensors& staged) {
  return CopyMoved(given, staged, std::span(kMembers).first(kInputs));
}

absl::Status CopyOutputs(const Tensors& staged, const Tensors& given) {
  return CopyMoved(staged, given, std::span(kMembers).subspan(kInputs));
}

StagedTensors::StagedTensors(const Tensors& tensors, int gpu, Sharing* sharing)
    : given(tensors), staged(tensors) {
  for (size_t i = 0; i < homes.size(); ++i) {
    const TensorView& view = given.*kMembers[i];
    if (sharing != nullptr && view.gpu == gpu && view.bytes() > 0)
      homes[i] = sharing->Holding(view);
    if (homes[i] == nullptr) wanted += AlignedUp(view.bytes());
    if (i < kInputs) input_bytes = wanted;
  }
}

Operands StagedTensors::Place(char* area, const v1::RegionSlice& region, int gpu) {
  Operands operands = Operands::Inline(given);
  void* const stream = PlaceOf(given).stream;
  int64_t used = 0;
  for (size_t i = 0; i < homes.size(); ++i) {
    TensorView& view = staged.*kMembers[i];
    if (view.bytes() == 0) continue;
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): Inline has each input that has bytes.
    v1::RegionSlice& slice = i < kInputs ? *operands.inputs[i].value().header.mutable_slice()
                             : i == kOut ? *operands.regions.mutable_out()
                                         : *operands.regions.mutable_lse();
    if (i >= kInputs) (i == kOut ? operands.out : operands.lse) = {};
    if (homes[i] != nullptr) {
      slice = homes[i]->region.Slice(view.data - homes[i]->memory.get(), view.bytes());
      continue;
    }
    view = TensorView::Dense(view.dtype, view.shape, area + used);
    view.gpu = gpu;
    view.stream = stream;
    slice = region;
    slice.set_offset(used);
    slice.set_size(view.bytes());
    used += AlignedUp(view.bytes());
  }
  return operands;
}

}  // namespace attnd::client
