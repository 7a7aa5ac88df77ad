// Projections on a GPU: alone, and on both sides of attention in a fused layer.
#pragma once

#include <memory>

#include "kernels/api/backend.h"
#include "kernels/gpu/call.h"
#include "kernels/gpu/kernels/projection.h"

namespace attnd::gpu {

class DeviceProjectionKernel final : public ProjectionKernel {
 public:
  DeviceProjectionKernel(const ProjectionSpec& spec, int multiprocessors)
      : spec_(spec), multiprocessors_(multiprocessors) {}

  std::string name() const override { return spec_.name; }
  bool Supports(const Projection& projection) const override { return spec_.supports(projection); }
  std::vector<TileShape> ShapesFor(const Projection& projection) const override {
    return spec_.shapes(projection, multiprocessors_);
  }
  const ProjectionSpec& spec() const { return spec_; }

 private:
  ProjectionSpec spec_;
  int multiprocessors_;
};

// The work borrows both arguments. Every projection has a DeviceProjectionKernel and a
// DeviceWeight.
std::unique_ptr<Work> MakeWork(const Call& call, const ProjectionOp& operation);
std::unique_ptr<Work> MakeWork(const Call& call, const FusedLayerOp& operation);
std::unique_ptr<Work> MakeWork(const Call& call, const LatentLayerOp& operation);

}  // namespace attnd::gpu
