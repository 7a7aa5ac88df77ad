#include "client/cpp/channel/relay.h"

#include <bit>

#include "client/cpp/base/cuda.h"
#include "client/cpp/split/parts.h"
#include "dataplane/doorbell.h"
#include "kernels/base/spin.h"

namespace attnd::client {
namespace {

using dataplane::Flags;

absl::StatusOr<std::shared_ptr<char>> NewPinned(int gpu, int64_t bytes) {
  ATTND_ASSIGN(std::shared_ptr<char> memory, MapPrivate(bytes));
  return cuda::Pin(gpu, std::move(memory), bytes);
}

// The handle of a relay's area is its address.
TensorView InArea(v1::DataType dtype, const TensorView::Sizes& shape,
                  const v1::RegionSlice& slice) {
  return TensorView::Dense(dtype, shape, std::bit_cast<char*>(slice.region() + slice.offset()));
}

TensorView InArea(const v1::Tensor* tensor) {
  if (tensor == nullptr) return {};
  return InArea(tensor->dtype(), {tensor->shape().begin(), tensor->shape().end()}, tensor->slice());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Relay>> Relay::Open(int gpu, Channel onward) {
  ATTND_ASSIGN(const std::shared_ptr<char> memory, NewPinned(gpu, sysconf(_SC_PAGESIZE)));
  return std::make_unique<Relay>(gpu, std::move(onward),
                                 std::shared_ptr<Flags>(memory, new (memory.get()) Flags));
}

Relay::Relay(int gpu, Channel onward, std::shared_ptr<Flags> flags)
    : gpu_(gpu),
      flags_(std::move(flags)),
      onward_(std::move(onward)),
      thread_(std::bind_front(&Relay::Work, this)) {}

Relay::~Relay() {
  flags_->released = 1;
  stop_.request_stop();
}

absl::StatusOr<Area> Relay::NewArea(int64_t bytes, const Budget& /*budget*/) {
  Area area{.bytes = bytes};
  ATTND_ASSIGN(area.memory, NewPinned(gpu_, bytes));
  area.region.set_region(std::bit_cast<uint64_t>(area.memory.get()));
  return area;
}

absl::StatusOr<bool> Relay::Begin(const Batch& batch, int64_t layer_bytes, const Budget& budget) {
  ATTND_TRY(onward_.Begin(batch, layer_bytes, budget));
  stop_ = {};
  options_ = {budget.timeout, budget.retry_for, stop_.get_token(), budget.reconnect_for};
  failure_ = absl::OkStatus();
  return true;
}

absl::Status Relay::Describe(const v1::ChannelRequest& request, int64_t width,
                             const Budget& /*budget*/) {
  const std::lock_guard lock(mutex_);
  queue_.emplace_back(request, width);
  changed_.notify_all();
  return absl::OkStatus();
}

absl::StatusOr<v1::Execution> Relay::End(bool commit, const Budget& budget) {
  absl::Status waited;
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, std::chrono::milliseconds(20), [&] { return queue_.empty(); })) {
    lock.unlock();
    if (waited.ok()) waited = budget.Await(-1, 0, Now()).status();
    if (!waited.ok()) {
      flags_->released = 1;
      stop_.request_stop();
    }
    lock.lock();
  }
  lock.unlock();
  waited.Update(failure_);
  if (commit && waited.ok()) return onward_.End(budget.Left());
  ATTND_TRY(WithUndo(waited, onward_.Abandon()));
  return v1::Execution();
}

absl::Status Relay::AwaitPost(uint32_t tag) const {
  const auto start = std::chrono::steady_clock::now();
  const auto news = [&] { return flags_->state != Flags::kDone || flags_->released != 0; };
  if (!ThisThreadsSpinner().Until(news, std::chrono::milliseconds(20))) {
    while (!news()) {
      const auto waited = std::chrono::steady_clock::now() - start;
      if (absl::FromChrono(waited) > options_.timeout) {
        return absl::DeadlineExceededError("a layer was not posted within the step's timeout");
      }
      std::this_thread::sleep_for(dataplane::NapAfter(waited));
    }
  }
  if (flags_->released != 0) return absl::CancelledError("the client has given up the step");
  if (flags_->state == tag) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "another layer was posted than was described: a graph needs its own recording");
}

absl::Status Relay::Forward(v1::ChannelRequest& request, int64_t width) {
  v1::StepRequest& layer = *request.mutable_layer();
  const Batch batch(layer.has_batch() ? layer.release_batch() : nullptr);
  Tensors tensors;
  for (size_t i = 0; i < kInputs; ++i) tensors.*kMembers[i] = InArea(InputOf(layer, i));
  if (const TensorView out = OutputOf(layer, tensors.q, width)) {
    tensors.out = InArea(out.dtype, out.shape, layer.regions().out());
    if (layer.want_lse()) {
      tensors.lse = InArea(v1::DATA_TYPE_F32, {out.shape[0], out.shape[1]}, layer.regions().lse());
    }
  }
  const v1::StepRequest settings = SettingsOf(layer);
  ATTND_TRY(AwaitPost(request.tag()));
  ATTND_TRY(onward_.Run(settings, tensors, batch, options_));
  flags_->state = Flags::kDone;
  return absl::OkStatus();
}

void Relay::Work(const std::stop_token& closing) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, closing, [&] { return !queue_.empty(); })) {
    auto& [request, width] = queue_.front();
    lock.unlock();
    if (failure_.ok()) failure_ = Forward(request, width);
    if (!failure_.ok()) flags_->released = 1;
    lock.lock();
    queue_.pop_front();
    changed_.notify_all();
  }
}

}  // namespace attnd::client
