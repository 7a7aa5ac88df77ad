// Checks the PEM files of TLS, and makes OpenSSL's context of them.
#pragma once

#include <memory>
#include <string>

#include <openssl/types.h>

#include "absl/status/statusor.h"

namespace attnd::rpc {

// Their texts. `client_ca` may be empty.
struct TlsFiles {
  std::string chain;
  std::string key;
  std::string client_ca;
};

// That the text has at least one certificate, and none that is cut short.
absl::Status CheckCertificates(const std::string& pem);

// That TLS can serve the chain's first certificate with the key. Returns when that one expires.
absl::StatusOr<std::string> CheckKey(const std::string& key, const std::string& chain);

// For files that have passed those checks.
absl::StatusOr<std::shared_ptr<SSL_CTX>> MakeTlsContext(const TlsFiles& files);

}  // namespace attnd::rpc
