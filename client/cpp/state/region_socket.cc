#include "client/cpp/state/region_socket.h"

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "client/cpp/transport/fork.h"

namespace attnd::client {
namespace {

struct Descriptor {
  explicit Descriptor(int opened) : number(opened) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }

  const int number;
};

// Makes an error that ends with errno's text.
template <typename... Words>
absl::Status SystemError(absl::StatusCode code, const Words&... words) {
  const int error = errno;
  return {code, absl::StrCat(words..., ": ", std::generic_category().message(error))};
}

absl::Status Connect(int socket, const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) {
    return absl::FailedPreconditionError("the path of the region socket is too long: " + path);
  }
  path.copy(address.sun_path, path.size());
  if (connect(socket, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0) {
    return absl::OkStatus();
  }
  return SystemError(
      errno == EAGAIN ? absl::StatusCode::kUnavailable : absl::StatusCode::kFailedPrecondition,
      "host regions need the server on this machine, and its socket ", path, " cannot be reached");
}

absl::Status SendWithFile(int socket, std::string bytes, int file) {
  iovec data = {bytes.data(), bytes.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(file))> control{};
  msghdr message = {.msg_iov = &data,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = control.size()};
  cmsghdr* rights = CMSG_FIRSTHDR(&message);
  rights->cmsg_len = CMSG_LEN(sizeof(file));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &file, sizeof(file));
  if (sendmsg(socket, &message, MSG_NOSIGNAL) >= 0) return absl::OkStatus();
  return SystemError(absl::StatusCode::kUnavailable, "cannot write to the region socket");
}

absl::Status Receive(int socket, const Budget& budget, v1::Region& region) {
  for (pollfd ready = {.fd = socket, .events = POLLIN}; poll(&ready, 1, 10) <= 0;) {
    if (budget.stop.stop_requested()) return absl::CancelledError("the call was cancelled");
    if (absl::Now() >= budget.deadline) {
      return absl::DeadlineExceededError("the region socket did not answer in time");
    }
  }
  std::array<char, 4096> bytes{};
  const ssize_t size = recv(socket, bytes.data(), bytes.size(), 0);
  v1::RegionSocketReply reply;
  if (size <= 0 || !reply.ParseFromArray(bytes.data(), static_cast<int>(size))) {
    return absl::UnavailableError("the region socket closed without an answer");
  }
  region = reply.region();
  return {static_cast<absl::StatusCode>(reply.code()), reply.message()};
}

}  // namespace

absl::StatusOr<SharedMemory> ShareMemory(const std::string& path,
                                         const v1::RegisterRegionRequest& request,
                                         const Budget& budget) {
  const int64_t size = request.size();
  const Descriptor file(memfd_create("attnd-region", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  void* mapped = MAP_FAILED;
  if (file.number >= 0 && ftruncate(file.number, size) == 0 &&
      fcntl(file.number, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
    mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.number, 0);
  }
  if (mapped == MAP_FAILED) {
    return SystemError(absl::StatusCode::kResourceExhausted, "cannot make ", size,
                       " bytes of shared memory");
  }
  SharedMemory shared;
  shared.memory.reset(static_cast<char*>(mapped), [size](char* start) {
    StopPrivatizing(start);
    munmap(start, size);
  });
  if (absl::Status status = PrivatizeOnFork(mapped, size, file.number); !status.ok()) return status;

  absl::Status status = Retry(budget, [&] {
    const Descriptor peer(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (peer.number < 0) {
      return SystemError(absl::StatusCode::kResourceExhausted, "cannot open a socket");
    }
    absl::Status sent = Connect(peer.number, path);
    if (sent.ok()) sent = SendWithFile(peer.number, request.SerializeAsString(), file.number);
    return sent.ok() ? Receive(peer.number, budget, shared.region) : sent;
  });
  if (!status.ok()) return status;
  return shared;
}

}  // namespace attnd::client
