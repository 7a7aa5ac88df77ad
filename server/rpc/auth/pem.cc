#include "server/rpc/auth/pem.h"

#include <array>
#include <ctime>
#include <memory>

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include "server/base/errors.h"

namespace attnd::rpc {
namespace {

template <typename T, typename Result>
auto Own(T* object, Result (*free)(T*)) {
  return std::unique_ptr<T, Result (*)(T*)>(object, free);
}

auto Reader(const std::string& text) {
  return Own(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free);
}

// OpenSSL would ask on the terminal.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*state*/) { return -1; }

auto NextCertificate(BIO* reader) {
  return Own(PEM_read_bio_X509(reader, nullptr, NoPassword, nullptr), X509_free);
}

auto ReadKey(const std::string& pem) {
  return Own(PEM_read_bio_PrivateKey(Reader(pem).get(), nullptr, NoPassword, nullptr),
             EVP_PKEY_free);
}

int ChooseHttp2(SSL* /*tls*/, const unsigned char** chosen, unsigned char* chosen_size,
                const unsigned char* offered, unsigned offered_size, void* /*state*/) {
  static constexpr std::array<unsigned char, 3> kHttp2 = {2, 'h', '2'};
  const int result = SSL_select_next_proto(const_cast<unsigned char**>(chosen), chosen_size,
                                           kHttp2.data(), kHttp2.size(), offered, offered_size);
  return result == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_ALERT_FATAL;
}

// Empties the thread's queue of errors, which the next call of OpenSSL would take for its own.
std::string TakeReason() {
  const char* const reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason == nullptr ? "no reason given" : reason;
}

}  // namespace

absl::Status CheckCertificates(const std::string& pem) {
  const auto reader = Reader(pem);
  size_t whole = 0;
  while (NextCertificate(reader.get()) != nullptr) ++whole;
  const bool at_end = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  const std::string reason = TakeReason();
  // A file that ends within a BEGIN line looks whole to OpenSSL.
  const std::string_view last_line = std::string_view(pem).substr(pem.rfind('\n') + 1);
  if (!at_end || (last_line.starts_with('-') && !last_line.starts_with("-----END "))) {
    return Invalid("certificate ", whole + 1, " is damaged or cut short (", reason, ")");
  }
  return whole > 0 ? absl::OkStatus() : Invalid("the file has no PEM certificate");
}

absl::StatusOr<std::string> CheckKey(const std::string& key, const std::string& chain) {
  const auto parsed = ReadKey(key);
  if (parsed == nullptr) {
    return Invalid("the file must have a whole PEM key with no password (", TakeReason(), ")");
  }
  const auto certificate = NextCertificate(Reader(chain).get());
  const auto context = Own(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  if (X509_check_private_key(certificate.get(), parsed.get()) != 1) {
    return Invalid("it is not the key of the first certificate of --tls-cert (", TakeReason(), ")");
  }
  if (SSL_CTX_use_certificate(context.get(), certificate.get()) != 1) {
    return Invalid("TLS cannot use it with --tls-cert (", TakeReason(), ")");
  }
  std::tm end{};
  ASN1_TIME_to_tm(X509_get0_notAfter(certificate.get()), &end);
  std::array<char, 32> text{};
  return std::string(text.data(), std::strftime(text.data(), text.size(), "%FT%TZ", &end));
}

absl::StatusOr<std::shared_ptr<SSL_CTX>> MakeTlsContext(const TlsFiles& files) {
  std::shared_ptr<SSL_CTX> owner(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  SSL_CTX* const context = owner.get();
  const auto chain = Reader(files.chain);
  // HTTP/2 allows only these ciphers of TLS 1.2.
  bool usable = context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION) == 1 &&
                SSL_CTX_set_cipher_list(context, "ECDHE+AESGCM:ECDHE+CHACHA20") == 1 &&
                SSL_CTX_use_certificate(context, NextCertificate(chain.get()).get()) == 1 &&
                SSL_CTX_use_PrivateKey(context, ReadKey(files.key).get()) == 1;
  while (const auto next = usable ? NextCertificate(chain.get()) : Own<X509>(nullptr, X509_free)) {
    usable = SSL_CTX_add1_chain_cert(context, next.get()) == 1;
  }
  if (!usable) return Invalid("TLS cannot use it (", TakeReason(), ")");

  const auto authorities = Reader(files.client_ca);
  while (const auto next = NextCertificate(authorities.get())) {
    X509_STORE_add_cert(SSL_CTX_get_cert_store(context), next.get());
    SSL_CTX_add_client_CA(context, next.get());
  }
  ERR_clear_error();
  // A client with no certificate gets through the handshake, so that it can ask for health. One
  // with a wrong certificate does not.
  SSL_CTX_set_verify(context, files.client_ca.empty() ? SSL_VERIFY_NONE : SSL_VERIFY_PEER, nullptr);
  // No session is resumed, as that would skip the check of its certificate.
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_NO_RENEGOTIATION);
  // The chain is sent as it was given.
  SSL_CTX_set_mode(context, SSL_MODE_NO_AUTO_CHAIN | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                SSL_MODE_RELEASE_BUFFERS);
  SSL_CTX_set_alpn_select_cb(context, ChooseHttp2, nullptr);
  return owner;
}

}  // namespace attnd::rpc
