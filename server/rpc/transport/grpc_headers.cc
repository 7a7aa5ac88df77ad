#include "server/rpc/transport/grpc_headers.h"

#include <array>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace attnd::rpc {
namespace {

constexpr size_t kMostValueBytes = 8 << 10;
// Clients refuse over 8 KiB of trailers.
constexpr size_t kMostMessageBytes = 6 << 10;

// The text is a number and a letter for its unit. Anything else sets no deadline.
std::chrono::steady_clock::time_point DeadlineAfter(absl::string_view timeout) {
  using Clock = std::chrono::steady_clock;
  constexpr absl::string_view kUnits = "HMSmun";
  constexpr std::array kSeconds = {3600.0, 60.0, 1.0, 1e-3, 1e-6, 1e-9};
  constexpr double kNever = 1e9;
  const size_t unit = timeout.empty() ? kUnits.npos : kUnits.find(timeout.back());
  uint32_t count = 0;
  if (unit == kUnits.npos || !absl::SimpleAtoi(timeout.substr(0, timeout.size() - 1), &count) ||
      count * kSeconds[unit] > kNever) {
    return Clock::time_point::max();
  }
  return Clock::now() +
         duration_cast<Clock::duration>(std::chrono::duration<double>(count * kSeconds[unit]));
}

std::string PercentEncoded(absl::string_view text) {
  std::string encoded;
  for (size_t i = 0; i < text.size() && encoded.size() < kMostMessageBytes; ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    // HTTP/2 allows no space at either end of a value.
    const bool plain = byte == ' ' ? i > 0 && i + 1 < text.size() : byte > ' ' && byte <= '~';
    if (plain && byte != '%') {
      encoded += text[i];
    } else {
      absl::StrAppend(&encoded, "%", absl::Hex(byte, absl::kZeroPad2));
    }
  }
  return encoded;
}

}  // namespace

void HeaderReader::Add(absl::string_view name, absl::string_view value) {
  value = value.substr(0, kMostValueBytes);
  if (name == ":path") {
    headers_.path = std::string(value);
  } else if (name == "content-type") {
    is_grpc_ = absl::StartsWith(value, "application/grpc");
  } else if (name == "grpc-timeout") {
    headers_.deadline = DeadlineAfter(value);
  } else if (name == "authorization") {
    headers_.authorization.reset();
    if (++authorizations_ == 1) headers_.authorization.emplace(value);
  }
}

HeaderFields ResponseHeaders(bool request_is_grpc) {
  return {{":status", request_is_grpc ? "200" : "415"},
          {"content-type", "application/grpc"},
          {"grpc-accept-encoding", "identity"}};
}

HeaderFields Trailers(const absl::Status& status) {
  // Abseil's codes are gRPC's.
  HeaderFields fields = {{"grpc-status", absl::StrCat(status.raw_code())}};
  if (!status.ok()) fields.emplace_back("grpc-message", PercentEncoded(status.message()));
  status.ForEachPayload([&](absl::string_view name, const absl::Cord& /*payload*/) {
    fields.emplace_back(name, "1");
  });
  return fields;
}

}  // namespace attnd::rpc
