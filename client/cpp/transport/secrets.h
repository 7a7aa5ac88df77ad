// Reads what Credentials name. No error holds a token or a key.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include <openssl/types.h>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/credentials.h"

namespace attnd::client {

// Thread-safe.
class Secrets {
 public:
  explicit Secrets(Credentials credentials) : given_(std::move(credentials)) {}

  const Credentials& given() const { return given_; }

  // For a new connection, and null without TLS. The last good files stand while they are being
  // replaced.
  absl::StatusOr<std::shared_ptr<SSL_CTX>> Tls();

  // Empty if there is none. A file is read at most once a second, and its last good token stands
  // while it is being replaced.
  absl::StatusOr<std::string> Token();

 private:
  absl::Status LoadTls();

  const Credentials given_;
  std::mutex mutex_;
  std::shared_ptr<SSL_CTX> tls_;
  std::string pems_;  // The text that it was made from.
  std::string token_;
  absl::Time read_at_ = absl::InfinitePast();
};

// The first of this thread's OpenSSL errors, which it clears.
std::string TakeTlsError();

}  // namespace attnd::client
