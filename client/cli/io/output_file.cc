#include "client/cli/io/output_file.h"

#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <random>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/base/failure.h"
#include "kernels/base/descriptor.h"

namespace attnd::cli {
namespace {

namespace fs = std::filesystem;

// These return false with errno set.

bool WriteAll(int file, std::span<const std::string_view> pieces) {
  for (std::string_view piece : pieces) {
    while (!piece.empty()) {
      const ssize_t written = write(file, piece.data(), piece.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) piece.remove_prefix(written);
    }
  }
  return true;
}

// `old` is null for a new file.
bool Replace(const fs::path& target, const struct stat* old,
             std::span<const std::string_view> pieces) {
  const fs::path folder = target.has_parent_path() ? target.parent_path() : ".";
  const fs::path draft = folder / absl::StrCat(".attnctl-", std::random_device()());
  const mode_t mode = old == nullptr ? 0666 : old->st_mode & 0777;
  // Where the file system allows, the new file has no name until it is complete, so a killed
  // process leaves nothing behind. Naming it then takes /proc, which a chroot may lack.
  const bool can_name = access("/proc/self/fd", X_OK) == 0;
  int file = can_name ? open(folder.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode) : -1;
  const bool unnamed = file >= 0;
  if (!unnamed) file = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (file < 0) return false;
  if (old != nullptr) fchmod(file, mode);  // The umask may have cleared some bits.
  const bool replaced = WriteAll(file, pieces) && fsync(file) == 0 &&
                        (!unnamed || linkat(AT_FDCWD, absl::StrCat("/proc/self/fd/", file).c_str(),
                                            AT_FDCWD, draft.c_str(), AT_SYMLINK_FOLLOW) == 0) &&
                        rename(draft.c_str(), target.c_str()) == 0;
  const int error = errno;
  close(file);
  if (!replaced) unlink(draft.c_str());
  errno = error;
  return replaced;
}

bool Write(const std::string& path, std::span<const std::string_view> pieces) {
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {
    const Descriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
    return file.get() >= 0 && WriteAll(file.get(), pieces);
  }
  if (exists ? access(path.c_str(), W_OK) != 0 : errno != ENOENT) return false;
  // A link stays a link, even one to a file that is not there yet. stat has refused a loop.
  fs::path target = path;
  for (std::error_code ignored; fs::is_symlink(target, ignored);) {
    target = target.parent_path() / fs::read_symlink(target);
  }
  return Replace(target, exists ? &old : nullptr, pieces);
}

}  // namespace

void WriteWhole(const std::string& path, std::span<const std::string_view> pieces) {
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file sizes is then an error like any other.
  if (!Write(path, pieces)) throw Failure("cannot write ", path, ": ", std::strerror(errno));
}

}  // namespace attnd::cli
