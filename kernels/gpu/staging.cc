#include "kernels/gpu/staging.h"

#include <algorithm>
#include <cstring>

#include "kernels/base/status_macros.h"

namespace attnd::gpu {

Staging::Staging(const Call& call, const Problem& problem, const Tensors& tensors, bool reads_once)
    : context_(call.context),
      tables_(call.tables),
      problem_(problem),
      tensors_(tensors),
      stop_(call.stop),
      bytes_(BytesOf(problem, std::ssize(tensors.slots))),
      place_(ChoosePlace(reads_once)),
      arguments_{.layout = {.page_size = problem.page_size, .kv_heads = problem.kv_heads},
                 .dtype = problem.dtype,
                 .kv_dtype = problem.kv_dtype(),
                 .scaling = problem.scaling,
                 .q_heads = problem.q_heads,
                 .key_dim = problem.key_dim,
                 .value_dim = problem.value_dim,
                 .value_stride = problem.value_stride(),
                 .v_in_k = problem.v_in_k,
                 .scale = problem.scale,
                 .softcap = problem.softcap.value_or(0),
                 .visibility = Visibility(problem.rules)} {}

Staging::Place Staging::ChoosePlace(bool reads_once) const {
  if (tensors_.memory == Memory::kDevice) return Place::kInPlace;
  const int64_t bytes = bytes_.q + bytes_.k + bytes_.v + bytes_.bias + bytes_.outputs() +
                        6 * StreamContext::kWindowAlignment;
  return bytes <= StreamContext::kWindowBytes && reads_once ? Place::kWindow : Place::kCopies;
}

absl::StatusOr<void*> Staging::StageInput(const void* input, int64_t bytes) {
  if (place_ == Place::kInPlace) return const_cast<void*>(input);
  if (place_ == Place::kCopies) return context_.Upload(input, bytes, stop_);
  void* staged = context_.AllocateInWindow(bytes);
  if (bytes > 0) std::memcpy(staged, input, bytes);
  return staged;
}

// Kernels write every output, wanted or not.
absl::StatusOr<void*> Staging::StageOutput(void* output, int64_t bytes) {
  if (output == nullptr || place_ == Place::kCopies) return context_.Allocate(bytes);
  if (place_ == Place::kInPlace) return output;
  return context_.AllocateInWindow(bytes);
}

absl::Status Staging::FetchOutput(void* output, const void* staged, int64_t bytes) {
  if (output == nullptr || place_ == Place::kInPlace) return absl::OkStatus();
  if (place_ == Place::kCopies) return context_.Download(output, staged, bytes, stop_);
  std::memcpy(output, staged, bytes);
  return absl::OkStatus();
}

absl::Status Staging::StageTensors() {
  ATTND_ASSIGN(arguments_.q, StageInput(tensors_.q, bytes_.q));
  ATTND_ASSIGN(void* k, StageInput(tensors_.k, bytes_.k));
  void* v = k;
  if (!problem_.v_in_k) {
    ATTND_ASSIGN(v, StageInput(tensors_.v, bytes_.v));
  }
  if (problem_.paged()) {
    std::ranges::copy(tensors_.caches, arguments_.caches);
    new_tokens_ = {.k = k, .v = problem_.v_in_k ? nullptr : v, .count = std::ssize(tensors_.slots)};
  } else {
    arguments_.caches[0] = {k, v};
  }
  if (problem_.bias) {
    arguments_.bias_shape = *problem_.bias;
    ATTND_ASSIGN(arguments_.bias, StageInput(tensors_.bias, bytes_.bias));
  }
  if (bytes_.masks == 0) return absl::OkStatus();
  ATTND_ASSIGN(void* masks, context_.Upload(tensors_.masks, bytes_.masks, stop_));
  arguments_.masks = static_cast<uint8_t*>(masks);
  return absl::OkStatus();
}

absl::Status Staging::StageTables() {
  ATTND_TRY(tables_.Get(std::span(problem_.sequences), arguments_.sequences));
  ATTND_TRY(tables_.Get(std::span(problem_.sinks), arguments_.sinks));
  ATTND_TRY(tables_.Get(std::span(problem_.alibi_slopes), arguments_.alibi_slopes));
  if (!problem_.key_scales.empty()) {
    ATTND_TRY(tables_.Get(std::span(problem_.key_scales), arguments_.key_scales));
    ATTND_TRY(tables_.Get(std::span(problem_.value_scales), arguments_.value_scales));
  }
  ATTND_TRY(tables_.Get(tensors_.slots, new_tokens_.slots));
  arguments_.sequence_bytes = std::span(problem_.sequences).size_bytes();
  if (tensors_.pages) arguments_.page_table_bytes = std::span(*tensors_.pages).size_bytes();
  return tables_.Get(tensors_.pages, arguments_.layout.pages);
}

absl::Status Staging::Prepare() {
  ATTND_TRY(StageTensors());
  return StageTables();
}

absl::Status Staging::EnqueueAppend(StreamHandle stream) const {
  if (appends()) ATTND_GPU_CHECK(LaunchAppend(arguments_, new_tokens_, stream));
  return absl::OkStatus();
}

}  // namespace attnd::gpu
