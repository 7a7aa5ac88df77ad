#include "client/cpp/transport/target.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>
#include <utility>

#include <arpa/inet.h>
#include <netdb.h>
#include <resolv.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/cpp/base/workers.h"

namespace attnd::client {
namespace {

// The family of an IP address, or 0 for anything else.
int FamilyOf(const std::string& host) {
  in6_addr ignored{};
  if (inet_pton(AF_INET, host.c_str(), &ignored) == 1) return AF_INET;
  return inet_pton(AF_INET6, host.substr(0, host.find('%')).c_str(), &ignored) == 1 ? AF_INET6 : 0;
}

std::set<std::string> AskSystem(const std::string& host) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &first) != 0) return {};
  std::set<std::string> found;
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
    std::array<char, NI_MAXHOST> ip{};
    if (getnameinfo(each->ai_addr, each->ai_addrlen, ip.data(), ip.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      found.insert(ip.data());
    }
  }
  freeaddrinfo(first);
  return found;
}

std::set<std::string> AskResolver(const Target& resolver, const std::string& host) {
  struct __res_state state = {};  // NOLINT(bugprone-reserved-identifier)
  if (res_ninit(&state) != 0) return {};
  state.nscount = 1;
  state.nsaddr_list[0] = {AF_INET, htons(resolver.has_port ? std::stoi(resolver.port) : 53)};
  inet_pton(AF_INET, resolver.host.c_str(), &state.nsaddr_list[0].sin_addr);
  std::set<std::string> found;
  std::vector<unsigned char> answer(NS_MAXMSG);
  for (const auto& [type, family, size] :
       {std::tuple{ns_t_a, AF_INET, 4}, {ns_t_aaaa, AF_INET6, 16}}) {
    const int length = res_nsearch(&state, host.c_str(), ns_c_in, type, answer.data(), NS_MAXMSG);
    ns_msg message{};
    if (length < 0 || ns_initparse(answer.data(), length, &message) != 0) continue;
    ns_rr record{};
    for (int i = 0; ns_parserr(&message, ns_s_an, i, &record) == 0; ++i) {
      if (record.type != type || record.rdlength != size) continue;
      std::array<char, INET6_ADDRSTRLEN> ip{};
      found.insert(inet_ntop(family, record.rdata, ip.data(), ip.size()));
    }
  }
  res_nclose(&state);
  return found;
}

const char* FirstVariable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) return value;
  }
  return "";
}

}  // namespace

Target::Target(std::string given) : text(std::move(given)) {
  absl::string_view rest = text;
  if (absl::ConsumePrefix(&rest, "unix:") || absl::ConsumePrefix(&rest, "unix-abstract:")) {
    const bool abstract = text.starts_with("unix-");
    path = abstract ? '\0' + std::string(rest) : std::string(absl::StripPrefix(rest, "//"));
    return;
  }
  if (absl::ConsumePrefix(&rest, "ipv4:") || absl::ConsumePrefix(&rest, "ipv6:")) {
    listed = absl::StrSplit(absl::StripPrefix(rest, "///"), ',');
    rest = listed.front();
  } else if (absl::ConsumePrefix(&rest, "dns://")) {
    resolver = std::string(rest.substr(0, rest.find('/')));
    rest.remove_prefix(std::min(rest.size(), resolver.size() + 1));
  } else if (std::ranges::count(rest, ':') > 1 ||
             !absl::ascii_isdigit(text.c_str()[text.rfind(':') + 1])) {
    absl::ConsumePrefix(&rest, "dns:");
  }
  const size_t colon = rest.rfind(':');
  has_port = colon != absl::string_view::npos && !absl::EndsWith(rest, "]");
  if (has_port) port = std::string(rest.substr(colon + 1));
  if (has_port) rest = rest.substr(0, colon);
  host = std::string(absl::StripSuffix(absl::StripPrefix(rest, "["), "]"));
  host_is_name = listed.empty() && FamilyOf(host) == 0;
}

absl::Status Target::Check(bool plain) const {
  uint32_t number = 0;
  const bool named = !host.empty() && std::ranges::all_of(host, absl::ascii_isgraph) &&
                     host.find_first_of(":/,") == std::string::npos;
  bool good = absl::SimpleAtoi(port, &number) && number <= UINT16_MAX && (has_port || !plain) &&
              (host_is_name ? named : !host.empty() || !path.empty());
  for (const std::string& address : listed) {
    const Target one(address);
    good &= one.Check(plain).ok() && FamilyOf(one.host) == (text[3] == '4' ? AF_INET : AF_INET6);
  }
  if (!resolver.empty()) {
    const Target server(resolver);
    good &= !plain && server.Check().ok() && FamilyOf(server.host) == AF_INET;
  }
  if (good) return absl::OkStatus();
  return Refuse("the address is '", text, "', but must be HOST:PORT, dns:///HOST:PORT, ",
                plain ? "" : "dns://IPV4/HOST:PORT, unix:PATH, ",
                "ipv4:IP:PORT,... or ipv6:[IP]:PORT,...");
}

absl::StatusOr<std::vector<std::string>> Target::Addresses(const Budget& budget) const {
  if (!host_is_name) return listed.empty() ? std::vector{JoinHostPort(host, port)} : listed;
  // A lookup cannot be interrupted.
  const auto found = std::make_shared<std::set<std::string>>();
  ATTND_TRY(RunDetached(budget, [*this, found] {
    *found = resolver.empty() ? AskSystem(host) : AskResolver(Target(resolver), host);
  }));
  std::vector<std::string> addresses;
  for (const std::string& ip : *found) addresses.push_back(JoinHostPort(ip, port));
  std::ranges::sort(addresses);
  return addresses;
}

std::string Target::Proxy() const {
  const std::vector<absl::string_view> endings =
      absl::StrSplit(FirstVariable({"no_grpc_proxy", "no_proxy"}), ',', absl::SkipWhitespace());
  const bool exempt = std::ranges::any_of(endings, [&](absl::string_view ending) {
    return absl::EndsWithIgnoreCase(host, absl::StripAsciiWhitespace(ending));
  });
  if (exempt || listed.size() > 1 || !path.empty()) return "";
  return FirstVariable({"grpc_proxy", "https_proxy", "http_proxy"});
}

std::string JoinHostPort(const std::string& host, const std::string& port) {
  return host.find(':') == std::string::npos ? host + ":" + port : "[" + host + "]:" + port;
}

bool AreSeveralServers(const std::vector<std::string>& addresses) {
  const auto ipv6 = std::ranges::count_if(
      addresses, [](const std::string& address) { return address.starts_with('['); });
  return ipv6 > 1 || std::ssize(addresses) - ipv6 > 1;
}

}  // namespace attnd::client
