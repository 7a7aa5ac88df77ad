// How workgroups find their work. Each does one entry of a plan: workgroup w runs on XCD w mod X,
// and does entry w div X of that XCD's list. The dispatcher starts them in order as room comes
// free, so no counter is shared between XCDs, and a short call can start whenever one ends.
#pragma once

#include <algorithm>

#include "kernels/gpu/kernels/launch.h"
#include "kernels/mi300x/common/portable.h"

namespace attnd::mi300x {

// Launches Kernel(arguments, first_rank) with a workgroup for each entry of arguments.domains.
template <auto Kernel, typename Arguments>
hipError_t LaunchOnLists(const Arguments& arguments, hipStream_t stream) {
  constexpr uint32_t kMostRanks = 1 << 20;  // HIP counts a grid's threads in 32 bits.
  static_assert(uint64_t{kMostRanks} * gpu::kMaxDomains * kThreads <= UINT32_MAX);
  const gpu::Domains& domains = arguments.domains;
  const uint32_t ranks = domains.RankOf(domains.BlocksForAll());
  hipError_t error = hipSuccess;
  for (uint32_t first = 0; first < ranks && error == hipSuccess; first += kMostRanks) {
    const uint32_t blocks = std::min(kMostRanks, ranks - first) * domains.count;
    error = gpu::LaunchInTurn<Kernel>(blocks, kThreads, stream, arguments, first);
  }
  return error;
}

// This workgroup's entry, or null if its XCD's list is too short.
template <typename Entry>
ATTND_DEVICE const Entry* OwnEntry(const Entry* entries, const gpu::Domains& domains,
                                   uint32_t first_rank) {
  const uint32_t index =
      domains.IndexOf(domains.DomainOf(blockIdx.x), first_rank + domains.RankOf(blockIdx.x));
  return index < domains.total() ? entries + index : nullptr;
}

// The word that the host raises to cancel a launch, or null.
ATTND_DEVICE const uint32_t* CancelWord(const gpu::Arguments& arguments) {
  return arguments.cancellable ? arguments.tickets : nullptr;
}

ATTND_DEVICE bool IsRaised(const uint32_t* cancel) {
  return __atomic_load_n(cancel, __ATOMIC_RELAXED) >= gpu::kCancelled;
}

// All threads get the same answer, or some would go on with tiles that others never filled. Two
// workgroups' tiles take all of LDS, so the answer passes through `lds`, which must not be in use.
ATTND_DEVICE bool IsCancelled(const uint32_t* cancel, void* lds) {
  if (cancel == nullptr) return false;
  if (threadIdx.x == 0) Store(lds, Chunk{IsRaised(cancel)});
  __syncthreads();
  const bool cancelled = Uniform(Load<Chunk>(lds)[0]);
  __syncthreads();
  return cancelled;
}

}  // namespace attnd::mi300x
