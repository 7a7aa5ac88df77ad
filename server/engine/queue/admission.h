// Bounds the bytes that calls hold, from before their request arrives until their response has
// been sent, and shares them among identities.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <vector>

#include <prometheus/gauge.h>

#include "absl/container/node_hash_map.h"
#include "absl/status/status.h"
#include "kernels/api/backend.h"
#include "server/store/leases/identity.h"

namespace attnd::engine {

// A named identity may hold 3/4 of the queue. With several calls, it may hold three times the room
// that it leaves free, which comes to 3/7 of the queue beside an equally busy identity. Freed room
// goes to the waiting identity that holds least. All methods are thread-safe, and only Drain
// blocks.
class Admission {
  struct Tenant;

 public:
  // One call's share, which it gives back when destroyed.
  class Reservation {
   public:
    Reservation(Admission& admission, const store::Identity& caller);
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;
    ~Reservation();

    // Admits a call for `bytes`, and for as much of `spare` as one call may have. It gives
    // RESOURCE_EXHAUSTED when they do not fit, and UNAVAILABLE once draining. If the refusal is
    // Busy and `admitted` is given, the call waits. The destructor or ReleaseSpare that makes room
    // for it then calls `admitted`.
    absl::Status Open(int64_t bytes, int64_t spare = 0, std::function<void()> admitted = nullptr);
    // For a call that has been admitted. It takes the spare bytes first.
    absl::Status Add(int64_t bytes);
    void ReleaseSpare();
    int64_t bytes() const { return bytes_; }

   private:
    friend class Admission;

    void Release(std::unique_lock<std::mutex> lock, int64_t bytes);

    Admission& admission_;
    const store::Identity& caller_;
    Tenant* tenant_ = nullptr;  // From Open on.
    int64_t bytes_ = 0;
    int64_t spare_ = 0;   // The part of bytes_ that is spare.
    int64_t wanted_ = 0;  // The bytes that a waiting call asks for.
    std::function<void()> admitted_;
  };

  Admission(int64_t limit_bytes, prometheus::Gauge& gauge) : limit_(limit_bytes), gauge_(gauge) {}

  int64_t limit_bytes() const { return limit_; }
  int64_t held_bytes() const;

  // Refuses new calls, and waits for the admitted ones to end. Returns whether they did in time.
  bool Drain(Seconds grace);

 private:
  struct Tenant {
    bool named = false;  // Without authentication there is nobody to share with.
    int64_t held = 0;
    std::list<Reservation*> waiters;
  };

  // These need the mutex.
  int64_t MostFor(const Tenant& tenant) const;
  bool Fits(const Reservation& reservation, int64_t more) const;
  bool MayPass(const Tenant& tenant, int64_t bytes, bool can_wait) const;
  Reservation* NextToAdmit() const;
  Tenant* NextInLine() const;
  void Change(Reservation& reservation, int64_t bytes);
  void LeaveLine(Reservation& reservation);
  absl::Status Refusal(const Reservation& reservation, int64_t more) const;

  const int64_t limit_;
  prometheus::Gauge& gauge_;
  mutable std::mutex mutex_;
  std::condition_variable emptied_;
  int64_t held_ = 0;
  bool draining_ = false;
  absl::node_hash_map<const store::Identity*, Tenant> tenants_;
  std::vector<Tenant*> waiting_;  // The tenants that have waiting calls.
};

}  // namespace attnd::engine
