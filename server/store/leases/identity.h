// Who a call is from. All state belongs to one, through its lease.
#pragma once

#include <atomic>
#include <string>

#include "absl/strings/str_cat.h"
#include "server/store/leases/quota.h"

namespace attnd::store {

// Thread-safe. There is one for each name, so they are compared by address.
struct Identity {
  // The name is empty on a server without authentication.
  explicit Identity(const std::string& name)
      : name(name),
        bytes(Quota::kUnlimited, name.empty()
                                     ? "bytes of state (--max-identity-bytes)"
                                     : absl::StrCat("bytes for identity \"", name,
                                                    "\" (--token-file or --max-identity-bytes)")) {}

  // For state that also counts against that quota of the server's.
  Budget Within(Quota& shared) { return {bytes, shared}; }

  const std::string name;
  Quota bytes;
  std::atomic<int64_t> backlog_bytes = 0;  // Of its requests that have not been admitted.
};

}  // namespace attnd::store
