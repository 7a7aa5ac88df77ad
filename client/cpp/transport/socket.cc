#include "client/cpp/transport/socket.h"

#include <array>
#include <climits>
#include <cstddef>

#include <netdb.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "absl/strings/escaping.h"
#include "absl/strings/strip.h"

namespace attnd::client {
namespace {

constexpr size_t kRecordBytes = 16 << 10;

// Waits for a step of connecting.
absl::Status AwaitPeer(int socket, int16_t events, const Budget& budget) {
  ATTND_ASSIGN(const bool ready, budget.Await(socket, events, Now() + absl::Seconds(5)));
  return ready ? absl::OkStatus() : absl::UnavailableError("connecting has timed out");
}

absl::StatusOr<Descriptor> ConnectTo(const sockaddr* address, socklen_t size, int type,
                                     const Budget& budget) {
  Descriptor own(socket(address->sa_family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  int error = own.get() >= 0 && connect(own.get(), address, size) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    ATTND_TRY(AwaitPeer(own.get(), POLLOUT, budget));
    size = sizeof(error);
    getsockopt(own.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  }
  if (error == 0) return own;
  const absl::Status failure = absl::UnavailableError(std::generic_category().message(error));
  return error == ECONNREFUSED || error == ENOENT ? Tagged(ErrorTag::kGone, failure) : failure;
}

// Tries each of the target's addresses.
absl::StatusOr<Descriptor> ConnectTcp(const Target& target, const Budget& budget) {
  absl::Status failure = absl::UnavailableError("its name cannot be resolved");
  ATTND_ASSIGN(const auto addresses, target.Addresses(budget));
  for (const std::string& address : addresses) {
    const Target one(address);
    const addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (getaddrinfo(one.host.c_str(), one.port.c_str(), &hints, &found) != 0) continue;
    absl::StatusOr<Descriptor> own =
        ConnectTo(found->ai_addr, found->ai_addrlen, SOCK_STREAM, budget);
    freeaddrinfo(found);
    if (!own.ok() && !absl::IsUnavailable(own.status())) return own;
    if (!own.ok() && !Has(ErrorTag::kGone, failure)) failure = own.status();
    if (!own.ok()) continue;
    // A call ends 10 s after its server's machine has vanished, or 20 s if it had nothing to send.
    for (const auto& [level, option, value] : {std::array<int, 3>{IPPROTO_TCP, TCP_NODELAY, 1},
                                               {IPPROTO_TCP, TCP_USER_TIMEOUT, 10'000},
                                               {SOL_SOCKET, SO_KEEPALIVE, 1},
                                               {IPPROTO_TCP, TCP_KEEPIDLE, 15},
                                               {IPPROTO_TCP, TCP_KEEPINTVL, 5}}) {
      setsockopt(own->get(), level, option, &value, sizeof(value));
    }
    return own;
  }
  return failure;
}

absl::StatusOr<size_t> BytesMoved(ssize_t result) {
  if (result > 0) return result;
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  return absl::UnavailableError(result == 0 ? "it closed the connection" : LastSystemError());
}

// OpenSSL's own way to write to a socket would raise SIGPIPE in the caller's program.
BIO* NewWriter(int socket) {
  static const BIO_METHOD* const kMethod = [] {
    BIO_METHOD* const method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "attnd");
    BIO_meth_set_ctrl(method,
                      [](BIO*, int order, long, void*) -> long { return order == BIO_CTRL_FLUSH; });
    BIO_meth_set_write(method, [](BIO* writer, const char* data, int size) {
      const ssize_t sent =
          send(reinterpret_cast<intptr_t>(BIO_get_data(writer)), data, size, MSG_NOSIGNAL);
      BIO_clear_retry_flags(writer);
      if (sent < 0 && errno == EAGAIN) BIO_set_retry_write(writer);
      return static_cast<int>(sent);
    });
    return method;
  }();
  BIO* const writer = BIO_new(kMethod);
  BIO_set_data(writer, reinterpret_cast<void*>(intptr_t{socket}));  // NOLINT(*-no-int-to-ptr)
  BIO_set_init(writer, 1);
  return writer;
}

}  // namespace

Settings::Settings(const std::string& address, Credentials credentials, const ClientOptions& given)
    : target(address),
      valid(target.Check()),
      options(given),
      proxy(given.proxies ? target.Proxy() : ""),
      secrets(std::move(credentials)) {}

const std::string& Settings::server_name() const {
  return secrets.given().server_name.empty() ? target.host : secrets.given().server_name;
}

absl::StatusOr<Descriptor> ConnectUnix(const std::string& path, int type, const Budget& budget) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) return Refuse("the socket's path is too long");
  path.copy(address.sun_path, path.size());
  return ConnectTo(reinterpret_cast<const sockaddr*>(&address),
                   offsetof(sockaddr_un, sun_path) + path.size(), type, budget);
}

absl::StatusOr<Socket> Socket::Connect(const Target& target, Settings& settings,
                                       const Budget& budget) {
  ATTND_ASSIGN(const std::shared_ptr<SSL_CTX> context, settings.secrets.Tls());
  const std::string url(absl::StripSuffix(absl::StripPrefix(settings.proxy, "http://"), "/"));
  const size_t host = url.rfind('@') + 1;
  absl::StatusOr<Descriptor> own =
      !target.path.empty() ? ConnectUnix(target.path, SOCK_STREAM, budget)
                           : ConnectTcp(url.empty() ? target : Target(url.substr(host)), budget);
  if (!url.empty() && absl::IsUnavailable(own.status())) {
    return absl::UnavailableError(absl::StrCat("its HTTP proxy: ", own.status().message()));
  }
  ATTND_TRY(own.status());
  Socket socket(*std::move(own));
  if (!url.empty()) {
    const std::string user = host == 0 ? "" : url.substr(0, host - 1);
    ATTND_TRY(socket.Tunnel(JoinHostPort(target.host, target.port), user, budget));
  }
  if (context != nullptr) ATTND_TRY(socket.ShakeHands(context.get(), settings, budget));
  return socket;
}

absl::Status Socket::Tunnel(const std::string& address, const std::string& user,
                            const Budget& budget) {
  const std::string login =
      user.empty() ? "" : "Proxy-Authorization: Basic " + absl::Base64Escape(user) + "\r\n";
  const std::string request =
      absl::StrCat("CONNECT ", address, " HTTP/1.1\r\nHost: ", address, "\r\n", login, "\r\n");
  ATTND_TRY(Write(std::array<std::string_view, 1>{request}).status());
  // A byte at a time, as the server's own may follow.
  std::string answer;
  for (char byte = 0; !answer.ends_with("\r\n\r\n") && answer.size() < kRecordBytes;) {
    ATTND_TRY(AwaitPeer(descriptor(), POLLIN, budget));
    ATTND_ASSIGN(const size_t size, Read({&byte, 1}));
    answer.append(size, byte);
  }
  if (answer.substr(answer.find(' ') + 1, 1) == "2") return absl::OkStatus();
  const std::string line = absl::CEscape(answer.substr(0, std::min<size_t>(answer.find('\r'), 80)));
  return Tagged(ErrorTag::kFinal, absl::UnavailableError("its HTTP proxy answered " + line));
}

absl::Status Socket::ShakeHands(SSL_CTX* context, const Settings& settings, const Budget& budget) {
  tls_.reset(SSL_new(context), SSL_free);
  SSL* const tls = tls_.get();
  const char* const name = settings.server_name().c_str();
  if (tls == nullptr || *name == 0) return Refuse("TLS needs the server's name");
  SSL_set_bio(tls, BIO_new_socket(descriptor(), BIO_NOCLOSE), NewWriter(descriptor()));
  if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(tls), name) != 1 &&
      (SSL_set1_host(tls, name) != 1 || SSL_set_tlsext_host_name(tls, name) != 1)) {
    return Refuse("cannot use the server name ", name);
  }
  ERR_clear_error();
  absl::Status status;
  for (int result = 0; status.ok() && (result = SSL_connect(tls)) != 1;) {
    status = TlsResult(result).status();
    if (status.ok())
      ATTND_TRY(AwaitPeer(descriptor(), SSL_want_write(tls) ? POLLOUT : POLLIN, budget));
  }
  if (status.ok()) return status;
  const Credentials& given = settings.secrets.given();
  const int64_t verdict = SSL_get_verify_result(tls);
  if (verdict == X509_V_ERR_HOSTNAME_MISMATCH || verdict == X509_V_ERR_IP_ADDRESS_MISMATCH) {
    return WithNote(status,
                    "give a name that its certificate has, as ATTND_CLIENT_SERVER_NAME does");
  }
  if (verdict != X509_V_OK) {
    return WithNote(status,
                    "its certificate has expired, or is not signed by " +
                        (given.ca.empty() ? "an authority of this system" : "the CA " + given.ca));
  }
  const std::string own = ", or it does not accept the certificate " + given.cert;
  return WithNote(status, "it may not use TLS" + (given.cert.empty() ? "" : own));
}

