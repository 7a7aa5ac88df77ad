#include "client/cpp/transport/secrets.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <memory>
#include <system_error>

#include <unistd.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"

namespace attnd::client {
namespace {

constexpr size_t kMostFileBytes = 1 << 20;
// gRPC servers take 8 KiB of headers in all.
constexpr size_t kMostTokenBytes = 4096;

template <typename... Words>
absl::Status Unusable(const Words&... words) {
  return absl::InvalidArgumentError(absl::StrCat(words...));
}

absl::StatusOr<std::string> ReadFile(const char* kind, const std::string& path) {
  if (absl::StrContains(path, "-----BEGIN")) {
    return Unusable("the ", kind, " is PEM text, but must be a file's path");
  }
  std::ifstream file(path, std::ios::binary);
  const auto text = std::make_unique_for_overwrite<std::array<char, kMostFileBytes>>();
  file.read(text->data(), std::ssize(*text));
  if (!file.is_open() || file.bad()) {
    const std::string why = std::generic_category().message(errno);
    return Unusable("cannot read the ", kind, " ", path, ": ", why);
  }
  if (!file.eof()) return Unusable("the ", kind, " ", path, " has 1 MiB or more");
  return std::string(
      absl::StripPrefix(absl::string_view(text->data(), file.gcount()), "\xEF\xBB\xBF"));
}

absl::Status ReadPem(const char* kind, const std::string& path, const char* label,
                     std::string& pem) {
  if (path.empty()) return absl::OkStatus();
  const absl::StatusOr<std::string> text = ReadFile(kind, path);
  if (!text.ok()) return text.status();
  pem = *text;
  if (!absl::StrContains(pem, absl::StrCat(label, "-----"))) {
    return Unusable("the ", kind, " ", path, " has no ", label, " in PEM form");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> CleanToken(absl::string_view text, const std::string& source) {
  text = absl::StripAsciiWhitespace(text);
  if (text.empty() || text.size() > kMostTokenBytes ||
      !std::ranges::all_of(text, absl::ascii_isgraph)) {
    const bool wide = absl::StartsWith(text, "\xFF\xFE") || absl::StartsWith(text, "\xFE\xFF");
    return Unusable(source, " must be just one token: 1 to ", kMostTokenBytes,
                    " printable ASCII characters, with no space",
                    wide ? " (it is saved as UTF-16)" : "");
  }
  return std::string(text);
}

// Skips the variables that Kubernetes sets for each Service whose name starts with attnd-client.
std::string UnknownVariable() {
  constexpr std::array kKnown = {"CA", "CERT", "KEY", "SERVER_NAME", "TOKEN", "TOKEN_FILE"};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name(*entry, std::strcspn(*entry, "="));
    absl::string_view rest = name;
    if (absl::ConsumePrefix(&rest, "ATTND_CLIENT_") && std::ranges::count(kKnown, rest) == 0 &&
        !name.ends_with("_SERVICE_HOST") && !absl::StrContains(name + "_", "_PORT_")) {
      return name;
    }
  }
  return "";
}

}  // namespace

Credentials Credentials::FromEnvironment() {
  const auto variable = [](const char* name) -> std::string {
    const char* value = std::getenv(name);
    return value == nullptr ? "" : value;
  };
  return {.ca = variable("ATTND_CLIENT_CA"),
          .cert = variable("ATTND_CLIENT_CERT"),
          .key = variable("ATTND_CLIENT_KEY"),
          .server_name = variable("ATTND_CLIENT_SERVER_NAME"),
          .token = variable("ATTND_CLIENT_TOKEN"),
          .token_file = variable("ATTND_CLIENT_TOKEN_FILE"),
          .unknown_variable = UnknownVariable()};
}

bool Secrets::tls() const {
  return !(given_.ca.empty() && given_.cert.empty() && given_.key.empty() &&
           given_.server_name.empty());
}

absl::StatusOr<Pems> Secrets::ReadPems() const {
  if (given_.cert.empty() != given_.key.empty()) {
    return Unusable("a client certificate and its key must be given together");
  }
  Pems pems;
  absl::Status status = ReadPem("CA file", given_.ca, "CERTIFICATE", pems.ca);
  status.Update(ReadPem("certificate file", given_.cert, "CERTIFICATE", pems.cert));
  status.Update(ReadPem("key file", given_.key, "PRIVATE KEY", pems.key));
  if (!status.ok()) return status;
  // OpenSSL would ask for its passphrase on the terminal.
  if (absl::StrContains(pems.key, "ENCRYPTED")) {
    return Unusable("the key file ", given_.key, " is encrypted, but must have no passphrase");
  }
  return pems;
}

absl::StatusOr<std::string> Secrets::Token() {
  if (!given_.unknown_variable.empty()) {
    return Unusable(given_.unknown_variable,
                    " is set, but the client has only ATTND_CLIENT_CA, _CERT, _KEY, _SERVER_NAME, "
                    "_TOKEN and _TOKEN_FILE");
  }
  if (given_.token_file.empty()) {
    return given_.token.empty() ? std::string() : CleanToken(given_.token, "the token");
  }
  if (!given_.token.empty()) return Unusable("a token and a token file are both given");
  const std::lock_guard lock(mutex_);
  if (!token_.empty() && absl::Now() < read_at_ + absl::Seconds(1)) return token_;
  read_at_ = absl::Now();
  absl::StatusOr<std::string> token = ReadFile("token file", given_.token_file);
  if (token.ok()) token = CleanToken(*token, "the token file " + given_.token_file);
  if (token.ok()) token_ = *token;
  return token_.empty() ? token : token_;
}

}  // namespace attnd::client
