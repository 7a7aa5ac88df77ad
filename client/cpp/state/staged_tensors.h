// Where each tensor of one call lies for the server.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "client/cpp/state/sharing.h"

namespace attnd::client {

// A call's tensors as they travel.
struct Operands {
  // Views on the host go in the request and come from the response.
  static Operands Inline(const Tensors& tensors);

  // Adds the inputs as the fields `numbers`, but for those that are 0, and the regions as
  // `regions_number`.
  void Encode(std::array<int, kInputs> numbers, int regions_number, RegionGuard& guard,
              Encoder& encoder);

  std::array<std::optional<Operand>, kInputs> inputs;
  v1::RegionUse regions;
  TensorView out;
  TensorView lse;
};

inline constexpr int64_t kAlignment = 256;

inline int64_t AlignedUp(int64_t bytes, int64_t unit = kAlignment) {
  return (bytes + unit - 1) / unit * unit;
}

// The size of a new area that must hold so many bytes.
int64_t AreaSizeFor(int64_t bytes);

// Copy those inputs, or those outputs, that have been given another place.
absl::Status CopyInputs(const Tensors& given, const Tensors& staged);
absl::Status CopyOutputs(const Tensors& staged, const Tensors& given);

// A tensor stays where it is if the caller has shared that memory. The others go end to end in an
// area, the inputs first.
struct StagedTensors {
  // Memory counts as shared if `sharing`, which may be null, has exposed it on `gpu`.
  StagedTensors(const Tensors& tensors, int gpu, Sharing* sharing);

  // `area` has `wanted` bytes from the start of `region`, and its views get the ordinal `gpu`.
  Operands Place(char* area, const v1::RegionSlice& region, int gpu);

  Tensors given;
  Tensors staged;
  std::array<std::shared_ptr<SharedMemory>, kMembers.size()> homes;  // Of those that stay.
  int64_t wanted = 0;
  int64_t input_bytes = 0;  // The first of those.
};

}  // namespace attnd::client
