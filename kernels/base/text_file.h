// Reads the small files that people write, for the server and the client.
#pragma once

#include <array>
#include <cstdio>
#include <memory>
#include <string>
#include <system_error>

#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace attnd {

// With "\n" for each line end, and without byte-order marks, of which joined files have several.
// Errors leave out the path.
inline absl::StatusOr<std::string> ReadTextFile(const std::string& path,
                                                size_t most_bytes = 16 << 20) {
  const auto failed = [] {
    return absl::InvalidArgumentError("cannot read the file: " +
                                      std::generic_category().message(errno));
  };
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
  if (file == nullptr) return failed();
  std::string text;
  for (std::array<char, 4096> part{}; std::feof(file.get()) == 0;) {
    text.append(part.data(), std::fread(part.data(), 1, part.size(), file.get()));
    if (std::ferror(file.get()) != 0) return failed();
    if (text.size() > most_bytes)
      return absl::InvalidArgumentError(absl::StrCat("the file has over ", most_bytes, " bytes"));
  }
  if (text.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError("the file is binary or UTF-16, but must be UTF-8 text");
  }
  return absl::StrReplaceAll(text, {{"\xEF\xBB\xBF", ""}, {"\r\n", "\n"}, {"\r", "\n"}});
}

// "+1_000" becomes "1000", as TOML allows both marks.
inline std::string WithoutNumberMarks(const std::string& text) {
  std::string plain;
  for (size_t i = text.starts_with('+') ? 1 : 0; i < text.size(); ++i) {
    const bool separator = text[i] == '_' && i > 0 && absl::ascii_isdigit(text[i - 1]) &&
                           absl::ascii_isdigit(text[i + 1]);
    if (!separator) plain += text[i];
  }
  return plain;
}

}  // namespace attnd
