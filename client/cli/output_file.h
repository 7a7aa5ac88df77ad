// Writes a file whole or not at all.
#pragma once

#include <functional>
#include <ostream>
#include <string>

namespace attnd::cli {

void WriteWhole(const std::string& path, const std::function<void(std::ostream&)>& write);

}  // namespace attnd::cli
