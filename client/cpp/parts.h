// What the splitters of Attend, Project, Step, pages and sharded pools share.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "attnd/v1/attnd.pb.h"

namespace attnd::client {

struct PartLimits {
  int64_t bytes = 0;  // Of a request, and of a response.
  int64_t sequences = 0;
};

// Every server takes a call of this size, so sending one needs no question about limits first.
constexpr PartLimits kAlwaysFits = {.bytes = 64 << 10, .sequences = 256};

// Upper bounds on what a message holds besides its tensors' data and its per-head options.
constexpr int64_t kMessageBytes = 4 << 10;
constexpr int64_t kSequenceBytes = 128;

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  Range Times(int64_t factor) const { return {begin * factor, end * factor}; }
  Range Plus(int64_t offset) const { return {begin + offset, end + offset}; }
  Range FirstHalf() const { return {begin, begin + size() / 2}; }
  Range SecondHalf() const { return {begin + size() / 2, end}; }
};

template <typename... Words>
absl::Status Refuse(const Words&... words) {
  return absl::InvalidArgumentError(absl::StrCat(words...));
}

inline absl::Status WrongSize() {
  return absl::InternalError("the server answered with a tensor of the wrong size");
}

// Adds without undefined overflow. The server refuses a position that large in any case.
inline int64_t Moved(int64_t position, int64_t offset) {
  return static_cast<int64_t>(static_cast<uint64_t>(position) + static_cast<uint64_t>(offset));
}

// What one message leaves for tensors and sequences.
int64_t RoomIn(PartLimits limits, const v1::AttentionOptions& options);

// Accepts an inline [tokens, heads, head size] tensor whose sizes are safe to multiply.
absl::Status CheckTokens(const char* name, const v1::Tensor& tensor);

// Accepts sinks and ALiBi slopes that are absent, or one for each of `heads` query heads.
absl::Status CheckPerHead(const v1::AttentionOptions& options, int64_t heads);
// Drops those of the other heads.
void KeepHeads(Range heads, v1::AttentionOptions& options);

// An empty group if the pool has no such layer.
const v1::LayerGroup& GroupOf(const v1::PoolSpec& spec, int64_t layer);

inline int64_t AppendedBy(const v1::StepSequence& sequence) {
  return sequence.has_appended() ? sequence.appended() : sequence.queries();
}

// Accepts an inline [outputs, inputs] tensor, and a `bias` that suits it or is null.
absl::Status CheckWeight(const char* name, const v1::Tensor& weight, const v1::Tensor* bias);

// The larger of what one head of one query takes in a request and in its response.
int64_t QueryHeadBytes(const v1::Tensor& q, int64_t value_dim);

// These take well-formed tensors, and treat the first dimension as rows.
int64_t RowBytes(const v1::Tensor& tensor);
v1::Tensor RowsOf(const v1::Tensor& tensor, Range rows);
void AppendRows(const v1::Tensor& rows, v1::Tensor& whole);

// These treat the second dimension as columns, whose cells are a third if there is one.
int64_t CellBytes(const v1::Tensor& tensor);
v1::Tensor Gather(const v1::Tensor& whole, Range rows, Range columns);
absl::Status Scatter(const v1::Tensor& piece, Range rows, Range columns, v1::Tensor& whole);

// Empty unless the tensor is of i32 or i64.
std::vector<int64_t> SortedIndices(const v1::Tensor& tensor);

// Sums the times. The rest is the last part's.
void AddTimes(const v1::Execution& part, v1::Execution& total);

}  // namespace attnd::client
