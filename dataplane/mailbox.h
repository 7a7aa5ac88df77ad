// The host memory that the two ends of a channel share on one machine. Tensors lie in other
// regions.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "dataplane/doorbell.h"
#include "dataplane/flags.h"

namespace attnd::dataplane {

struct Mailbox {
  static constexpr uint64_t kRingBytes = 1 << 20;
  static constexpr uint32_t kAnswerBytes = 8 << 10;

  Flags flags;
  Doorbell to_server;
  Doorbell to_client;

  // `ring` is a pipe of ChannelRequests, each after its size as a uint32. These count its bytes.
  alignas(64) std::atomic<uint64_t> written = 0;
  alignas(64) std::atomic<uint64_t> read = 0;

  // The server writes a ChannelResponse, and then raises the count.
  alignas(64) std::atomic<uint32_t> answers = 0;
  std::atomic<uint32_t> answer_bytes = 0;
  std::atomic<uint32_t> closed = 0;  // The server serves it no more, and `farewell` says why.
  std::atomic<uint32_t> farewell_bytes = 0;
  std::array<char, kAnswerBytes> answer;
  std::array<char, kAnswerBytes> farewell;

  std::array<char, kRingBytes> ring;
};

}  // namespace attnd::dataplane
