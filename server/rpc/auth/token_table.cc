#include "server/rpc/auth/token_table.h"

#include <algorithm>
#include <vector>

#include <CLI/Error.hpp>
#include <CLI/Validators.hpp>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "kernels/base/status_macros.h"
#include "kernels/base/text_file.h"
#include "server/base/errors.h"
#include "server/base/utf8.h"

namespace attnd::rpc {
namespace {

// It is quoted in errors, which travel in headers.
constexpr size_t kMaxIdentityBytes = 256;
// Proxies refuse a call with over 8 KiB of headers.
constexpr size_t kMaxTokenBytes = 4096;

// In the units of the flags.
absl::StatusOr<int64_t> ParseQuota(std::string text) {
  absl::Status refusal = Invalid("the third word must be a size, as in 8GiB, and the last");
  text = WithoutNumberMarks(text);
  // CLI11 would read 010 as octal.
  while (text.size() > 1 && text[0] == '0' && absl::ascii_isdigit(text[1])) text.erase(0, 1);
  int64_t bytes = 0;
  try {
    const bool read = absl::ascii_isdigit(text[0]) && CLI::AsSizeValue(true)(text).empty() &&
                      absl::SimpleAtoi(text, &bytes);
    if (!read) return refusal;
  } catch (const CLI::ValidationError&) {
    return refusal;  // Its own message would quote the word.
  }
  return bytes;
}

// What is left in the token's place when it is missing or was never filled in. Anyone could guess
// it.
bool IsPlaceholder(const std::string& token) {
  const auto in_name = [](char letter) {
    return absl::ascii_isupper(letter) || absl::StrContains("_{}()", letter);
  };
  // Also one that is no valid quota, such as 1.5GiB.
  const std::string whole = absl::StrReplaceAll(token, {{".", ""}, {",", ""}});
  return (token.size() < kSafeTokenLength && ParseQuota(whole).ok()) ||
         absl::EqualsIgnoreCase(token, "token") || token == R"("")" || token == "''" ||
         (token.starts_with('<') && token.ends_with('>')) || token.starts_with("${") ||
         (token.starts_with('$') && std::all_of(token.begin() + 1, token.end(), in_name));
}

}  // namespace

bool TokenTable::InConstantTime::operator()(const Digest& one, const Digest& other) const {
  return CRYPTO_memcmp(one.data(), other.data(), one.size()) == 0;
}

TokenTable::Digest TokenTable::DigestOf(std::string_view token) {
  Digest digest{};
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

absl::Status TokenTable::AddLine(std::string_view line) {
  std::vector<std::string> words =
      absl::StrSplit(std::string(line), absl::ByAnyChar(" \t"), absl::SkipEmpty());
  words.erase(std::ranges::find_if(words, [](const std::string& word) { return word[0] == '#'; }),
              words.end());
  if (words.empty()) return absl::OkStatus();
  if (words.size() == 1) return Invalid("it has one word, but must be IDENTITY TOKEN [QUOTA]");
  const std::string& identity = words[0];
  const std::string& token = words[1];
  if (identity.size() > kMaxIdentityBytes || std::ranges::any_of(identity, absl::ascii_iscntrl) ||
      !IsUtf8(identity)) {
    return Invalid("the identity must be at most ", kMaxIdentityBytes, " bytes of printable UTF-8");
  }
  if (token.size() > kMaxTokenBytes || !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return Invalid("the token must be at most ", kMaxTokenBytes, " characters of printable ASCII");
  }
  if (IsPlaceholder(token)) {
    return Invalid("the token is missing: the second word is a size or a placeholder");
  }
  if (identities_.emplace(DigestOf(token), identity).first->second != identity) {
    return Invalid("an earlier line gives the token to another identity");
  }
  if (token.size() < kSafeTokenLength) ++short_tokens_;

  std::optional<int64_t>& quota = quotas_[identity];
  if (words.size() == 2) return absl::OkStatus();
  // A size may have a space before its unit.
  ATTND_ASSIGN(const int64_t bytes, ParseQuota(absl::StrJoin(words.begin() + 2, words.end(), " ")));
  if (quota.value_or(bytes) != bytes) {
    return Invalid("an earlier line gives the identity another quota");
  }
  quota = bytes;
  return absl::OkStatus();
}

absl::StatusOr<TokenTable> TokenTable::Parse(std::string_view text) {
  TokenTable table;
  const std::vector<std::string> lines = absl::StrSplit(std::string(text), '\n');
  for (size_t i = 0; i < lines.size(); ++i) {
    const absl::Status added = table.AddLine(lines[i]);
    if (!added.ok()) return Invalid("line ", i + 1, ": ", added.message());
  }
  return table;
}

const std::string* TokenTable::IdentityOf(std::string_view token) const {
  const auto found = identities_.find(DigestOf(token));
  return found == identities_.end() ? nullptr : &found->second;
}

}  // namespace attnd::rpc
