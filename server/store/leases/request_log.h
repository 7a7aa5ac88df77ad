// A lease's memory of the calls that made state, so that a retry makes nothing more.
#pragma once

#include <deque>
#include <string_view>
#include <vector>

#include "kernels/base/status_macros.h"
#include "server/store/leases/lease.h"
#include "server/store/leases/quota.h"

namespace attnd::store {

// Names a call that makes state. An `id` of 0 is never remembered.
struct Request {
  Identity& caller;
  Handle lease = 0;
  uint64_t id = 0;
  std::string_view method;  // A literal.
};

class RequestLog {
 public:
  static constexpr size_t kLength = 1024;

  // What the request made when it was first seen, or nothing if it is new.
  absl::StatusOr<std::vector<Handle>> Find(const Request& request) const {
    if (request.id == 0) return std::vector<Handle>();
    for (const Entry& entry : entries_) {
      if (entry.request.id != request.id) continue;
      if (entry.request.method == request.method) return entry.handles;
      return Invalid("request_id is ", request.id, ", which the lease has used for ",
                     std::string(entry.request.method));
    }
    return std::vector<Handle>();
  }

  absl::Status Add(const Request& request, const std::vector<Handle>& handles, Quota& records) {
    if (request.id == 0) return absl::OkStatus();
    Charge charge(request.caller.Within(records));
    ATTND_TRY(charge.Add(static_cast<int64_t>(sizeof(Entry) + handles.size() * sizeof(Handle))));
    entries_.push_back({request, handles, std::move(charge)});
    if (entries_.size() > kLength) entries_.pop_front();
    return absl::OkStatus();
  }

 private:
  struct Entry {
    Request request;
    std::vector<Handle> handles;
    Charge charge;
  };

  std::deque<Entry> entries_;
};

}  // namespace attnd::store
