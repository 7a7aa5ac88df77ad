// The Tile kernels' machine code. Another release's compiler makes it, so the driver loads it.
#pragma once

#include <cstdint>
#include <vector>

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "absl/status/statusor.h"
#include "kernels/api/dtype.h"
#include "kernels/nvidia/blackwell/task.h"

namespace attnd::blackwell {

struct TileSize {
  int32_t rows;
  int32_t keys;

  bool operator==(const TileSize&) const = default;
};

// The parameters that attention.cu is compiled for.
struct Variant {
  int architecture;
  TileSize tile;
  DType dtype;
  int32_t dim;  // The largest head size.
  Form form;

  bool operator==(const Variant&) const = default;
};

struct Image {
  Variant variant;
  const void* code;
};

// In the order of cmake/tile.cmake.
const std::vector<Image>& Images();

// 100 for compute capability 10.0.
inline int ArchitectureOf(const cudaDeviceProp& device) { return device.major * 10 + device.minor; }

// False for every device in a build without the Tile compiler.
bool HasTileCode(const cudaDeviceProp& device);

// Loads the kernel on the current device, if it is not there yet.
absl::StatusOr<CUfunction> FindTileKernel(const Variant& variant);

cudaError_t LaunchTileKernel(CUfunction kernel, dim3 blocks, void** parameters,
                             cudaStream_t stream);

}  // namespace attnd::blackwell
