// attnctl bench decode: times streamed steps on a random cache.
#pragma once

#include "attnd/raw_stream.h"
#include "client/cli/base/names.h"
#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"

namespace attnd::cli {

struct DecodeOptions {
  Paging paging;
  int64_t queries = 1;
  int64_t repeats = 200;
  Transport transport = Transport::kInline;
  client::StreamOptions stream;
};

void BenchDecode(const Session& session, const Shape& shape, const v1::Placement& placement,
                 const DecodeOptions& options);

}  // namespace attnd::cli
