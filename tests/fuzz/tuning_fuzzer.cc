// Reads the input as a tuning file, and runs attention with the settings that it gives.
#include <set>

#include "absl/strings/match.h"
#include "kernels/reference/run.h"
#include "server/rpc/convert/tuning_file.h"
#include "tests/fuzz/device.h"
#include "tests/fuzz/target.h"

namespace attnd::fuzz {
namespace {

void RunWith(const engine::Setting& setting, const Backend& cpu, const Kernel& kernel) {
  Problem problem{.q_heads = 6, .kv_heads = 2, .key_dim = 2, .value_dim = 2};
  problem.rules.causal = true;
  kernel.for_decode() ? problem.Append(2, 140) : problem.Append(11, 13);
  reference::Sample sample(problem, 1);
  const auto phase = kernel.for_decode() ? scheduler::Phase::Decode() : scheduler::Phase::Prefill();
  const Tiling tiling = setting.Adjust(kernel.TilingFor(problem), phase);
  const Plan plan = scheduler::MakePlan(problem, cpu.device.topology, tiling, setting.mapping);
  const Pass pass{&kernel, &plan};
  absl::Status status = reference::RunOn(*cpu.runtime, sample, {&pass, 1});
  status.Update(reference::Compare(sample));
  Require(status.ok(), "any setting gives the right result", status.ToString());
}

}  // namespace

std::vector<std::string> Seeds() {
  return {R"({"version": 1, "classes": [{"deviceModel": "A CPU", "workers": 2,
  "shapeClass": "decode f32/f32 d=2/2 heads~4 rows~4 keys~256",
  "setting": {"kernel": "k", "tileRows": 4, "splitKeys": "64", "mapping": "MAPPING_HEAD_FIRST"}}]})",
          R"({"version":1,"classes":[{"setting":{"tile_rows":16,"split_keys":0,"mapping":2}}]})",
          "\xEF\xBB\xBF{\"version\": \"1\",\r\n\"classes\": [{\"shape_class\": \"project f16\",\r\n"
          "\"setting\": {\"kernel\": \"k\", \"stationary\": \"STATIONARY_INPUT\"}}]}\r\n"};
}

bool Run(std::string_view input) {
  static const Backend& cpu = *new Backend(OpenCpu());
  const auto classes = rpc::ReadTuningFile(FileOf(input));
  if (!classes.ok()) {
    Require(!absl::StrContains(classes.status().message(), '\n'), "a refusal is one line",
            classes.status().ToString());
    return false;
  }
  // Most changes leave the setting as it was.
  static std::set<std::tuple<int32_t, int32_t, scheduler::Mapping>> tried;
  for (const engine::TunedClass& tuned : *classes) {
    const engine::Setting& setting = tuned.setting;
    if (engine::IsProjectionClass(tuned.shape_class) ||
        !tried.emplace(setting.tile_rows, setting.split_keys, setting.mapping).second) {
      continue;
    }
    for (const auto& kernel : cpu.kernels) RunWith(setting, cpu, *kernel);
  }
  return true;
}

}  // namespace attnd::fuzz
