#include "kernels/cpu/backend.h"

#include "kernels/base/status_macros.h"
#include "kernels/cpu/a64fx/detect.h"
#include "kernels/cpu/attention/kernel.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/host/cpu_limit.h"
#include "kernels/cpu/host/host.h"
#include "kernels/cpu/projection/projection_kernel.h"
#include "kernels/cpu/x86/micro_kernels.h"

namespace attnd::cpu {

absl::StatusOr<Backend> OpenBackend(const BackendOptions& options,
                                    std::span<const MicroKernels> forms,
                                    std::span<const DotKernels> dots,
                                    std::span<const DecodeProducts> decodes) {
  ATTND_ASSIGN(const Host host, DescribeHost(options.cpu_threads, CgroupCpuLimit()));
  const int32_t workers = host.topology.workers();
  const CoreRates core(forms.front());
  Backend backend{.device = {.name = "cpu",
                             .model = host.model,
                             .memory_bytes = host.memory_bytes,
                             .topology = host.topology,
                             .flops_per_second = workers * core.flops_per_second,
                             .bytes_per_second = workers * core.bytes_per_second}};
  backend.runtime = MakeDevice(host, forms.front(), dots, options, backend.device.warnings);
  for (const DecodeProducts& products : decodes) {
    backend.kernels.push_back(MakeDecodeKernel(forms.front(), products));
  }
  for (const MicroKernels& micro : forms) backend.kernels.push_back(MakeDecodeKernel(micro));
  for (const DotKernels& dot : dots) {
    backend.kernels.push_back(MakeDotKernel(forms.front(), dot, workers));
  }
  for (const MicroKernels& micro : forms) {
    backend.kernels.push_back(MakeTiledKernel(micro, workers));
  }
  auto& projections = backend.projection_kernels;
  for (const MicroKernels& micro : forms) projections.push_back(MakeStreamingProjection(micro));
  for (const DotKernels& dot : dots) {
    const auto make = dot.projection.add_stored ? MakeInPlaceProjection : MakeDotProjection;
    projections.push_back(make(forms.front(), dot));
  }
  for (const MicroKernels& micro : forms) projections.push_back(MakeTiledProjection(micro));
  return backend;
}

absl::StatusOr<Backend> OpenBackend(const BackendOptions& options) {
  std::vector<MicroKernels> forms = x86::SupportedMicroKernels();
  if (forms.empty()) forms = a64fx::SupportedMicroKernels();
  forms.push_back(PortableMicroKernels());
  std::vector<DotKernels> dots = x86::SupportedDotKernels();
  if (dots.empty()) dots = a64fx::SupportedDotKernels();
  ATTND_ASSIGN(Backend backend, OpenBackend(options, forms, dots, x86::SupportedDecodeProducts()));
  backend.device.caveat = a64fx::Caveat();
  return backend;
}

}  // namespace attnd::cpu
