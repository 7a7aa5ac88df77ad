// One of the clients of `bench serve`, and what they share.
#pragma once

#include <map>
#include <mutex>
#include <random>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "client/cli/bench/bench.h"

namespace attnd::cli {

// How long the server keeps the pages of a client that has vanished.
inline constexpr absl::Duration kClientTtl = absl::Seconds(10);

// A reservoir sample, whose size is bounded however long the run is.
struct Latencies {
  void Add(double microseconds);

  int64_t count = 0;
  std::vector<double> sample;
  std::mt19937_64 random;
};

struct Tally {
  Latencies prefill;  // Calls with a prompt, which may decode too.
  Latencies decode;
  int64_t prefill_tokens = 0;  // Counted at the last layer.
  int64_t decode_tokens = 0;
  std::map<std::string, int64_t> errors;  // By code.
  absl::Status last_error;
  int64_t unsent = 0;
  int64_t cancelled = 0;
  int64_t stalled = 0;
  int64_t vanished = 0;
  int64_t checked = 0;
  int64_t wrong = 0;
  double error = 0;
  std::string failure;  // The first thing that should not have happened. It ends the run.
};

// The methods are thread-safe.
class Load {
 public:
  Load(const ServeOptions& options, const client::CallOptions& call, uint64_t pool);

  // When the next call is to be sent. Those that no client was free for are skipped, and counted.
  absl::Time NextDue();
  void Fail(const std::string& why);
  template <typename Change>
  void Count(const Change& change) {
    const std::lock_guard lock(mutex_);
    change(tally_);
  }
  Tally tally() const {
    const std::lock_guard lock(mutex_);
    return tally_;
  }

  const ServeOptions& options;
  const uint64_t pool;
  std::stop_source end;
  client::CallOptions call;  // Stopped by `end`.
  // Random tokens. Each sequence has a run of them, which starts elsewhere in each layer.
  v1::Tensor q, k, v;

 private:
  mutable std::mutex mutex_;
  Tally tally_;
  absl::Time next_due_ = absl::InfinitePast();
  std::mt19937_64 random_{std::random_device()()};
};

// Prefills and decodes sequences in the load's pool until the load ends.
void RunClient(Load& load, const client::Client& client);

}  // namespace attnd::cli
