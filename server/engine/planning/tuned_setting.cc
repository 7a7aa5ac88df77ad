#include "server/engine/planning/tuned_setting.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"

namespace attnd::engine {
namespace {

constexpr const char* kProjectionPrefix = "project ";

uint64_t NearestPowerOfFour(uint64_t value) { return uint64_t{1} << std::bit_width(value) / 2 * 2; }

const char* SuffixOf(Precision precision) {
  if (precision == Precision::kExact) return "";
  return precision == Precision::kFp8 ? " fp8" : " int8";
}

}  // namespace

Tiling Setting::Adjust(Tiling tiling, scheduler::Phase phase) const {
  tiling.rows = std::min(tiling.rows, tile_rows);
  if (phase.decodes() && tiling.split_keys > 0) tiling.split_keys = split_keys;
  return tiling;
}

std::string ClassOf(const Problem& problem, scheduler::Phase phase) {
  int64_t count = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  for (const Sequence& sequence : problem.sequences) {
    if (!phase.Has(sequence)) continue;
    ++count;
    queries += sequence.queries;
    keys += sequence.keys;
  }
  const PositionRules& rules = problem.rules;
  const bool decode = phase.decodes();
  return absl::StrCat(decode ? "decode " : "prefill ", std::string(NameOf(problem.dtype)), "/",
                      std::string(NameOf(problem.kv_dtype())), " d=", problem.key_dim, "/",
                      problem.value_dim, " heads~", NearestPowerOfFour(count * problem.kv_heads),
                      " rows~", NearestPowerOfFour(queries / count * problem.group_size()),
                      " keys~", NearestPowerOfFour(keys / count), problem.paged() ? " paged" : "",
                      problem.v_in_k ? " latent" : "", rules.causal && !decode ? " causal" : "",
                      rules.window_left || rules.window_right || rules.chunk ? " windowed" : "",
                      problem.softcap || !problem.alibi_slopes.empty() ? " modified" : "",
                      problem.lists ? " sparse" : "", problem.bias ? " biased" : "",
                      SuffixOf(problem.precision));
}

std::string ClassOf(const Projection& projection) {
  return absl::StrCat(kProjectionPrefix, std::string(NameOf(projection.dtype)),
                      " in=", projection.inputs, " out=", projection.outputs,
                      " tokens<=", std::bit_ceil(static_cast<uint32_t>(projection.tokens)),
                      SuffixOf(projection.precision));
}

bool IsProjectionClass(const std::string& name) { return name.starts_with(kProjectionPrefix); }

}  // namespace attnd::engine
