// Puts a problem's tensors and tables within the reach of a GPU's kernels, and stores its new
// tokens.
#pragma once

#include "kernels/gpu/call.h"
#include "kernels/gpu/kernels/launch.h"
#include "kernels/gpu/kernels/pages.h"

namespace attnd::gpu {

class Staging {
 public:
  // Borrows all that it is given. The addresses in `tensors` are not read before Prepare. With
  // `reads_once`, the kernels read each input once, so small ones may stay in the host's memory.
  // There is then room for out and lse, and for no further tensor.
  Staging(const Call& call, const Problem& problem, const Tensors& tensors, bool reads_once);

  const TensorBytes& bytes() const { return bytes_; }
  bool CopiesIn() const { return place_ == Place::kCopies; }

  // Stages q, k, v, the bias, the masks and the problem's tables.
  absl::Status Prepare();
  // After Prepare it has those, and the caller adds its own.
  Arguments& arguments() { return arguments_; }

  // For other tensors in Tensors::memory.
  absl::StatusOr<void*> StageInput(const void* input, int64_t bytes);
  absl::StatusOr<void*> StageOutput(void* output, int64_t bytes);
  absl::Status FetchOutput(void* output, const void* staged, int64_t bytes);

  // These are for after Prepare.
  bool appends() const { return new_tokens_.count > 0; }
  void StoreUnless(const uint32_t* cancel) { new_tokens_.cancel = cancel; }
  absl::Status EnqueueAppend(StreamHandle stream) const;

 private:
  // Where the kernels find the tensors.
  enum class Place : uint8_t { kInPlace, kWindow, kCopies };

  Place ChoosePlace(bool reads_once) const;
  absl::Status StageTensors();
  absl::Status StageTables();

  StreamContext& context_;
  TableCache& tables_;
  const Problem& problem_;
  const Tensors& tensors_;
  const std::stop_token& stop_;
  const TensorBytes bytes_;
  const Place place_;
  Arguments arguments_;
  NewTokens new_tokens_{};
};

}  // namespace attnd::gpu
