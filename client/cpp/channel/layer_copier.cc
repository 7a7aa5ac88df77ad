#include "client/cpp/channel/layer_copier.h"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <optional>

#include "client/cpp/base/cuda.h"
#include "client/cpp/state/staged_tensors.h"

namespace attnd::client {
namespace {

// One tensor, in units of 16 bytes.
struct Rows {
  const char* from;
  char* to;
  int64_t from_pitch;
  int64_t to_pitch;
  uint32_t units_in_row;
  uint32_t units;
};
static_assert(sizeof(Rows) == 40 && kInputs * sizeof(Rows) == 240);  // As in the PTX.

constexpr int64_t kUnitBytes = 16;
constexpr unsigned kBlockThreads = 256;
// The copy engines are as quick for more, and leave the multiprocessors free.
constexpr int64_t kMostBytes = 4 << 20;

// It is PTX, so that building the client needs no CUDA. Block (x, y) copies 256 units of
// tensors[y]. The load is volatile, as another process may have just written the source.
constexpr char kCopyRows[] = R"(
.version 7.0
.target sm_70
.address_size 64
.visible .entry copy_rows(.param .align 8 .b8 tensors[240]) {
  .reg .pred past;
  .reg .u32 block, thread, unit, units, units_in_row, row, column, word<4>;
  .reg .u64 rows, from, to, pitch, wide_row, offset;
  mov.u64 rows, tensors;
  mov.u32 block, %ctaid.y;
  mad.wide.u32 rows, block, 40, rows;
  mov.u32 block, %ctaid.x;
  mov.u32 thread, %tid.x;
  mad.lo.u32 unit, block, 256, thread;
  ld.param.u32 units, [rows + 36];
  setp.ge.u32 past, unit, units;
  @past ret;
  ld.param.u32 units_in_row, [rows + 32];
  div.u32 row, unit, units_in_row;
  rem.u32 column, unit, units_in_row;
  cvt.u64.u32 wide_row, row;
  mul.wide.u32 offset, column, 16;
  ld.param.u64 from, [rows];
  ld.param.u64 pitch, [rows + 16];
  mad.lo.u64 from, wide_row, pitch, from;
  add.u64 from, from, offset;
  ld.param.u64 to, [rows + 8];
  ld.param.u64 pitch, [rows + 24];
  mad.lo.u64 to, wide_row, pitch, to;
  add.u64 to, to, offset;
  ld.volatile.global.v4.u32 {word0, word1, word2, word3}, [from];
  st.global.v4.u32 [to], {word0, word1, word2, word3};
  ret;
}
)";

cuda::Function<cuda::Object*, const void*> load_module{"cuModuleLoadData"};
cuda::Function<cuda::Object*, cuda::Object, const char*> find_kernel{"cuModuleGetFunction"};
cuda::Function<cuda::Object, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
               cuda::Object, void**, void**>
    launch_kernel{"cuLaunchKernel"};

struct Kernels {
  std::mutex mutex;
  std::map<int, void*> by_gpu;
};

// Empty unless both views have rows that are dense and aligned.
std::optional<Rows> InUnits(const TensorView& from, const TensorView& to) {
  if (from.bytes() > kMostBytes) return std::nullopt;
  const int64_t row_bytes = from.bytes() / from.rows();
  for (const TensorView* view : {&from, &to}) {
    const uint64_t bits = std::bit_cast<uint64_t>(view->data) | view->strides[0] | row_bytes;
    if (bits % kUnitBytes != 0 || RunBytes(*view) < row_bytes) return std::nullopt;
  }
  return Rows{from.data,
              to.data,
              from.strides[0],
              to.strides[0],
              static_cast<uint32_t>(row_bytes / kUnitBytes),
              static_cast<uint32_t>(from.bytes() / kUnitBytes)};
}

}  // namespace

LayerCopier LayerCopier::For(int gpu) {
  Kernels& kernels = OfThisProcess<Kernels>();
  const std::lock_guard lock(kernels.mutex);
  const auto [entry, is_new] = kernels.by_gpu.try_emplace(gpu);
  const auto load = [&kernel = entry->second] {
    cuda::Object module = nullptr;
    ATTND_TRY(load_module(&module, kCopyRows));
    return find_kernel(&kernel, module, "copy_rows");
  };
  if (is_new && cuda::SharesHostAddresses(gpu)) cuda::On(gpu, load).IgnoreError();
  LayerCopier copier;
  copier.gpu_ = gpu;
  copier.kernel_ = entry->second;
  return copier;
}

absl::Status LayerCopier::Copy(const Tensors& from, const Tensors& to,
                               std::span<TensorView Tensors::* const> members) const {
  std::array<Rows, kInputs> tensors{};
  unsigned count = 0;
  uint32_t most_units = 0;
  void* stream = nullptr;
  for (const auto member : members) {
    const TensorView& source = from.*member;
    if (source.data == (to.*member).data || source.bytes() == 0) continue;
    const std::optional<Rows> rows =
        kernel_ == nullptr ? std::nullopt : InUnits(source, to.*member);
    if (!rows) {
      ATTND_TRY(client::Copy(source, to.*member));
      continue;
    }
    tensors.at(count++) = *rows;
    most_units = std::max(most_units, rows->units);
    stream = source.stream;
  }
  if (count == 0) return absl::OkStatus();
  void* argument = tensors.data();
  return cuda::On(gpu_, [&] {
    return launch_kernel(kernel_, (most_units + kBlockThreads - 1) / kBlockThreads, count, 1,
                         kBlockThreads, 1, 1, 0, stream, &argument, nullptr);
  });
}

}  // namespace attnd::client
