// A connection to a server: direct or through an HTTP proxy, and with or without TLS.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "attnd/raw_stream.h"
#include "client/cpp/base/budget.h"
#include "client/cpp/base/fork.h"
#include "client/cpp/transport/secrets.h"
#include "client/cpp/transport/target.h"
#include "kernels/base/descriptor.h"

namespace attnd::client {

// What all connections of one client share.
struct Settings {
  Settings(const std::string& address, Credentials credentials, const ClientOptions& given);

  // The host that a certificate must name, whichever address is dialled.
  const std::string& server_name() const;

  const Target target;
  const absl::Status valid;  // Whether the target is one.
  const ClientOptions options;
  const std::string proxy;  // Its URL, or empty.
  const OwningProcess origin;
  Secrets secrets;
};

// Connects a socket that does not block to a path, which may be abstract.
absl::StatusOr<Descriptor> ConnectUnix(const std::string& path, int type, const Budget& budget);

// Only Connect blocks. Failures are UNAVAILABLE, and do not name the server.
class Socket {
 public:
  static absl::StatusOr<Socket> Connect(const Target& target, Settings& settings,
                                        const Budget& budget);

  int descriptor() const { return descriptor_.get(); }
  bool secure() const { return tls_ != nullptr; }

  // These give the bytes moved, which are 0 only if they would have to wait.
  absl::StatusOr<size_t> Read(std::span<char> buffer);
  absl::StatusOr<size_t> Write(Pieces pieces);

 private:
  explicit Socket(Descriptor descriptor) : descriptor_(std::move(descriptor)) {}

  absl::Status Tunnel(const std::string& address, const std::string& user, const Budget& budget);
  absl::Status ShakeHands(SSL_CTX* context, const Settings& settings, const Budget& budget);
  absl::StatusOr<size_t> TlsResult(int result) const;

  Descriptor descriptor_;
  std::shared_ptr<SSL> tls_;
};

}  // namespace attnd::client
