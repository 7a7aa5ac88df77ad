// Reads what Credentials name. No error holds a token or a key.
#pragma once

#include <mutex>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/credentials.h"

namespace attnd::client {

// The text of each file, or nothing.
struct Pems {
  bool operator==(const Pems&) const = default;

  std::string ca;
  std::string cert;
  std::string key;
};

// Thread-safe.
class Secrets {
 public:
  explicit Secrets(Credentials credentials) : given_(std::move(credentials)) {}

  const Credentials& given() const { return given_; }
  bool tls() const;
  absl::StatusOr<Pems> ReadPems() const;

  // Empty if there is none. A file is read at most once a second, and its last good token stands
  // while it is being replaced.
  absl::StatusOr<std::string> Token();

 private:
  const Credentials given_;
  std::mutex mutex_;
  std::string token_;
  absl::Time read_at_ = absl::InfinitePast();
};

}  // namespace attnd::client
