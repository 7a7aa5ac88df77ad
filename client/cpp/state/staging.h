// Takes a call's tensors to the server and back, by the fastest way that works.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "client/cpp/split/parts.h"
#include "client/cpp/state/staged_tensors.h"

namespace attnd::client {

// For a call on views. It polls longer for tensors on a GPU, as a wait for that GPU would.
inline Budget BudgetFor(const Settings& settings, const TensorView& input,
                        const CallOptions& options, bool on_state) {
  Budget budget(options, on_state);
  budget.poll_for = settings.options.poll_for * (input.gpu == TensorView::kHost ? 1 : 20);
  return budget;
}

// Has regions that grow to its largest call. Not thread-safe.
class Staging {
 public:
  // The server's device that must compute, "" for any, or none if the tensors must be on the host.
  using Device = std::optional<std::string>;

  explicit Staging(Sharing& sharing) : sharing_(sharing) {}
  bool uses_gpu() const { return areas_.size() > areas_.count(TensorView::kHost); }

  // Puts the inputs within the server's reach, runs `send`, and brings the outputs back. The
  // tensors may be a part of a call that has `call_bytes`.
  absl::Status Run(const Tensors& tensors, int64_t call_bytes, const Device& device,
                   const Budget& budget, absl::FunctionRef<absl::Status(Operands&)> send);

  // The same for a `send` that only enqueues on the tensors' stream. Their outputs are filled with
  // NaN first. Returns false, having done nothing, if the server's `device` does not share their
  // GPU.
  absl::StatusOr<bool> RunInStream(const Tensors& tensors, const std::string& device,
                                   const Budget& budget,
                                   absl::FunctionRef<absl::Status(Operands&)> send);

  // Tensors on a shared GPU are not in the message, so they may be larger than its `limits`. The
  // rest of the request has `other_bytes`.
  absl::StatusOr<PartLimits> Widen(PartLimits limits, const Tensors& tensors, const Device& device,
                                   int64_t other_bytes, const Budget& budget);
  // Lowers the limits for large tensors on the host, so that their region stays a small part of
  // them.
  PartLimits Narrow(PartLimits limits, const Tensors& tensors);

 private:
  struct Area {
    std::shared_ptr<SharedMemory> shared;
    std::string device;
    std::shared_ptr<void> read;  // A GPU's event, after the last copy out.
  };

  // Null if there is no such region to be had. Otherwise no earlier call can touch it.
  absl::StatusOr<Area*> Reserve(int gpu, const std::string& device, int64_t bytes,
                                const Budget& budget);
  // Returns false, having done nothing, if there is no region there or it would pass `most_bytes`.
  absl::StatusOr<bool> RunInRegion(const Tensors& tensors, int gpu, const std::string& device,
                                   int64_t most_bytes, const Budget& budget,
                                   absl::FunctionRef<absl::Status(Operands&)> send,
                                   bool in_stream = false);
  absl::Status RunInline(const Tensors& tensors, absl::FunctionRef<absl::Status(Operands&)> send);

  Sharing& sharing_;
  std::map<int, Area> areas_;  // By GPU.
};

// As Staging::Run, for a `send` that gives a response. With no `staging`, tensors go inline.
template <typename Send>
std::invoke_result_t<Send, Operands&> Carry(Staging* staging, const Tensors& tensors,
                                            int64_t call_bytes, const Staging::Device& device,
                                            const Budget& budget, const Send& send) {
  if (staging == nullptr) {
    Operands operands = Operands::Inline(tensors);
    return send(operands);
  }
  std::invoke_result_t<Send, Operands&> response;
  ATTND_TRY(staging->Run(tensors, call_bytes, device, budget,
                         [&](Operands& operands) { return (response = send(operands)).status(); }));
  return response;
}

}  // namespace attnd::client
