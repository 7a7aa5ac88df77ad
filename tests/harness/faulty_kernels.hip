#include "kernels/gpu/resources.h"
#include "kernels/mi300x/common/mfma.h"
#include "kernels/mi300x/common/portable.h"
#include "tests/harness/faulty_kernels.h"

namespace attnd::harness {
namespace {

using mi300x::Chunk;
using mi300x::kThreads;
using mi300x::Load;

__global__ void Faulty(Mistake mistake, const char* input) {
  const auto when = [&](Mistake that) { return mistake == that ? 1 : 0; };
  const int thread = threadIdx.x;
  auto& lds = mi300x::Lds<Chunk[kThreads]>();
  const Chunk chunk =
      Load<Chunk>(input + sizeof(Chunk) * (thread + when(Mistake::kLoadPastTheEnd)) +
                  4 * when(Mistake::kMisalignedLoad));
  mi300x::Store(&lds[thread], chunk);
  Chunk other = when(Mistake::kRaceWithinWave) ? Load<Chunk>(&lds[thread ^ 1]) : chunk;
  if (!when(Mistake::kWaveSkipsBarrier) || thread >= kLanes) __syncthreads();
  if (when(Mistake::kBankConflict)) other = Load<Chunk>(&lds[thread * 8 % kThreads]);
  if (!when(Mistake::kDivergentMfma) || thread % 2 == 0)
    mi300x::Mfma<float>(chunk, other, mi300x::Floats{});
  mi300x::Uniform(thread * when(Mistake::kNotUniform));
}

}  // namespace

std::string Commit(Mistake mistake) {
  gpu::Stream stream;
  gpu::DeviceMemory input;
  hipError_t error = gpu::Create(stream);
  if (error == hipSuccess) error = gpu::Create(input, kThreads * sizeof(Chunk));
  if (error == hipSuccess) {
    error = gpu::LaunchInTurn<Faulty>(1, kThreads, stream.get(), mistake,
                                      static_cast<const char*>(input.get()));
  }
  if (error == hipSuccess) error = hipStreamSynchronize(stream.get());
  return error == hipSuccess ? "" : hipGetErrorString(error);
}

}  // namespace attnd::harness
