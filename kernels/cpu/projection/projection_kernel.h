// The interface between the CPU device and its projection kernels.
#pragma once

#include <memory>
#include <span>
#include <stop_token>
#include <vector>

#include "kernels/api/backend.h"
#include "kernels/cpu/host/thread_pool.h"
#include "kernels/cpu/projection/packed_operands.h"
#include "kernels/cpu/simd/dot_kernels.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

// One run of one projection, shared by its workers.
struct ProductRun {
  // `memory` is for the packed inputs.
  ProductRun(const BoundProjection& product, std::span<const TokenRows> rows, float* memory,
             std::stop_token stop);

  // Gives tiles to `driver` until none is left, its Run returns false, or a pause.
  template <typename Driver>
  void Drive(Driver& driver, const Worker& worker) {
    while (const OutputTile* tile = tiles.Next(worker.domain())) {
      if (!driver.Run(*tile) || worker.ShouldPause()) return;
    }
  }

  const Projection& projection;
  const TileShape shape;
  const PackedWeight& weight;
  const std::stop_token stop;
  std::vector<const char*> x;  // Each token's row.
  std::vector<char*> y;
  float* const memory;
  const PackedInputs inputs;  // A kernel may lay x out in another way, in no more memory.
  SharedPacking packing;
  ItemQueue<OutputTile> tiles;
};

class CpuProjectionKernel : public ProjectionKernel {
 public:
  // Runs tiles until none is left, until a pause, or until a stop request, which leaves y
  // undefined.
  virtual void Work(ProductRun& run, Worker& worker) const = 0;
};

// For one strip of tokens, whose time goes to reading the weight.
std::unique_ptr<ProjectionKernel> MakeStreamingProjection(const MicroKernels& micro);
// For more tokens, in bf16 or where int8 is permitted. `micro` is the set of micro-kernels that
// packed the weight.
std::unique_ptr<ProjectionKernel> MakeDotProjection(const MicroKernels& micro,
                                                    const DotKernels& dot);
// The same for an instruction set that reads a bf16 weight where it is stored.
std::unique_ptr<ProjectionKernel> MakeInPlaceProjection(const MicroKernels& micro,
                                                        const DotKernels& dot);
// For any projection.
std::unique_ptr<ProjectionKernel> MakeTiledProjection(const MicroKernels& micro);

}  // namespace attnd::cpu
