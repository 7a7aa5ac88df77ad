// A client's TCP connection, with or without TLS.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include <openssl/ssl.h>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "kernels/base/descriptor.h"

namespace attnd::rpc {

// Nothing blocks. Not thread-safe.
class Socket {
 public:
  // The least that Read must have room for with TLS.
  static constexpr size_t kRecordBytes = 16 << 10;

  // `tls` may be null.
  Socket(Descriptor descriptor, SSL_CTX* tls);

  int descriptor() const { return descriptor_.get(); }
  bool encrypted() const { return tls_ != nullptr; }
  // Whether the handshake, which Read carries out, is over.
  bool established() const;
  // Whether the handshake is waiting for room to write.
  bool handshake_blocked() const;
  // The first URI name, else DNS name, else common name of the certificate that the handshake has
  // verified. It may be empty.
  std::optional<std::string> CertifiedName() const;

  // These give the bytes moved. Read fills `buffer` unless no more has arrived.
  absl::StatusOr<size_t> Read(std::span<char> buffer);
  absl::StatusOr<size_t> Write(const absl::Cord& bytes);
  // Whether the peer has acknowledged all that was written.
  bool Delivered() const;

 private:
  absl::StatusOr<size_t> TlsResult(int result) const;

  Descriptor descriptor_;
  std::unique_ptr<SSL, decltype(&SSL_free)> tls_{nullptr, SSL_free};
};

}  // namespace attnd::rpc
