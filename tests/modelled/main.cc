// The server with the modelled x86 dot-product kernels. Their accuracy can then be measured on any
// processor with AVX2. Their speed means nothing. The CPU is its only device.
#include "kernels/base/status_macros.h"
#include "kernels/cpu/backend.h"
#include "kernels/cpu/x86/micro_kernels.h"
#include "server/run_server.h"
#include "tests/modelled/x86_model.h"

namespace attnd::test {
namespace {

absl::StatusOr<std::vector<Backend>> OpenModelledCpu(const std::vector<std::string>& /*names*/,
                                                     const BackendOptions& options) {
  std::array forms = {x86::Avx2MicroKernels(), cpu::PortableMicroKernels()};
  forms.front().product = ModelledProducts();
  std::vector<Backend> backends;
  ATTND_ASSIGN(backends.emplace_back(), cpu::OpenBackend(options, forms, ModelledDotKernels()));
  return backends;
}

}  // namespace
}  // namespace attnd::test

int main(int argc, char** argv) {
  return attnd::RunServer(argc, argv, attnd::test::OpenModelledCpu);
}
