// Validation of UTF-8.
#pragma once

#include <string_view>

namespace attnd {

// As RFC 3629 defines it: no overlong form, no surrogate, and nothing above U+10FFFF.
bool IsUtf8(std::string_view text);

}  // namespace attnd
