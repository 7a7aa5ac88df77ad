// attnctl bench serve: many clients at once, for a fixed time.
#pragma once

#include <functional>

#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"

namespace attnd::cli {

struct ServeOptions {
  // `batch` is one client's sequences, and `seq` the longest prompt.
  Shape shape{.batch = 4, .heads = 8, .seq = 512, .head_dim = 64, .causal = true};
  int64_t tokens = 128;  // The most that a sequence decodes.
  int64_t layers = 2;
  int64_t clients = 8;
  double seconds = 10;
  // Calls a second from all clients. With 0, each client calls again when it is answered.
  double rate = 0;
  // The next four are fractions from 0 to 1.
  double check = 0.01;  // Of results.
  double cancel = 0;    // Of calls.
  double stall = 0;     // Of calls with a prompt.
  double vanish = 0;    // Of sequences that end.
  v1::Placement placement;
};

// `connect` makes a client with a connection of its own.
void BenchServe(const Session& session, const ServeOptions& options,
                const std::function<client::Client()>& connect);

}  // namespace attnd::cli
