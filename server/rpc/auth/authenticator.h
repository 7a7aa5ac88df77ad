// Keeps the server's certificates and tokens as their files change, and says who a call is from.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "absl/status/statusor.h"
#include "server/rpc/auth/pem.h"
#include "server/store/store.h"

namespace attnd::rpc {

class TokenTable;

// An empty path leaves that part off.
struct AuthOptions {
  // Whether callers prove who they are. With TLS alone, only the server does.
  bool authenticates() const { return !token_file.empty() || !tls_client_ca.empty(); }

  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  std::string token_file;
  int64_t max_identity_bytes = 0;  // 0 is no limit.
  std::chrono::milliseconds reload_interval{250};
};

// What a call has shown.
struct Credentials {
  // The name in the certificate that the handshake has verified. It may be empty.
  std::optional<std::string> certificate;
  std::optional<std::string_view> authorization;
};

// All methods are thread-safe, and none reads a file but Start.
class Authenticator {
 public:
  // Fails if a file is of no use. One that becomes so later is logged, and the last good one stays.
  static absl::StatusOr<std::unique_ptr<Authenticator>> Start(const AuthOptions& options,
                                                              store::Store& store);
  Authenticator(AuthOptions options, store::Store& store);

  const AuthOptions& options() const { return options_; }
  // For a new connection. Null without TLS.
  std::shared_ptr<SSL_CTX> tls() const;

  // Or UNAUTHENTICATED. It brings the identity's quota up to date.
  absl::StatusOr<store::Identity*> Identify(const Credentials& credentials) const;

  // What stands for a lease's owner on the region socket, which has no other credentials.
  std::string RegionKey(store::Handle lease) const;
  // The lease's owner. With a wrong key, or an owner that has no token left, the lease is lost.
  absl::StatusOr<store::Identity*> Identify(store::Handle lease, std::string_view key) const;

 private:
  std::shared_ptr<const TokenTable> tokens() const;
  absl::Status TakeTls(const TlsFiles& files);
  absl::Status TakeTokens(const std::string& text);

  const AuthOptions options_;
  store::Store& store_;
  store::Identity& anonymous_;
  std::array<unsigned char, 32> secret_{};  // Of the region keys.
  mutable std::mutex mutex_;
  std::shared_ptr<SSL_CTX> tls_;
  std::shared_ptr<const TokenTable> tokens_;
  std::jthread reloader_;
};

}  // namespace attnd::rpc
