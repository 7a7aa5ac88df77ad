#include "server/rpc/transport/socket.h"

#include <array>
#include <cstring>
#include <system_error>

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "kernels/base/status_macros.h"

namespace attnd::rpc {
namespace {

absl::Status PeerHasGone() { return absl::CancelledError("the client has closed its connection"); }

absl::StatusOr<size_t> BytesMoved(ssize_t result) {
  if (result > 0) return result;
  if (result == 0) return PeerHasGone();
  if (errno == EAGAIN || errno == EINTR) return 0;
  return absl::CancelledError(std::generic_category().message(errno));
}

std::string Utf8Of(const ASN1_STRING* text) {
  unsigned char* bytes = nullptr;
  const int size = ASN1_STRING_to_UTF8(&bytes, text);
  std::string copy(bytes, bytes + std::max(size, 0));
  OPENSSL_free(bytes);
  return copy;
}

}  // namespace

Socket::Socket(Descriptor descriptor, SSL_CTX* tls) : descriptor_(std::move(descriptor)) {
  const auto set = [this](int level, int option, int value) {
    setsockopt(descriptor_.get(), level, option, &value, sizeof(value));
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  // A client whose machine has gone would otherwise keep its streams for ever.
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 120);
  if (tls == nullptr) return;
  tls_.reset(SSL_new(tls));
  if (tls_ == nullptr) throw std::bad_alloc();
  SSL_set_fd(tls_.get(), descriptor_.get());
  SSL_set_accept_state(tls_.get());
}

bool Socket::established() const {
  return tls_ == nullptr || SSL_is_init_finished(tls_.get()) == 1;
}

bool Socket::handshake_blocked() const { return !established() && SSL_want_write(tls_.get()); }

std::optional<std::string> Socket::CertifiedName() const {
  const X509* const certificate = tls_ == nullptr ? nullptr : SSL_get0_peer_certificate(tls_.get());
  if (certificate == nullptr) return std::nullopt;
  const std::unique_ptr<GENERAL_NAMES, decltype(&GENERAL_NAMES_free)> names(
      static_cast<GENERAL_NAMES*>(
          X509_get_ext_d2i(certificate, NID_subject_alt_name, nullptr, nullptr)),
      GENERAL_NAMES_free);
  for (const int wanted : {GEN_URI, GEN_DNS}) {
    for (int i = 0; i < sk_GENERAL_NAME_num(names.get()); ++i) {
      int kind = 0;
      const void* const name =
          GENERAL_NAME_get0_value(sk_GENERAL_NAME_value(names.get(), i), &kind);
      if (kind == wanted) return Utf8Of(static_cast<const ASN1_STRING*>(name));
    }
  }
  const X509_NAME* const subject = X509_get_subject_name(certificate);
  const int common = X509_NAME_get_index_by_NID(subject, NID_commonName, -1);
  return common < 0 ? "" : Utf8Of(X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, common)));
}

absl::StatusOr<size_t> Socket::TlsResult(int result) const {
  if (result > 0) return result;
  const int error = SSL_get_error(tls_.get(), result);
  if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return 0;
  const char* const reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason == nullptr ? PeerHasGone() : absl::CancelledError(std::string("TLS: ") + reason);
}

absl::StatusOr<size_t> Socket::Read(std::span<char> buffer) {
  if (tls_ == nullptr) return BytesMoved(recv(descriptor(), buffer.data(), buffer.size(), 0));
  // Only whole records are read, as epoll would not tell of a rest that OpenSSL holds.
  size_t filled = 0;
  while (buffer.size() - filled >= kRecordBytes) {
    const absl::StatusOr<size_t> read =
        TlsResult(SSL_read(tls_.get(), &buffer[filled], kRecordBytes));
    ATTND_TRY(read.status());
    if (*read == 0) break;
    filled += *read;
  }
  return filled;
}

absl::StatusOr<size_t> Socket::Write(const absl::Cord& bytes) {
  if (tls_ != nullptr) {
    std::array<char, kRecordBytes> record;
    size_t filled = 0;
    for (const absl::string_view chunk : bytes.Chunks()) {
      filled += chunk.copy(record.data() + filled, record.size() - filled);
      if (filled == record.size()) break;
    }
    return TlsResult(SSL_write(tls_.get(), record.data(), static_cast<int>(filled)));
  }
  std::array<iovec, 128> pieces;
  msghdr message{.msg_iov = pieces.data()};
  for (const absl::string_view chunk : bytes.Chunks()) {
    pieces[message.msg_iovlen++] = {const_cast<char*>(chunk.data()), chunk.size()};
    if (message.msg_iovlen == pieces.size()) break;
  }
  return BytesMoved(sendmsg(descriptor(), &message, MSG_NOSIGNAL));
}

bool Socket::Delivered() const {
  int unacknowledged = 0;
  ioctl(descriptor(), SIOCOUTQ, &unacknowledged);
  return unacknowledged == 0;
}

}  // namespace attnd::rpc
