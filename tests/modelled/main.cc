// Linked ahead of the server's own answers, these give it the modelled AMX and VNNI kernels. Their
// accuracy can then be measured on any processor with AVX2. Their speed means nothing.
#include "kernels/cpu/x86/micro_kernels.h"
#include "tests/modelled/x86_model.h"

namespace attnd::x86 {

std::vector<cpu::MicroKernels> SupportedMicroKernels() {
  cpu::MicroKernels micro = Avx2MicroKernels();
  micro.product = test::ModelledProducts();
  return {micro};
}

std::vector<cpu::DotKernels> SupportedDotKernels() {
  const std::array dots = test::ModelledDotKernels();
  return {dots.begin(), dots.end()};
}

}  // namespace attnd::x86
