#include "client/cpp/channel/stream_flags.h"

#include "client/cpp/base/cuda.h"

namespace attnd::client {
namespace {

cuda::Function<void**, const void*, unsigned> address_on_gpu{"cuMemHostGetDevicePointer_v2"};

// CUstreamBatchMemOpParams.
struct MemoryOperation {
  uint32_t kind;
  void* address;
  uint64_t value;
  uint32_t flags = 0;
  std::array<uint64_t, 2> unused{};
};
static_assert(sizeof(MemoryOperation) == 48);
constexpr uint32_t kWrite32 = 2;
constexpr uint32_t kWait64 = 4;
constexpr uint32_t kAnyOfTheBits = 2;

cuda::Function<cuda::Object, unsigned, const MemoryOperation*, unsigned> enqueue_operations{
    "cuStreamBatchMemOp_v2"};

}  // namespace

absl::StatusOr<StreamFlags> StreamFlags::Of(int gpu, const dataplane::Flags& flags) {
  StreamFlags made;
  made.gpu_ = gpu;
  ATTND_TRY(cuda::On(gpu, [&] { return address_on_gpu(&made.words_, &flags, 0); }));
  return made;
}

absl::Status StreamFlags::Enqueue(void* stream, uint32_t tag, bool waits) const {
  const std::array<MemoryOperation, 2> both = {
      {{kWrite32, words_, tag}, {kWait64, words_, dataplane::Flags::kEndsWait, kAnyOfTheBits}}};
  const unsigned first = tag == 0 ? 1 : 0;
  const unsigned end = waits ? 2 : 1;
  return cuda::On(gpu_, [&] { return enqueue_operations(stream, end - first, &both[first], 0); });
}

}  // namespace attnd::client
