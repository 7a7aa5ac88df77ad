// Writes a file whole or not at all.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace attnd::cli {

// The file gets the pieces end to end. One that exists keeps its permissions, and its content if
// this throws Failure or the process or the machine stops. A device or a pipe is written in place.
void WriteWhole(const std::string& path, std::span<const std::string_view> pieces);

}  // namespace attnd::cli
