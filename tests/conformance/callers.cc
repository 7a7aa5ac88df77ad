#include "tests/conformance/callers.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace attnd::test {
namespace {

constexpr int64_t kGuardBytes = 4096;
constexpr uint8_t kPoison = 0xff;  // All ones is NaN in every float type.

}  // namespace

absl::StatusOr<Callers> Callers::Make(Device& device, std::span<const Memory> memories,
                                      std::span<const uint8_t> x, int32_t tokens,
                                      int64_t y_row_bytes) {
  Callers callers(device, y_row_bytes);
  const int64_t x_row_bytes = std::ssize(x) / tokens;
  for (size_t i = 0; i < memories.size() && tokens > 0; ++i) {
    TokenRows rows{.tokens = i + 1 == memories.size() ? tokens : CeilDiv(tokens, 5),
                   .memory = memories[i]};
    const auto own = x.first(rows.tokens * x_row_bytes);
    ATTND_ASSIGN(rows.x, callers.Place({own.begin(), own.end()}, rows.memory));
    ATTND_ASSIGN(rows.y,
                 callers.Place(std::vector(rows.tokens * y_row_bytes, kPoison), rows.memory));
    callers.rows_.push_back(rows);
    x = x.subspan(own.size());
    tokens -= rows.tokens;
  }
  return callers;
}

absl::StatusOr<void*> Callers::Place(std::vector<uint8_t> bytes, Memory memory) {
  bytes.resize(bytes.size() + kGuardBytes, kPoison);
  if (memory == Memory::kDevice) return copies_.Upload(bytes);
  return on_host_.emplace_back(std::move(bytes)).data();
}

absl::StatusOr<std::vector<uint8_t>> Callers::Collect() {
  std::vector<uint8_t> y;
  for (const TokenRows& rows : rows_) {
    std::vector<uint8_t> held(rows.tokens * y_row_bytes_ + kGuardBytes);
    if (rows.memory == Memory::kDevice) {
      ATTND_TRY(copies_.Download(rows.y, held));
    } else {
      std::copy_n(static_cast<const uint8_t*>(rows.y), held.size(), held.begin());
    }
    const auto guard = held.end() - kGuardBytes;
    if (std::count(guard, held.end(), kPoison) != kGuardBytes) {
      return absl::InternalError("something was written after a caller's y");
    }
    y.insert(y.end(), held.begin(), guard);
  }
  return y;
}

const std::vector<std::vector<Memory>>& CallerMemories() {
  constexpr Memory kHost = Memory::kHost;
  constexpr Memory kDevice = Memory::kDevice;
  static const std::vector<std::vector<Memory>> memories = {{kHost},
                                                            {kDevice},
                                                            {kHost, kHost, kHost},
                                                            {kDevice, kDevice, kDevice},
                                                            {kDevice, kHost, kDevice, kHost}};
  return memories;
}

}  // namespace attnd::test
