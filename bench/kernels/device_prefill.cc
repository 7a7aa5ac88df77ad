#include "bench/kernels/device_prefill.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "kernels/base/status_macros.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/sample.h"
#include "kernels/reference/values.h"

namespace attnd::bench {
namespace {

// A prime, so that no stride of heads or tiles meets the same vectors again.
constexpr int64_t kPatternVectors = 8191;
constexpr int kSampledHeads = 4;
constexpr int kSampledQueries = 4;

// Step `step` of `steps` from the first of `count` things to the last.
int64_t Spread(int step, int steps, int64_t count) { return (count - 1) * step / (steps - 1); }

}  // namespace

DevicePrefill::DevicePrefill(Device& device, const Problem& problem)
    : device_(device), problem_(problem) {
  std::mt19937 random(1);
  for (std::vector<uint8_t>* pattern : {&q_, &k_, &v_}) {
    *pattern = reference::DrawNormal(problem.dtype, kPatternVectors * vector_bytes(), random);
  }
}

absl::StatusOr<std::unique_ptr<DevicePrefill>> DevicePrefill::Make(Device& device,
                                                                   const Problem& problem) {
  std::unique_ptr<DevicePrefill> batch(new DevicePrefill(device, problem));
  const TensorBytes bytes = BytesOf(problem);
  Tensors& tensors = batch->tensors_;
  tensors.memory = Memory::kDevice;
  ATTND_ASSIGN(tensors.q, batch->Repeat(batch->q_, bytes.q));
  ATTND_ASSIGN(tensors.k, batch->Repeat(batch->k_, bytes.k));
  ATTND_ASSIGN(tensors.v, batch->Repeat(batch->v_, bytes.v));
  ATTND_ASSIGN(tensors.out, batch->Allocate(bytes.out));
  ATTND_ASSIGN(void* lse, batch->Allocate(bytes.lse));
  tensors.lse = static_cast<float*>(lse);
  batch->SampleRows();
  return batch;
}

absl::StatusOr<void*> DevicePrefill::Allocate(int64_t bytes) {
  ATTND_ASSIGN(buffers_.emplace_back(), device_.Allocate(bytes));
  return buffers_.back()->data();
}

// Only the first copy crosses from the host.
absl::StatusOr<void*> DevicePrefill::Repeat(const std::vector<uint8_t>& pattern, int64_t bytes) {
  ATTND_ASSIGN(void* const first, Allocate(bytes));
  int64_t filled = std::min(std::ssize(pattern), bytes);
  ATTND_TRY(device_.Scatter({&first, 1}, pattern.data(), filled));
  for (; filled < bytes; filled *= 2) {
    void* const next = static_cast<char*>(first) + filled;
    ATTND_TRY(device_.Copy({&next, 1}, {&first, 1}, std::min(filled, bytes - filled)));
  }
  return first;
}

// One head of some tokens of an input that has `heads`, as [tokens, D].
std::vector<uint8_t> DevicePrefill::HeadOf(const std::vector<uint8_t>& pattern, int64_t first,
                                           int64_t tokens, int32_t head, int32_t heads) const {
  std::vector<uint8_t> vectors(tokens * vector_bytes());
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t from = ((first + token) * heads + head) % kPatternVectors;
    std::memcpy(&vectors[token * vector_bytes()], &pattern[from * vector_bytes()], vector_bytes());
  }
  return vectors;
}

void DevicePrefill::SampleRows() {
  const int32_t heads = problem_.q_heads;
  Problem alone = problem_;
  alone.q_heads = alone.kv_heads = 1;
  alone.sequences.resize(1);
  for (int i = 0; i < kSampledHeads; ++i) {
    const int64_t index = Spread(i, kSampledHeads, std::ssize(problem_.sequences) * heads);
    const Sequence& sequence = problem_.sequences[index / heads];
    const int32_t head = index % heads;
    const int32_t kv_head = head / problem_.group_size();
    const std::vector<uint8_t> q = HeadOf(q_, sequence.query_row, sequence.queries, head, heads);
    const std::vector<uint8_t> k =
        HeadOf(k_, sequence.key_row, sequence.keys, kv_head, problem_.kv_heads);
    const std::vector<uint8_t> v =
        HeadOf(v_, sequence.key_row, sequence.keys, kv_head, problem_.kv_heads);
    for (int j = 0; j < kSampledQueries; ++j) {
      // Not the first query: a causal one gives back its value, and that would swamp the others.
      const int64_t query = Spread(j + 1, kSampledQueries + 1, sequence.queries);
      void* const out = static_cast<char*>(tensors_.out) +
                        ((sequence.query_row + query) * heads + head) * vector_bytes();
      if (std::ranges::count(sampled_, out) > 0) continue;
      sampled_.push_back(out);
      const reference::Row row = reference::AttendRow(
          alone, {.q = q.data(), .k = k.data(), .v = v.data()}, alone.sequences.front(), query, 0);
      expected_.insert(expected_.end(), row.out.begin(), row.out.end());
    }
  }
}

absl::StatusOr<Seconds> DevicePrefill::RunAndCheck(const Pass& pass) {
  std::vector<uint8_t> rows(sampled_.size() * vector_bytes(), 0xff);  // NaN in every type.
  ATTND_TRY(device_.Scatter(sampled_, rows.data(), vector_bytes()));
  ATTND_ASSIGN(const KernelTimes times,
               RunAndWait(device_, AttentionOp{&problem_, tensors_, {&pass, 1}}));
  ATTND_TRY(device_.Gather(rows.data(), sampled_, vector_bytes()));
  reference::RelativeError error;
  error.Add(reference::ToDoubles(problem_.dtype, rows), expected_);
  ATTND_TRY(error.Check("out", problem_.dtype,
                        reference::ToleranceOf(problem_.dtype, problem_.precision)));
  return times.kernel;
}

}  // namespace attnd::bench
