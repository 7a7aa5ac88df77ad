// The servers that a gRPC target names.
#pragma once

#include <string>
#include <vector>

namespace attnd::client {

struct Target {
  // Takes any text. gRPC says what is wrong with one that is not a target.
  explicit Target(std::string given);

  // Whether it is an IP address or a socket's path, which always mean the same place.
  bool fixed() const { return !host_is_name && !custom && listed.size() < 2; }

  // The IP:PORT of each server as of now, in order. It blocks, and is empty if a lookup fails.
  std::vector<std::string> Addresses() const;

  // gRPC would hand a proxy a whole list as one address, and would look in no_proxy for a server's
  // own address where the user has put the target's name.
  bool BypassesProxies() const;
  // Whether gRPC would reach it through an HTTP proxy.
  bool UsesProxy() const;

  std::string text;
  std::string host;  // Of a list, the first.
  std::string port = "443";
  bool host_is_name = false;
  // Only gRPC can resolve it, as when it names a DNS server.
  bool custom = false;
  std::vector<std::string> listed;
};

// One machine may have an IPv4 and an IPv6 address, as localhost does.
bool AreSeveralServers(const std::vector<std::string>& addresses);

}  // namespace attnd::client
