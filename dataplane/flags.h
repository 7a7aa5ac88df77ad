// The two words by which a client and a server hand a layer to each other. A GPU's stream can write
// the first and wait for both, with no help from its host.
#pragma once

#include <atomic>
#include <cstdint>

namespace attnd::dataplane {

struct alignas(64) Flags {
  // In `state`: the outputs are complete. Any lower number is the tag of a layer that is posted.
  static constexpr uint32_t kDone = uint32_t{1} << 31;
  // A wait ends when the two words, read as one, have any of these bits.
  static constexpr uint64_t kEndsWait = ~uint64_t{kDone - 1};

  bool ends_wait() const { return state == kDone || released != 0; }

  // The client posts a layer by writing its tag, and the server answers with kDone. A graph replays
  // fixed values, so nothing here counts steps.
  std::atomic<uint32_t> state = kDone;
  // Either side sets it to fail the step, which ends that wait and all later ones. Only the client
  // clears it.
  std::atomic<uint32_t> released = 0;
  // How many posts the server's host has answered. It rises before `state` is kDone.
  std::atomic<uint64_t> delivered = 0;
};

}  // namespace attnd::dataplane
