// The servers that a gRPC target names.
#pragma once

#include <string>
#include <vector>

#include "client/cpp/base/budget.h"

namespace attnd::client {

struct Target {
  // Takes any text. Check says what is wrong with one that is not a target.
  explicit Target(std::string given);

  // With `plain`, it accepts only the forms that name a port, and no DNS server or socket.
  absl::Status Check(bool plain = false) const;

  // Whether it is an IP address or a socket's path, which always mean the same place.
  bool fixed() const { return !host_is_name && listed.size() < 2; }

  // The IP:PORT of each server as of now, in order. It is empty if a lookup fails.
  absl::StatusOr<std::vector<std::string>> Addresses(const Budget& budget) const;

  // The URL of the HTTP proxy that the environment names for it, if any. A list is never proxied.
  std::string Proxy() const;

  std::string text;
  std::string host;  // Of a list, the first.
  std::string port = "443";
  bool has_port = false;
  bool host_is_name = false;
  std::string resolver;  // The DNS server that it names.
  std::string path;      // Of a Unix socket. An abstract one's starts with a zero byte.
  std::vector<std::string> listed;
};

std::string JoinHostPort(const std::string& host, const std::string& port);

// One machine may have an IPv4 and an IPv6 address, as localhost does.
bool AreSeveralServers(const std::vector<std::string>& addresses);

}  // namespace attnd::client
