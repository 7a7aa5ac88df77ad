#include "kernels/gpu/gathered_attention.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/api/rules/dense_tensors.h"
#include "kernels/base/status_macros.h"
#include "kernels/gpu/attention.h"

namespace attnd::gpu {
namespace {

// The copies that one kernel makes.
class RangeList {
 public:
  void Add(void* to, const void* from, int64_t bytes) {
    for (int64_t offset = 0; offset < bytes; offset += ByteRange::kMostBytes) {
      ranges_.push_back({static_cast<char*>(to) + offset, static_cast<const char*>(from) + offset,
                         std::min(ByteRange::kMostBytes, bytes - offset)});
    }
  }

  // Puts the list within the kernel's reach. It takes at most half of the window.
  absl::Status Stage(const Call& call) {
    const auto bytes = static_cast<int64_t>(std::span(ranges_).size_bytes());
    if (bytes > StreamContext::kWindowBytes / 2) {
      ATTND_ASSIGN(staged_, call.context.Upload(ranges_.data(), bytes, call.stop));
    } else if (bytes > 0) {
      staged_ = std::memcpy(call.context.AllocateInWindow(bytes), ranges_.data(), bytes);
    }
    return absl::OkStatus();
  }

  absl::Status Enqueue(StreamHandle stream) const {
    if (ranges_.empty()) return absl::OkStatus();
    return ToStatus(
        LaunchCopyRanges(static_cast<const ByteRange*>(staged_), ranges_.size(), stream),
        "copying the callers' rows");
  }

 private:
  std::vector<ByteRange> ranges_;
  const void* staged_ = nullptr;
};

class GatheredAttention final : public Work {
 public:
  GatheredAttention(const Call& call, const GatheredAttentionOp& operation)
      : call_(call),
        operation_(operation),
        tensors_(OnDevice(operation.attention.tensors)),
        attention_(call, *operation.attention.problem, tensors_, operation.attention.passes) {}

  bool CopiesIn() const override { return false; }

  absl::Status Prepare() override {
    const TensorBytes& bytes = attention_.bytes();
    DenseTensors dense;
    for (const auto& [tensor, size] : {std::pair{&dense.q, bytes.q},
                                       {&dense.k, bytes.k},
                                       {&dense.v, bytes.v},
                                       {&dense.out, bytes.out},
                                       {&dense.lse, bytes.lse}}) {
      ATTND_ASSIGN(void* memory, call_.context.Allocate(size));
      *tensor = static_cast<char*>(memory);
    }
    dense.LendTo(*operation_.attention.problem, tensors_);
    dense.ForEachInput(operation_.callers, [&](auto... range) { inputs_.Add(range...); });
    dense.ForEachOutput(operation_.callers, [&](auto... range) { outputs_.Add(range...); });
    ATTND_TRY(inputs_.Stage(call_));
    ATTND_TRY(outputs_.Stage(call_));
    return attention_.Prepare();
  }

  absl::Status Enqueue(Launcher& launcher) override {
    StreamHandle stream = launcher.stream();
    // Cancelled attention leaves rows unwritten, and what another call left there must not get out.
    if (!call_.context.high_priority()) {
      ATTND_GPU_TRY(MemsetAsync(tensors_.out, 0, attention_.bytes().out, stream));
      ATTND_GPU_TRY(MemsetAsync(tensors_.lse, 0, attention_.bytes().lse, stream));
    }
    ATTND_TRY(inputs_.Enqueue(stream));
    ATTND_TRY(attention_.Enqueue(launcher));
    return outputs_.Enqueue(stream);
  }

  absl::Status Fetch() override { return absl::OkStatus(); }

 private:
  const Call& call_;
  const GatheredAttentionOp& operation_;
  Tensors tensors_;
  Attention attention_;
  RangeList inputs_;
  RangeList outputs_;
};

}  // namespace

std::unique_ptr<Work> MakeWork(const Call& call, const GatheredAttentionOp& operation) {
  return std::make_unique<GatheredAttention>(call, operation);
}

}  // namespace attnd::gpu