absl::StatusOr<size_t> Socket::TlsResult(int result) const {
  if (result > 0) return result;
  const int error = SSL_get_error(tls_.get(), result);
  if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return 0;
  return absl::UnavailableError("TLS: " + TakeTlsError());
}

absl::StatusOr<size_t> Socket::Read(std::span<char> buffer) {
  if (!secure()) return BytesMoved(recv(descriptor(), buffer.data(), buffer.size(), 0));
  ERR_clear_error();  // The caller's program may have left some on this thread.
  return TlsResult(SSL_read(tls_.get(), buffer.data(), static_cast<int>(buffer.size())));
}

absl::StatusOr<size_t> Socket::Write(Pieces pieces) {
  if (secure()) {
    std::array<char, kRecordBytes> record;
    size_t filled = 0;
    for (auto piece = pieces.begin(); piece != pieces.end() && filled < record.size(); ++piece) {
      filled += piece->copy(&record[filled], record.size() - filled);
    }
    ERR_clear_error();
    return TlsResult(SSL_write(tls_.get(), record.data(), static_cast<int>(filled)));
  }
  std::array<iovec, IOV_MAX> vectors;
  msghdr message = {.msg_iov = vectors.data()};
  for (const std::string_view piece : pieces.first(std::min(pieces.size(), vectors.size()))) {
    vectors[message.msg_iovlen++] = {const_cast<char*>(piece.data()), piece.size()};
  }
  return BytesMoved(sendmsg(descriptor(), &message, MSG_NOSIGNAL));
}

}  // namespace attnd::client
