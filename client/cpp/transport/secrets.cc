#include "client/cpp/transport/secrets.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <tuple>

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <unistd.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/cpp/base/budget.h"
#include "kernels/base/text_file.h"

namespace attnd::client {
namespace {

// gRPC servers take 8 KiB of headers in all.
constexpr size_t kMostTokenBytes = 4096;

absl::StatusOr<std::string> ReadFile(const char* kind, const std::string& path) {
  if (absl::StrContains(path, "-----BEGIN")) {
    return Refuse("the ", kind, " is PEM text, but must be a file's path");
  }
  absl::StatusOr<std::string> text = ReadTextFile(path, (1 << 20) - 1);  // Under 1 MiB.
  if (text.ok()) return text;
  const auto why = absl::StripPrefix(text.status().message(), "cannot read the file: ");
  return Refuse("cannot read the ", kind, " ", path, ": ", why);
}

absl::Status AppendPem(const char* kind, const std::string& path, const char* label,
                       std::string& pems) {
  if (path.empty()) return absl::OkStatus();
  ATTND_ASSIGN(const std::string pem, ReadFile(kind, path));
  if (!absl::StrContains(pem, absl::StrCat(label, "-----"))) {
    return Refuse("the ", kind, " ", path, " has no ", label, " in PEM form");
  }
  // OpenSSL would ask for its passphrase on the terminal.
  if (absl::StrContains(pem, "ENCRYPTED")) {
    return Refuse("the ", kind, " ", path, " is encrypted, but must have no passphrase");
  }
  pems += pem;
  return absl::OkStatus();
}

absl::StatusOr<std::string> CleanToken(absl::string_view text, const std::string& source) {
  text = absl::StripAsciiWhitespace(text);
  if (text.empty() || text.size() > kMostTokenBytes ||
      !std::ranges::all_of(text, absl::ascii_isgraph)) {
    return Refuse(source, " must be just one token: 1 to ", kMostTokenBytes,
                  " printable ASCII characters, with no space");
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

absl::Status Secrets::LoadTls() {
  const auto& [ca, cert, key] = std::tie(given_.ca, given_.cert, given_.key);
  if (cert.empty() != key.empty()) {
    return Refuse("a client certificate and its key must be given together");
  }
  std::string pems;
  ATTND_TRY(AppendPem("CA file", ca, "CERTIFICATE", pems));
  ATTND_TRY(AppendPem("certificate file", cert, "CERTIFICATE", pems));
  ATTND_TRY(AppendPem("key file", key, "PRIVATE KEY", pems));
  if (tls_ != nullptr && pems == pems_) return absl::OkStatus();

  // A lease's thread may still be using OpenSSL when the process exits.
  OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr);
  const std::shared_ptr<SSL_CTX> tls(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  if (tls == nullptr) return absl::InternalError("OpenSSL: " + TakeTlsError());
  SSL_CTX_set_min_proto_version(tls.get(), TLS1_2_VERSION);
  SSL_CTX_set_verify(tls.get(), SSL_VERIFY_PEER, nullptr);
  SSL_CTX_set_mode(tls.get(), SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  SSL_CTX_set_alpn_protos(tls.get(), reinterpret_cast<const unsigned char*>("\2h2"), 3);
  // As in gRPC, an intermediate authority may stand in the CA file without its root.
  X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(tls.get()), X509_V_FLAG_PARTIAL_CHAIN);
  if ((ca.empty() ? SSL_CTX_set_default_verify_paths(tls.get())
                  : SSL_CTX_load_verify_file(tls.get(), ca.c_str())) != 1) {
    return Refuse("cannot use the CA file ", ca, ": ", TakeTlsError());
  }
  if (!cert.empty() &&
      (SSL_CTX_use_certificate_chain_file(tls.get(), cert.c_str()) != 1 ||
       SSL_CTX_use_PrivateKey_file(tls.get(), key.c_str(), SSL_FILETYPE_PEM) != 1 ||
       SSL_CTX_check_private_key(tls.get()) != 1)) {
    return Refuse("cannot use the certificate ", cert, " with the key ", key, ": ", TakeTlsError());
  }
  tls_ = tls;
  pems_ = pems;
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<SSL_CTX>> Secrets::Tls() {
  if ((given_.ca + given_.cert + given_.key + given_.server_name).empty()) return nullptr;
  const std::lock_guard lock(mutex_);
  if (absl::Status loaded = LoadTls(); tls_ == nullptr) return loaded;
  return tls_;
}

std::string TakeTlsError() {
  const char* const reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason == nullptr ? "it closed the connection" : reason;
}

absl::StatusOr<std::string> Secrets::Token() {
  if (!given_.unknown_variable.empty()) {
    return Refuse(given_.unknown_variable,
                  " is set, but the client has only ATTND_CLIENT_CA, _CERT, _KEY, _SERVER_NAME, "
                  "_TOKEN and _TOKEN_FILE");
  }
  if (given_.token_file.empty()) {
    return given_.token.empty() ? std::string() : CleanToken(given_.token, "the token");
  }
  if (!given_.token.empty()) return Refuse("a token and a token file are both given");
  const std::lock_guard lock(mutex_);
  if (!token_.empty() && Now() < read_at_ + absl::Seconds(1)) return token_;
  read_at_ = Now();
  absl::StatusOr<std::string> token = ReadFile("token file", given_.token_file);
  if (token.ok()) token = CleanToken(*token, "the token file " + given_.token_file);
  if (token.ok()) token_ = *token;
  return token_.empty() ? token : token_;
}

}  // namespace attnd::client
