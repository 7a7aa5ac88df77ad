#include "client/cpp/transport/target.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>
#include <utility>

#include <netdb.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace attnd::client {
namespace {

std::vector<std::string> LookUp(const std::string& host, const std::string& port, int flags) {
  const addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &first) != 0) return {};
  std::set<std::string> found;
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
    std::array<char, NI_MAXHOST> ip{};
    if (getnameinfo(each->ai_addr, each->ai_addrlen, ip.data(), ip.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      found.insert(each->ai_family == AF_INET6 ? absl::StrCat("[", ip.data(), "]:", port)
                                               : absl::StrCat(ip.data(), ":", port));
    }
  }
  freeaddrinfo(first);
  return {found.begin(), found.end()};
}

}  // namespace

Target::Target(std::string given) : text(std::move(given)) {
  absl::string_view rest = text;
  if (text.starts_with("unix:") || text.starts_with("unix-abstract:")) return;
  if (absl::ConsumePrefix(&rest, "ipv4:") || absl::ConsumePrefix(&rest, "ipv6:")) {
    absl::ConsumePrefix(&rest, "///");
    listed = absl::StrSplit(rest, ',', absl::SkipEmpty());
    rest = listed.empty() ? absl::string_view() : listed.front();
  } else if (!absl::ConsumePrefix(&rest, "dns:///")) {
    absl::ConsumePrefix(&rest, "dns:");
    custom = rest.find('/') != absl::string_view::npos;
    rest.remove_prefix(rest.rfind('/') + 1);
  }
  const size_t colon = rest.rfind(':');
  const bool has_port = colon != absl::string_view::npos && !absl::EndsWith(rest, "]");
  if (has_port) port = std::string(rest.substr(colon + 1));
  if (has_port) rest = rest.substr(0, colon);
  host = std::string(absl::StripSuffix(absl::StripPrefix(rest, "["), "]"));
  host_is_name = listed.empty() && !custom && LookUp(host, port, AI_NUMERICHOST).empty();
}

std::vector<std::string> Target::Addresses() const {
  return host_is_name ? LookUp(host, port, 0) : listed;
}

bool Target::BypassesProxies() const {
  const char* exempt = std::getenv("no_grpc_proxy");
  if (exempt == nullptr) exempt = std::getenv("no_proxy");
  const std::vector<absl::string_view> endings =
      absl::StrSplit(exempt == nullptr ? "" : exempt, ',', absl::SkipWhitespace());
  return listed.size() > 1 || std::ranges::any_of(endings, [&](absl::string_view ending) {
           return absl::EndsWithIgnoreCase(host, absl::StripAsciiWhitespace(ending));
         });
}

bool Target::UsesProxy() const {
  const auto is_set = [](const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr && *value != '\0';
  };
  return (is_set("grpc_proxy") || is_set("https_proxy") || is_set("http_proxy")) &&
         !BypassesProxies();
}

bool AreSeveralServers(const std::vector<std::string>& addresses) {
  const auto ipv6 = std::ranges::count_if(
      addresses, [](const std::string& address) { return address.starts_with('['); });
  return ipv6 > 1 || std::ssize(addresses) - ipv6 > 1;
}

}  // namespace attnd::client
