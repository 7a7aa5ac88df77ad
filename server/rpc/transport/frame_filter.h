// Follows the frames that arrive, and mends the one way in which gRPC's clients break HTTP/2.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include <nghttp2/nghttp2.h>

#include "absl/strings/string_view.h"

namespace attnd::rpc {

// gRPC 1.51 resets a call that is cancelled early even if it has not yet sent its headers. nghttp2
// would end the connection for that, with all its other calls, so such a reset is given a type
// that nghttp2 ignores.
class FrameFilter {
 public:
  static constexpr size_t kHeaderBytes = 9;

  struct Data {
    int32_t stream = 0;
    size_t bytes = 0;
  };
  // What is still to come of the present frame, if that is all a stream's data.
  Data DataAhead() const {
    if (payload_left_ == 0 || last_opened_ == 0 || header_[3] != NGHTTP2_DATA ||
        (header_[4] & NGHTTP2_FLAG_PADDED) != 0) {
      return {};
    }
    return {static_cast<int32_t>(BigEndian(5, 4) & INT32_MAX), payload_left_};
  }

  // Takes some bytes off `input`, and returns those to parse, which are good until the next call.
  absl::string_view Next(absl::string_view& input) {
    if (payload_left_ > 0) {
      const absl::string_view payload = input.substr(0, payload_left_);
      input.remove_prefix(payload.size());
      payload_left_ -= payload.size();
      return payload;
    }
    const size_t taken = input.copy(&header_[filled_], header_.size() - filled_);
    input.remove_prefix(taken);
    filled_ = (filled_ + taken) % header_.size();
    if (filled_ != 0) return {};
    payload_left_ = BigEndian(0, 3);
    const uint32_t stream = BigEndian(5, 4);
    char& type = header_[3];
    if (type == NGHTTP2_HEADERS) last_opened_ = std::max(last_opened_, stream);
    if (type == NGHTTP2_RST_STREAM && stream > last_opened_) type = kUnassignedType;
    return {header_.data(), header_.size()};
  }

 private:
  static constexpr char kUnassignedType = 0x7f;

  uint32_t BigEndian(size_t first, size_t count) const {
    uint32_t number = 0;
    for (size_t i = first; i < first + count; ++i) {
      number = number << 8 | static_cast<uint8_t>(header_[i]);
    }
    return number;
  }

  size_t payload_left_ = NGHTTP2_CLIENT_MAGIC_LEN;
  std::array<char, kHeaderBytes> header_{};
  size_t filled_ = 0;
  uint32_t last_opened_ = 0;
};

}  // namespace attnd::rpc
