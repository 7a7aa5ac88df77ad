#include "server/rpc/region_socket.h"

#include <array>
#include <cstring>
#include <filesystem>
#include <future>

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "absl/random/random.h"
#include "kernels/base/same_user.h"
#include "server/base/no_throw.h"
#include "server/rpc/convert/checks.h"
#include "server/rpc/convert/region_requests.h"
#include "server/rpc/convert/responses.h"
#include "server/rpc/convert/wire.h"

namespace attnd::rpc {
namespace {

// Past this, a new connection takes the place of the oldest.
constexpr size_t kMaxClients = 128;
constexpr size_t kMaxRequestBytes = 512;
constexpr int kSocketType = SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK;
// The kernel shows every user that the server's namespace does not map as this one.
constexpr uid_t kOverflowUid = 65534;

bool SendReply(int client, const absl::StatusOr<std::shared_ptr<store::Region>>& region) {
  v1::RegionSocketReply reply;
  reply.set_code(static_cast<int32_t>(region.status().code()));
  reply.set_message(std::string(region.status().message()));
  if (region.ok()) *reply.mutable_region() = ToMessage(**region);
  const std::string bytes = reply.SerializeAsString();
  return send(client, bytes.data(), bytes.size(), MSG_NOSIGNAL) >= 0;
}

}  // namespace

struct RegionSocket::Packet {
  std::string bytes;
  std::vector<Descriptor> descriptors;
  bool truncated = false;
};

// The kernel closes the descriptors that do not fit.
std::optional<RegionSocket::Packet> RegionSocket::Receive(int client) {
  Packet packet{.bytes = std::string(kMaxRequestBytes, 0)};
  iovec data{packet.bytes.data(), packet.bytes.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(2 * sizeof(int))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  const ssize_t size = recvmsg(client, &message, MSG_CMSG_CLOEXEC);
  if (size < 0) return std::nullopt;
  for (cmsghdr* part = CMSG_FIRSTHDR(&message); part != nullptr;
       part = CMSG_NXTHDR(&message, part)) {
    if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS) continue;
    for (size_t offset = 0; CMSG_LEN(offset) < part->cmsg_len; offset += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(part) + offset, sizeof(int));
      packet.descriptors.emplace_back(number);
    }
  }
  if (size == 0 && packet.descriptors.empty()) return std::nullopt;  // The client has gone.
  packet.bytes.resize(size);
  packet.truncated = (message.msg_flags & MSG_TRUNC) != 0;
  return packet;
}

RegionSocket::Registered RegionSocket::Register(const Packet& packet) const {
  if (packet.truncated) return Invalid("the request has over ", kMaxRequestBytes, " bytes");
  v1::RegisterRegionRequest request;
  ATTND_TRY(Parse(packet.bytes, request));
  store::Store& store = engine_.store();
  const auto add = [&](const OpenRegion& open) -> Registered {
    ATTND_ASSIGN(store::Identity* const caller,
                 authenticator_.Identify(request.lease(), request.region_key()));
    return store.regions().Add({*caller, request.lease(), request.request_id(), "RegisterRegion"},
                               open);
  };
  if (request.has_cuda()) {
    if (kind_ == Kind::kFile) return Invalid("cuda is set, but this socket takes only host memory");
    if (!packet.descriptors.empty()) return Invalid("cuda is set, but a descriptor came too");
    ATTND_ASSIGN(const OpenRegion open, ReadGpuRegion(request, engine_.router()));
    const auto task = std::make_shared<std::packaged_task<Registered()>>([&] { return add(open); });
    std::future<Registered> added = task->get_future();
    store.housekeeper().Post([task] { (*task)(); });
    return added.get();
  }
  ATTND_TRY(InRange("size", request.size(), 1, store::kMaxRegionSize));
  if (packet.descriptors.size() != 1) {
    return Invalid("the request came with ", packet.descriptors.empty() ? "no" : "several",
                   " descriptors, but must have one memfd");
  }
  return add([&] { return store::MapMemfd(packet.descriptors.front().get(), request.size()); });
}

