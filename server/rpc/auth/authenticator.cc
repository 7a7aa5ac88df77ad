#include "server/rpc/auth/authenticator.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <functional>
#include <vector>

#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <spdlog/spdlog.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "kernels/base/text_file.h"
#include "server/base/pause.h"
#include "server/rpc/auth/token_table.h"

namespace attnd::rpc {
namespace {

absl::Status About(const char* flag, const std::string& path, const absl::Status& status) {
  return status.ok() ? status : Invalid(flag, " ", path, ": ", status.message());
}

// Files that are taken together. Their contents are compared, as neither a time nor an inode tells
// of every change: Kubernetes swaps a link above them.
class Watch {
 public:
  struct File {
    const char* flag;
    std::string path;  // If it is empty, so is the text.
  };
  using Texts = std::vector<std::string>;

  Watch(std::vector<File> files, std::function<absl::Status(const Texts&)> take)
      : files_(std::move(files)), take_(std::move(take)) {}

  absl::Status Load() {
    tried_ = seen_ = Read();
    return seen_.ok() ? take_(*seen_) : seen_.status();
  }

  // A pipe would seem to have been emptied, or block.
  bool CanBeReadAgain() const {
    return std::ranges::none_of(files_, [](const File& file) {
      std::error_code ignored;
      return std::filesystem::is_other(file.path, ignored);
    });
  }

  // Waits for two reads to agree, as the first lines of a token file are a token file too.
  void Poll() {
    const absl::StatusOr<Texts> before = std::exchange(seen_, Read());
    if (seen_ != before || seen_ == tried_) return;
    tried_ = seen_;
    const absl::Status taken = seen_.ok() ? take_(*seen_) : seen_.status();
    if (!taken.ok()) spdlog::warn("{}; the last good one stays", std::string(taken.message()));
  }

 private:
  absl::StatusOr<Texts> Read() const {
    Texts texts;
    for (const auto& [flag, path] : files_) {
      absl::StatusOr<std::string> text = path.empty() ? std::string() : ReadTextFile(path);
      ATTND_TRY(About(flag, path, text.status()));
      texts.push_back(*std::move(text));
    }
    return texts;
  }

