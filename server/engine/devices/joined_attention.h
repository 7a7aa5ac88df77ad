// Joins the attention of calls that share a launch.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/api/rules/dense_tensors.h"
#include "server/engine/queue/work.h"

namespace attnd::engine {

// The calls' sequences, masks, pages and slots as one problem. Its tensors have no q, k, v or
// outputs.
class JoinedAttention {
 public:
  explicit JoinedAttention(std::span<const AttentionWork* const> calls);
  JoinedAttention(const JoinedAttention&) = delete;
  JoinedAttention& operator=(const JoinedAttention&) = delete;

  // It borrows this object.
  const AttentionWork& work() const { return work_; }

 private:
  void Append(const AttentionWork& call, std::vector<int32_t>& pages);

  Problem problem_;
  AttentionWork work_;
  std::vector<uint8_t> masks_;
  std::vector<CacheLayer> caches_;
  std::vector<int64_t> head_strides_;
  std::vector<Slot> slots_;
};

AttentionRows RowsOf(const AttentionWork& call);

// The callers' q, k and v end to end on the host, with room for their outputs. A device gathers
// only what lies in its own memory.
class JoinedHostTensors {
 public:
  // Borrows `callers`, and points `joined` at its own buffers.
  JoinedHostTensors(std::span<const AttentionRows> callers, AttentionWork& joined);

  // Copies each caller's results to its own outputs.
  void Scatter() const;

 private:
  std::span<const AttentionRows> callers_;
  std::unique_ptr<char[]> buffer_;
  DenseTensors dense_;
};

}  // namespace attnd::engine
