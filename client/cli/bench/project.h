// attnctl bench project: times projections with a resident weight.
#pragma once

#include "client/cli/base/names.h"
#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"

namespace attnd::cli {

struct ProjectBench {
  int64_t repeats = 20;
  Transport transport = Transport::kInline;
};

void BenchProject(const Session& session, const ProjectionShape& shape,
                  const v1::ProjectionOptions& options, const ProjectBench& bench);

}  // namespace attnd::cli
