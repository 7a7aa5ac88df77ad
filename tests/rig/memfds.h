// A client's side of the region socket, with no client library in between.
#pragma once

#include <cstring>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "kernels/base/descriptor.h"
#include "tests/rig/caller.h"

namespace attnd::test {

inline constexpr int64_t kMemfdBytes = 4096;

inline Descriptor Memfd(int seals = F_SEAL_SHRINK) {
  Descriptor file(memfd_create("test", MFD_ALLOW_SEALING | MFD_CLOEXEC));
  EXPECT_EQ(ftruncate(file.get(), kMemfdBytes), 0);
  EXPECT_EQ(fcntl(file.get(), F_ADD_SEALS, seals), 0);
  return file;
}

// How Socket and Offer name the socket for the server's own user.
inline std::string SameUserSocket(const Caller& caller) {
  return '\0' + caller.GetStatus().regions().same_user_socket();
}

// `join` is connect or bind.
inline Descriptor Socket(const std::string& path, decltype(connect) join = connect) {
  Descriptor end(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  std::ranges::copy(path, address.sun_path);
  const socklen_t size = offsetof(sockaddr_un, sun_path) + path.size();
  EXPECT_EQ(join(end.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
  return end;
}

inline absl::StatusOr<uint64_t> ReadReply(const Descriptor& connection) {
  std::string answer(1024, 0);
  answer.resize(std::max<ssize_t>(0, recv(connection.get(), answer.data(), answer.size(), 0)));
  v1::RegionSocketReply reply;
  EXPECT_TRUE(!answer.empty() && reply.ParseFromString(answer));
  if (reply.code() != 0) return absl::Status(static_cast<Code>(reply.code()), reply.message());
  return reply.region().region();
}

inline absl::StatusOr<uint64_t> Offer(const std::string& path, std::string bytes,
                                      const std::vector<int>& files) {
  const Descriptor connection = Socket(path);
  iovec data{bytes.data(), bytes.size()};
  std::vector<char> control(CMSG_SPACE(files.size() * sizeof(int)));
  const cmsghdr header{CMSG_LEN(files.size() * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(control.data(), &header, sizeof(header));
  std::ranges::copy(files, reinterpret_cast<int*>(control.data() + CMSG_LEN(0)));
  const msghdr message{nullptr, 0, &data, 1, control.data(), control.size()};
  EXPECT_GE(sendmsg(connection.get(), &message, MSG_NOSIGNAL), 0);
  return ReadReply(connection);
}

inline v1::RegionSlice Slice(uint64_t region, int64_t offset, int64_t size) {
  return FromText<v1::RegionSlice>(
      Substitute("region: $0 offset: $1 size: $2", region, offset, size));
}

}  // namespace attnd::test
