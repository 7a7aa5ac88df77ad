#include "kernels/gpu/rows.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/base/status_macros.h"

namespace attnd::gpu {
namespace {

char* InputOf(const TokenRows& caller) { return static_cast<char*>(const_cast<void*>(caller.x)); }
char* OutputOf(const TokenRows& caller) { return static_cast<char*>(caller.y); }

}  // namespace

DenseRows::DenseRows(const Call& call, std::span<const TokenRows> rows, int64_t x_row_bytes,
                     int64_t y_row_bytes)
    : call_(call), rows_(rows), x_{InputOf, x_row_bytes}, y_{OutputOf, y_row_bytes} {
  for (const TokenRows& caller : rows) {
    tokens_ += caller.tokens;
    if (caller.memory == Memory::kHost) host_tokens_ += caller.tokens;
  }
  int64_t room = StreamContext::kWindowBytes;
  for (Operand* operand : {&x_, &y_}) {
    operand->in_window = StageBytes(*operand) <= room;
    if (operand->in_window) room -= RoundUp(StageBytes(*operand), StreamContext::kWindowAlignment);
  }
}

template <typename Copy>
void DenseRows::ForEachRun(const Operand& operand, int64_t begin, int64_t size, Copy copy) const {
  int64_t start = 0;
  for (const TokenRows& caller : rows_) {
    if (caller.memory != Memory::kHost) continue;
    const int64_t end = start + caller.tokens * operand.row_bytes;
    const int64_t from = std::max(start, begin);
    const int64_t to = std::min(end, begin + size);
    if (from < to) copy(operand.of(caller) + (from - start), from - begin, to - from);
    start = end;
  }
}

absl::Status DenseRows::Place(Operand& operand, bool usable_in_window) {
  if (rows_.size() == 1 && host_tokens_ == 0) {
    operand.dense = operand.of(rows_.front());
    return absl::OkStatus();
  }
  StreamContext& context = call_.context;
  ATTND_ASSIGN(void* stage, operand.in_window ? context.AllocateInWindow(StageBytes(operand))
                                              : context.Allocate(StageBytes(operand)));
  operand.stage = static_cast<char*>(stage);
  if (host_tokens_ == tokens_ && (usable_in_window || !operand.in_window)) {
    operand.dense = stage;
    return absl::OkStatus();
  }
  ATTND_ASSIGN(operand.dense, context.Allocate(tokens_ * operand.row_bytes));
  if (host_tokens_ == tokens_) {
    operand.apart.first = stage;
    return absl::OkStatus();
  }
  std::vector<void*> list;
  list.reserve(tokens_);
  char* staged = operand.stage;
  for (const TokenRows& caller : rows_) {
    char* own = operand.of(caller);
    char*& next = caller.memory == Memory::kHost ? staged : own;
    for (int32_t token = 0; token < caller.tokens; ++token, next += operand.row_bytes) {
      list.push_back(next);
    }
  }
  return call_.tables.Get<void*>(list, operand.apart.list);
}

absl::Status DenseRows::Prepare() {
  ATTND_TRY(Place(x_, false));
  ATTND_TRY(Place(y_, true));
  const auto fill = [&](char* piece, int64_t begin, int64_t size) {
    ForEachRun(x_, begin, size, [&](const char* run, int64_t offset, int64_t bytes) {
      std::memcpy(piece + offset, run, bytes);
    });
  };
  if (!x_.in_window && rows_.size() == 1) {
    return call_.context.CopyIn(x_.stage, rows_.front().x, StageBytes(x_), call_.stop);
  }
  if (!x_.in_window) return call_.context.Send(x_.stage, StageBytes(x_), call_.stop, fill);
  fill(x_.stage, 0, StageBytes(x_));
  return absl::OkStatus();
}

absl::Status DenseRows::EnqueueGather(StreamHandle stream) const {
  if (!x_.moves()) return absl::OkStatus();
  return ToStatus(LaunchCopy({.first = x_.dense}, x_.apart, tokens_, x_.row_bytes, stream),
                  "gathering x");
}

absl::Status DenseRows::EnqueueScatter(StreamHandle stream) const {
  if (!y_.moves()) return absl::OkStatus();
  return ToStatus(LaunchCopy(y_.apart, {.first = y_.dense}, tokens_, y_.row_bytes, stream),
                  "scattering y");
}

absl::Status DenseRows::Fetch() const {
  const auto drain = [&](const char* piece, int64_t begin, int64_t size) {
    ForEachRun(y_, begin, size, [&](char* run, int64_t offset, int64_t bytes) {
      std::memcpy(run, piece + offset, bytes);
    });
  };
  if (!y_.in_window && rows_.size() == 1) {
    return call_.context.Download(rows_.front().y, y_.stage, StageBytes(y_), call_.stop);
  }
  if (!y_.in_window) return call_.context.Receive(y_.stage, StageBytes(y_), call_.stop, drain);
  drain(y_.stage, 0, StageBytes(y_));
  return absl::OkStatus();
}

}  // namespace attnd::gpu