absl::StatusOr<std::unique_ptr<RegionSocket>> RegionSocket::AtPath(
    const std::string& path, engine::Engine& engine, const Authenticator& authenticator) {
  const auto refuse = [&](const std::string& cause) {
    return Unmet("--region-socket ", path, ": ", cause);
  };
  const auto failed = [&] { return refuse(std::generic_category().message(errno)); };
  std::error_code error;
  const std::filesystem::path file = std::filesystem::absolute(path, error);
  sockaddr_un address{.sun_family = AF_UNIX};
  if (error || file.native().size() >= sizeof(address.sun_path)) {
    return refuse(
        absl::StrCat("the full path must have under ", sizeof(address.sun_path), " bytes"));
  }
  std::ranges::copy(file.native(), address.sun_path);
  const auto* name = reinterpret_cast<const sockaddr*>(&address);

  struct stat found = {};
  if (lstat(file.c_str(), &found) == 0) {
    if (!S_ISSOCK(found.st_mode)) return refuse("a file that is not a socket is there");
    const Descriptor probe(socket(AF_UNIX, kSocketType, 0));
    if (connect(probe.get(), name, sizeof(address)) == 0 || errno != ECONNREFUSED) {
      return refuse("the socket is in use");
    }
    unlink(file.c_str());
  }
  // A set-group-ID folder is how an operator shares files with a group. bind gives the file the
  // socket's mode, less the umask.
  const bool shared =
      stat(file.parent_path().c_str(), &found) == 0 && (found.st_mode & S_ISGID) != 0;
  Descriptor listener(socket(AF_UNIX, kSocketType, 0));
  Descriptor wakeup(eventfd(0, EFD_CLOEXEC));
  if (listener.get() < 0 || wakeup.get() < 0 || fchmod(listener.get(), shared ? 0660 : 0600) != 0 ||
      bind(listener.get(), name, sizeof(address)) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    return failed();
  }
  return std::make_unique<RegionSocket>(Kind::kFile, file, std::move(listener), std::move(wakeup),
                                        engine, authenticator);
}

absl::StatusOr<std::unique_ptr<RegionSocket>> RegionSocket::ForSameUser(
    engine::Engine& engine, const Authenticator& authenticator) {
  if (geteuid() == kOverflowUid) {
    return Unmet("the server runs as user ", kOverflowUid, ", which stands for all unmapped users");
  }
  absl::BitGen random;
  const std::string name =
      absl::StrCat("attnd-", absl::Hex(absl::Uniform<uint64_t>(random), absl::kZeroPad16));
  sockaddr_un address{.sun_family = AF_UNIX};
  std::ranges::copy(name, address.sun_path + 1);
  const socklen_t size = offsetof(sockaddr_un, sun_path) + 1 + name.size();
  Descriptor listener(socket(AF_UNIX, kSocketType, 0));
  Descriptor wakeup(eventfd(0, EFD_CLOEXEC));
  if (listener.get() < 0 || wakeup.get() < 0 ||
      bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), size) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return Unmet("there is no abstract Unix socket: ", std::generic_category().message(errno));
  }
  return std::make_unique<RegionSocket>(Kind::kSameUser, name, std::move(listener),
                                        std::move(wakeup), engine, authenticator);
}

RegionSocket::RegionSocket(Kind kind, std::string name, Descriptor listener, Descriptor wakeup,
                           engine::Engine& engine, const Authenticator& authenticator)
    : kind_(kind),
      name_(std::move(name)),
      listener_(std::move(listener)),
      wakeup_(std::move(wakeup)),
      engine_(engine),
      authenticator_(authenticator),
      thread_([this] { Work(); }) {}

RegionSocket::~RegionSocket() {
  if (kind_ == Kind::kFile) unlink(name_.c_str());
  eventfd_write(wakeup_.get(), 1);
  thread_.join();
}

void RegionSocket::Work() {
  std::vector<Descriptor> clients;  // Oldest first.
  while (true) {
    std::vector<pollfd> watched = {{wakeup_.get(), POLLIN}, {listener_.get(), POLLIN}};
    for (const Descriptor& client : clients) watched.push_back({client.get(), POLLIN});
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    if (watched[0].revents != 0) return;
    for (int64_t i = std::ssize(clients) - 1; i >= 0; --i) {
      if (watched[2 + i].revents != 0 && !Serve(clients[i].get()))
        clients.erase(clients.begin() + i);
    }
    if (watched[1].revents != 0) Accept(clients);
  }
}

void RegionSocket::Accept(std::vector<Descriptor>& clients) const {
  Descriptor client(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (client.get() < 0) {
    // Out of descriptors, the listener stays ready, and the loop would spin.
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return;
  }
  // An abstract socket has no permissions. A stranger must not take a client's place either.
  if (kind_ == Kind::kSameUser && !IsSameUser(client.get())) {
    SendReply(client.get(),
              absl::PermissionDeniedError(
                  "this socket serves only the server's own user: see --region-socket"));
    return;
  }
  if (clients.size() == kMaxClients) clients.erase(clients.begin());
  clients.push_back(std::move(client));
}

bool RegionSocket::Serve(int client) const {
  std::optional<Packet> packet = Receive(client);
  if (!packet) return false;
  const Registered region = engine::NoThrow([&] { return Register(*packet); });
  packet.reset();
  return SendReply(client, region);
}

}  // namespace attnd::rpc
