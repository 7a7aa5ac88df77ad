// Attention on a GPU: stages its plans and lists, and launches its kernels.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/api/backend.h"
#include "kernels/gpu/call.h"
#include "kernels/gpu/kernels/launch.h"
#include "kernels/gpu/kernels/lists.h"
#include "kernels/gpu/staging.h"

namespace attnd::gpu {

class DeviceKernel final : public Kernel {
 public:
  explicit DeviceKernel(const KernelSpec& spec) : spec_(spec) {}

  std::string name() const override { return spec_.name; }
  Precision precision() const override { return spec_.precision; }
  bool for_decode() const override { return spec_.for_decode; }
  Crossover CrossoverFor(const Problem& problem) const override { return spec_.crossover(problem); }
  bool Supports(const Problem& problem) const override {
    return spec_.takes.Cover(problem) && spec_.supports(problem);
  }
  Tiling TilingFor(const Problem& problem) const override { return spec_.tiling(problem); }
  const KernelSpec& spec() const { return spec_; }

 private:
  KernelSpec spec_;
};

class Attention final : public Work {
 public:
  // Borrows all that it is given. Every pass has a DeviceKernel. The addresses in `tensors` are not
  // read before Prepare.
  Attention(const Call& call, const Problem& problem, const Tensors& tensors,
            std::span<const Pass> passes);

  const TensorBytes& bytes() const { return staging_.bytes(); }

  bool CopiesIn() const override {
    return staging_.CopiesIn() || (bytes().indices > 0 && tensors_.indices_memory == Memory::kHost);
  }
  absl::Status Prepare() override;
  absl::Status Enqueue(Launcher& launcher) override;
  absl::Status Fetch() override;

  // The part of Fetch for work that fetches its own outputs: whether every index was in range.
  absl::Status CheckLists() const;
  // After Prepare. See NewTokens::cancel.
  void StoreUnless(const uint32_t* cancel) { staging_.StoreUnless(cancel); }

 private:
  // One piece of a launch.
  struct Grid {
    uint32_t blocks;
    Arguments arguments;
  };

  struct Launch {
    const KernelSpec* spec;
    const Plan* plan;
    Arguments arguments;  // For packing and merging, and what the grids have in common.
    std::vector<Grid> grids;
    const WorkItem* merges = nullptr;  // Null when the plan has no parts.
  };

  absl::Status StageLists(const KeyLists& shape);
  absl::StatusOr<Launch> PrepareLaunch(const Pass& pass);
  std::vector<Piece> Cut(const KernelSpec& spec, const Plan& plan) const;
  absl::Status PrepareGrids(Launch& launch);
  absl::Status MakeRoomToPack(const Plan& plan, int64_t tile_bytes, Packed& packed);

  const Gpu& gpu_;
  StreamContext& context_;
  TableCache& tables_;
  const Problem& problem_;
  const Tensors& tensors_;
  const std::span<const Pass> passes_;
  const std::stop_token& stop_;
  const Seconds piece_;
  Staging staging_;
  Arguments& arguments_;  // The staging's, which all passes have in common.
  ListInputs lists_{};
  std::vector<Launch> launches_;
};

// The work borrows both arguments.
inline std::unique_ptr<Work> MakeWork(const Call& call, const AttentionOp& operation) {
  return std::make_unique<Attention>(call, *operation.problem, operation.tensors, operation.passes);
}

// For work that gives Attention its own q, k, v and outputs.
inline Tensors OnDevice(Tensors tensors) {
  tensors.memory = Memory::kDevice;
  return tensors;
}

}  // namespace attnd::gpu
