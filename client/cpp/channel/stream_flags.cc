#include "client/cpp/channel/stream_flags.h"

#include "client/cpp/base/cuda.h"

namespace attnd::client {
namespace {

cuda::Function<void**, const void*, unsigned> address_on_gpu{"cuMemHostGetDevicePointer_v2"};
cuda::Function<cuda::Object, void*, uint32_t, unsigned> write_value{"cuStreamWriteValue32_v2"};
cuda::Function<cuda::Object, void*, uint64_t, unsigned> await_value{"cuStreamWaitValue64_v2"};
constexpr unsigned kAnyOfTheBits = 2;  // CU_STREAM_WAIT_VALUE_AND.

}  // namespace

absl::StatusOr<StreamFlags> StreamFlags::Of(int gpu, const dataplane::Flags& flags) {
  StreamFlags made;
  made.gpu_ = gpu;
  ATTND_TRY(cuda::On(gpu, [&] { return address_on_gpu(&made.words_, &flags, 0); }));
  return made;
}

absl::Status StreamFlags::Post(void* stream, uint32_t tag) const {
  return cuda::On(gpu_, [&] { return write_value(stream, words_, tag, 0); });
}

absl::Status StreamFlags::Wait(void* stream) const {
  return cuda::On(gpu_, [&] {
    return await_value(stream, words_, dataplane::Flags::kEndsWait, kAnyOfTheBits);
  });
}

}  // namespace attnd::client
