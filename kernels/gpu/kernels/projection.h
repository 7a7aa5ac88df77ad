// What a GPU's projection kernel is given, and how it describes itself to the runtime.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/api/projection.h"
#include "kernels/gpu/kernels/domains.h"
#include "kernels/gpu/kernels/packed_weight.h"
#include "kernels/gpu/kernels/vendor.h"

namespace attnd::gpu {

// Passed by value. x and y are dense, and aligned to 16 bytes at their start. Nothing past their
// ends may be touched.
struct ProjectionArguments {
  const void* x;  // [tokens, inputs], in the device's memory.
  void* y;        // [tokens, outputs], perhaps in pinned memory: only write it.
  PackedWeight weight;
  DType dtype;
  int32_t tokens;
  int32_t inputs;
  int32_t outputs;
  const OutputTile* tiles;
  Domains domains;  // Of `tiles`.
  // The host cancels the launch by raising this from 0 to kCancelled. Null when it never will.
  const uint32_t* cancel;
};

struct ProjectionSpec {
  const char* name;
  bool (*runs_on)(const DeviceProperties& device);
  bool (*supports)(const Projection& projection);
  std::vector<TileShape> (*shapes)(const Projection& projection, int multiprocessors);
  // Enqueues the kernel, with a grid of its own choice. `plan` is on the host.
  Error (*launch)(const Projection& projection, const ProjectionPlan& plan,
                  const ProjectionArguments& arguments, int multiprocessors, StreamHandle stream);
  // Whether it computes just ProjectionArguments::tiles, and so can run in pieces.
  bool follows_tiles = false;
};

}  // namespace attnd::gpu
