#include "kernels/reference/run.h"

#include "kernels/base/status_macros.h"

namespace attnd::reference {

absl::StatusOr<void*> DeviceCopies::Upload(std::span<const uint8_t> bytes) {
  ATTND_ASSIGN(buffers_.emplace_back(), device_.Allocate(std::ssize(bytes)));
  void* data = buffers_.back()->data();
  ATTND_TRY(device_.Scatter({&data, 1}, bytes.data(), std::ssize(bytes)));
  return data;
}

absl::Status DeviceCopies::Download(void* data, std::span<uint8_t> bytes) const {
  if (bytes.empty()) return absl::OkStatus();
  return device_.Gather(bytes.data(), {&data, 1}, std::ssize(bytes));
}

absl::StatusOr<std::vector<CacheLayer>> DeviceCopies::Upload(std::span<const CacheBytes> caches) {
  std::vector<CacheLayer> layers;
  for (const CacheBytes& bytes : caches) {
    CacheLayer& layer = layers.emplace_back();
    ATTND_ASSIGN(layer.k, Upload(bytes.k));
    ATTND_ASSIGN(layer.v, bytes.v.empty() ? layer.k : Upload(bytes.v));
    if (bytes.k_scales.empty()) continue;
    ATTND_ASSIGN(void* const k_scales, Upload(bytes.k_scales));
    ATTND_ASSIGN(void* const v_scales, bytes.v.empty() ? k_scales : Upload(bytes.v_scales));
    layer.k_scales = static_cast<float*>(k_scales);
    layer.v_scales = static_cast<float*>(v_scales);
  }
  return layers;
}

absl::Status DeviceCopies::Download(const CacheLayer& layer, CacheBytes& bytes) const {
  ATTND_TRY(Download(layer.k, bytes.k));
  ATTND_TRY(Download(layer.v, bytes.v));
  ATTND_TRY(Download(layer.k_scales, bytes.k_scales));
  return Download(layer.v_scales, bytes.v_scales);
}

absl::Status DeviceCopies::CheckStored(std::span<const CacheLayer> caches,
                                       const Sample& sample) const {
  for (size_t i = 0; i < caches.size(); ++i) {
    CacheBytes held = sample.pages.before[i];
    ATTND_TRY(Download(caches[i], held));
    ATTND_TRY(CompareCache(sample.problem, held, sample.pages.after[i]));
  }
  return absl::OkStatus();
}

absl::Status RunOn(Device& device, Sample& sample, std::span<const Pass> passes,
                   const RunControl& control) {
  const Problem& problem = sample.problem;
  Tensors tensors = sample.PrepareRun();
  DeviceCopies copies(device);
  ATTND_ASSIGN(const std::vector<CacheLayer> caches, copies.Upload(sample.pages.before));
  tensors.caches = caches;
  ATTND_TRY(RunAndWait(device, AttentionOp{&problem, tensors, passes}, control).status());
  return copies.CheckStored(caches, sample);
}

absl::Status RunOn(Device& device, SelectSample& sample, const RunControl& control) {
  SelectOp operation = sample.PrepareRun();
  DeviceCopies copies(device);
  ATTND_ASSIGN(const std::vector<CacheLayer> caches, copies.Upload(sample.keys.pages.before));
  operation.tensors.caches = caches;
  ATTND_TRY(RunAndWait(device, operation, control).status());
  return copies.CheckStored(caches, sample.keys);
}

absl::Status RunOn(Device& device, ProjectionSample& sample, const ProjectionKernel& kernel,
                   const ProjectionPlan& plan, const RunControl& control) {
  ATTND_ASSIGN(const std::unique_ptr<Weight> weight, sample.linear.PackOn(device));
  const TokenRows rows = sample.PrepareRun();
  return RunAndWait(device,
                    ProjectionOp{{sample.projection, &kernel, &plan, weight.get()}, {&rows, 1}},
                    control)
      .status();
}

}  // namespace attnd::reference
