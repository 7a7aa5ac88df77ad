#include "client/cli/output_file.h"

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include <unistd.h>

#include "absl/cleanup/cleanup.h"
#include "client/cli/command.h"

namespace attnd::cli {

namespace fs = std::filesystem;

void WriteWhole(const std::string& path, const std::function<void(std::ostream&)>& write) {
  // A device or a pipe cannot be replaced, and a link should stay a link.
  std::error_code error;
  const bool in_place = fs::exists(path, error) && !fs::is_regular_file(path, error);
  const fs::path target = in_place ? fs::path(path) : fs::weakly_canonical(path, error);
  const fs::path written = in_place ? path : absl::StrCat(target.string(), ".", getpid(), ".tmp");
  const absl::Cleanup remove_partial = [&] {
    if (!in_place) fs::remove(written, error);
  };
  std::ofstream file(written, std::ios::binary);
  write(file);
  file.close();
  if (!file || (!in_place && std::rename(written.c_str(), target.c_str()) != 0)) {
    throw Failure("cannot write ", path, ": ", std::strerror(errno));
  }
}

}  // namespace attnd::cli
