#include "server/rpc/transport/listener.h"

#include <array>
#include <memory>

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace attnd::rpc {
namespace {

// The port has the same place in an address of either family.
in_port_t& PortIn(sockaddr& address) { return reinterpret_cast<sockaddr_in&>(address).sin_port; }

// Returns whether the port is in use at one of the host's addresses.
bool ListenOn(const std::string& host, Listeners& listeners) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &wanted, &found) != 0) return false;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  std::vector<std::string> seen;  // A hosts file may repeat an address.
  for (addrinfo* each = found; each != nullptr; each = each->ai_next) {
    const std::string bytes(reinterpret_cast<const char*>(each->ai_addr), each->ai_addrlen);
    if (std::ranges::count(seen, bytes) > 0) continue;
    seen.push_back(bytes);
    Descriptor listener(socket(each->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    const int on = 1;
    const int off = 0;
    setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
    PortIn(*each->ai_addr) = htons(listeners.port);
    if (bind(listener.get(), each->ai_addr, each->ai_addrlen) != 0 ||
        listen(listener.get(), SOMAXCONN) != 0) {
      if (errno == EADDRINUSE) return true;
      continue;
    }
    getsockname(listener.get(), each->ai_addr, &each->ai_addrlen);
    listeners.port = ntohs(PortIn(*each->ai_addr));
    listeners.sockets.push_back(std::move(listener));
  }
  return false;
}

}  // namespace

absl::StatusOr<Listeners> Listen(const std::string& address) {
  const size_t colon = address.rfind(':');
  const std::string host(
      absl::StripSuffix(absl::StripPrefix(absl::string_view(address).substr(0, colon), "["), "]"));
  Listeners listeners{.port = std::stoi(address.substr(colon + 1))};
  const bool wildcard = host == "0.0.0.0" || host == "::";
  bool in_use = ListenOn(wildcard ? "::" : host, listeners);
  if (wildcard && listeners.sockets.empty() && !in_use) in_use = ListenOn("0.0.0.0", listeners);
  if (!in_use && !listeners.sockets.empty()) return listeners;
  return absl::UnavailableError(
      absl::StrCat("cannot listen on --listen ", address, ": ",
                   in_use ? "the port is in use"
                          : "the address is not this machine's, or the port is not this user's"));
}

std::string PeerOf(int socket) {
  sockaddr_storage storage{};
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  std::array<char, NI_MAXHOST> host{};
  getpeername(socket, address, &size);
  getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return absl::StrCat(host.data(), " port ", ntohs(PortIn(*address)));
}

}  // namespace attnd::rpc
