// For the server and the client, which both write messages around tensors that they do not copy.
#pragma once

#include <cstdint>
#include <string>

namespace attnd {

// Of a protobuf field that has a length.
constexpr uint32_t TagOf(int number) { return number << 3 | 2; }

// What comes before the `size` bytes of such a field.
inline std::string FieldPrefix(int number, uint64_t size) {
  std::string bytes;
  for (uint64_t value : {uint64_t{TagOf(number)}, size}) {
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    bytes += static_cast<char>(value);
  }
  return bytes;
}

}  // namespace attnd
