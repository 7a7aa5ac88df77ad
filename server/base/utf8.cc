#include "server/base/utf8.h"

#include <array>
#include <bit>
#include <cstdint>

namespace attnd {

bool IsUtf8(std::string_view text) {
  // The smallest code point that needs each number of bytes.
  constexpr std::array<uint32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  for (size_t at = 0; at < text.size();) {
    const auto first = static_cast<uint8_t>(text[at++]);
    const int bytes = std::countl_one(first);
    if (bytes == 0) continue;  // ASCII.
    if (bytes == 1 || bytes > 4) return false;
    uint32_t point = first & (0x7fU >> bytes);
    for (int i = 1; i < bytes; ++i) {
      if (at == text.size()) return false;
      const auto next = static_cast<uint8_t>(text[at++]);
      if (std::countl_one(next) != 1) return false;
      point = point << 6 | (next & 0x3fU);
    }
    const bool surrogate = point >= 0xd800 && point <= 0xdfff;
    if (point < kSmallest[bytes] || point > 0x10ffff || surrogate) return false;
  }
  return true;
}

}  // namespace attnd
