// The benchmarks of `attnctl bench`. Each prints its results, and needs a session of one server.
#pragma once

#include "client/cli/base/names.h"
#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"

namespace attnd::cli {

struct PrefillOptions {
  Shape shape;
  v1::Placement placement;
  v1::AttentionOptions attention;
  int64_t repeats = 5;
};

// Times Attend on random data.
void BenchPrefill(const Session& session, const PrefillOptions& options);

struct DecodeOptions {
  Shape shape;
  v1::Placement placement;
  Paging paging;
  bool fixed_scales = false;  // Otherwise fp8 and int8 pages keep one for each token and head.
  int64_t queries = 1;
  int64_t repeats = 200;
  Transport transport = Transport::kInline;
};

// Times streamed steps on a random cache.
void BenchDecode(const Session& session, const DecodeOptions& options);

struct ProjectOptions {
  ProjectionShape shape;
  v1::ProjectionOptions projection;
  int64_t repeats = 20;
  Transport transport = Transport::kInline;
};

// Times projections with a resident weight.
void BenchProject(const Session& session, const ProjectOptions& options);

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

// Runs many clients at once, for a fixed time.
void BenchServe(const Session& session, const ServeOptions& options);

}  // namespace attnd::cli
