#include "server/rpc/convert/limits.h"

#include "server/base/errors.h"

namespace attnd::rpc {
namespace {

constexpr double kGiga = 1e9;

}  // namespace

absl::Status Limits::CheckSequences(const char* field, int64_t count) const {
  if (count <= sequences) return absl::OkStatus();
  return Invalid(field, " has ", count, " entries, but --max-sequences is ", sequences,
                 ": split the batch");
}

absl::Status Limits::CheckWork(double flops) const {
  if (flops / kGiga <= static_cast<double>(call_gflop)) return absl::OkStatus();
  return Exhausted("the call needs ", flops / kGiga, " GFLOP, but --max-call-gflop is ", call_gflop,
                   ": split the call");
}

absl::Status Limits::CheckWork(const Problem& problem, double other_flops) const {
  const double if_all_see_all = 2.0 * (problem.key_dim + problem.value_dim) * problem.q_heads *
                                static_cast<double>(problem.query_rows() * problem.key_rows());
  if (CheckWork(if_all_see_all + other_flops).ok()) return absl::OkStatus();
  return CheckWork(FlopsOf(problem) + other_flops);
}

}  // namespace attnd::rpc