  std::vector<File> files_;
  std::function<absl::Status(const Texts&)> take_;
  absl::StatusOr<Texts> seen_;
  absl::StatusOr<Texts> tried_;
};

void Reload(const std::stop_token& closing, std::vector<Watch> watches,
            std::chrono::milliseconds interval) {
  while (Pause(closing, interval)) {
    for (Watch& watch : watches) watch.Poll();
  }
}

absl::StatusOr<std::string_view> BearerToken(std::optional<std::string_view> header) {
  constexpr const char* kScheme = "Bearer ";
  const absl::string_view text = header ? absl::string_view(header->data(), header->size()) : "";
  if (!absl::StartsWithIgnoreCase(text, kScheme)) {
    return absl::UnauthenticatedError(
        "the call has no token: send one header \"authorization: Bearer TOKEN\"");
  }
  const absl::string_view token = absl::StripAsciiWhitespace(text.substr(std::strlen(kScheme)));
  return std::string_view(token.data(), token.size());
}

store::Identity& WithQuota(store::Identity& identity, int64_t bytes) {
  identity.bytes.set_limit(bytes == 0 ? store::Quota::kUnlimited : bytes);
  return identity;
}

}  // namespace

Authenticator::Authenticator(AuthOptions options, store::Store& store)
    : options_(std::move(options)),
      store_(store),
      anonymous_(WithQuota(store.quotas().IdentityNamed(""), options_.max_identity_bytes)) {}

absl::StatusOr<std::unique_ptr<Authenticator>> Authenticator::Start(const AuthOptions& options,
                                                                    store::Store& store) {
  auto made = std::make_unique<Authenticator>(options, store);
  if (options.authenticates() &&
      RAND_bytes(made->secret_.data(), static_cast<int>(made->secret_.size())) != 1) {
    return absl::InternalError("OpenSSL has no source of random bytes");
  }
  std::vector<Watch> watches;
  if (!options.tls_cert.empty()) {
    watches.push_back({{{"--tls-cert", options.tls_cert},
                        {"--tls-key", options.tls_key},
                        {"--tls-client-ca", options.tls_client_ca}},
                       [self = made.get()](const Watch::Texts& texts) {
                         return self->TakeTls({texts[0], texts[1], texts[2]});
                       }});
  }
  if (!options.token_file.empty()) {
    watches.push_back(
        {{{"--token-file", options.token_file}},
         [self = made.get()](const Watch::Texts& texts) { return self->TakeTokens(texts[0]); }});
  }
  for (Watch& watch : watches) ATTND_TRY(watch.Load());
  std::erase_if(watches, [](const Watch& watch) { return !watch.CanBeReadAgain(); });
  if (!watches.empty()) {
    made->reloader_ = std::jthread(Reload, std::move(watches), options.reload_interval);
  }
  return made;
}

absl::Status Authenticator::TakeTls(const TlsFiles& files) {
  ATTND_TRY(About("--tls-cert", options_.tls_cert, CheckCertificates(files.chain)));
  const absl::StatusOr<std::string> expiry = CheckKey(files.key, files.chain);
  ATTND_TRY(About("--tls-key", options_.tls_key, expiry.status()));
  if (!options_.tls_client_ca.empty()) {
    ATTND_TRY(About("--tls-client-ca", options_.tls_client_ca, CheckCertificates(files.client_ca)));
  }
  absl::StatusOr<std::shared_ptr<SSL_CTX>> context = MakeTlsContext(files);
  ATTND_TRY(About("--tls-cert", options_.tls_cert, context.status()));
  const std::lock_guard lock(mutex_);
  if (tls_ != nullptr) spdlog::info("TLS files reloaded: the certificate ends at {}", *expiry);
  tls_ = *std::move(context);
  return absl::OkStatus();
}

absl::Status Authenticator::TakeTokens(const std::string& text) {
  absl::StatusOr<TokenTable> table = TokenTable::Parse(text);
  ATTND_TRY(About("--token-file", options_.token_file, table.status()));
  const std::lock_guard lock(mutex_);
  if (tokens_ != nullptr) {
    spdlog::info("--token-file reloaded: {} tokens of {} identities", table->tokens(),
                 table->identities());
  } else if (table->tokens() == 0) {
    return About("--token-file", options_.token_file,
                 Invalid("the file has no line of IDENTITY TOKEN, so no call could be made"));
  }
  if (table->short_tokens() > 0) {
    spdlog::warn("--token-file has {} tokens of under {} characters, which can be guessed",
                 table->short_tokens(), kSafeTokenLength);
  }
  tokens_ = std::make_shared<const TokenTable>(*std::move(table));
  return absl::OkStatus();
}

std::shared_ptr<SSL_CTX> Authenticator::tls() const {
  const std::lock_guard lock(mutex_);
  return tls_;
}

std::shared_ptr<const TokenTable> Authenticator::tokens() const {
  const std::lock_guard lock(mutex_);
  return tokens_;
}

absl::StatusOr<store::Identity*> Authenticator::Identify(const Credentials& credentials) const {
  if (!options_.authenticates()) return &anonymous_;
  const std::string certified = credentials.certificate.value_or("");
  if (!options_.tls_client_ca.empty() && !credentials.certificate) {
    return absl::UnauthenticatedError("the connection has no client certificate, but needs one");
  }
  if (options_.token_file.empty()) {
    if (certified.empty()) {
      return absl::UnauthenticatedError(
          "the client certificate names nobody: it needs a URI or DNS name, or a common name");
    }
    return &WithQuota(store_.quotas().IdentityNamed(certified), options_.max_identity_bytes);
  }
  ATTND_ASSIGN(const std::string_view token, BearerToken(credentials.authorization));
  const std::shared_ptr<const TokenTable> table = tokens();
  const std::string* const name = table->IdentityOf(token);
  if (name == nullptr) return absl::UnauthenticatedError("the token is wrong, or has been revoked");
  return &WithQuota(store_.quotas().IdentityNamed(*name),
                    table->QuotaOf(*name).value_or(options_.max_identity_bytes));
}

std::string Authenticator::RegionKey(store::Handle lease) const {
  if (!options_.authenticates()) return "";
  std::array<unsigned char, SHA256_DIGEST_LENGTH> key{};
  HMAC(EVP_sha256(), secret_.data(), static_cast<int>(secret_.size()),
       reinterpret_cast<const unsigned char*>(&lease), sizeof(lease), key.data(), nullptr);
  return {key.begin(), key.end()};
}

absl::StatusOr<store::Identity*> Authenticator::Identify(store::Handle lease,
                                                         std::string_view key) const {
  if (!options_.authenticates()) return &anonymous_;
  const std::string right = RegionKey(lease);
  if (key.size() != right.size() || CRYPTO_memcmp(key.data(), right.data(), right.size()) != 0) {
    return store::Lost("lease", lease);
  }
  ATTND_ASSIGN(store::Identity* const owner, store_.leases().OwnerOf(lease));
  if (options_.token_file.empty() || tokens()->Has(owner->name)) return owner;
  return store::Lost("lease", lease);
}

}  // namespace attnd::rpc
