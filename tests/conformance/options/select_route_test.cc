// Select through a server, and on each kind of channel.
#include <algorithm>

#include "tests/conformance/options/problems.h"

namespace attnd::test {
namespace {

// One for each device.
std::vector<Target> ServedDevices() {
  std::vector<Target> targets = OptionTargets(Target::Route::kGrpc);
  const auto repeats = std::ranges::unique(targets, {}, &Target::backend);
  targets.erase(repeats.begin(), repeats.end());
  return targets;
}

class ServedSelects : public Conformance {};
INSTANTIATE_TEST_SUITE_P(On, ServedSelects, testing::ValuesIn(ServedDevices()),
                         testing::PrintToStringParamName());

TEST_P(ServedSelects, BothFormsOnEachKindOfPage) {
  MarkRun();
  for (const CacheForm& cache : {kFp8ByToken, kPlainPages, kFixedInt8}) {
    for (const Selector& selector : {Selector{40}, Selector{3, 16, 1}}) {
      Problem problem = GroupedProblem(DType::kBF16, 128, {{1, 300}, {0, 9}, {11, 70}},
                                       selector.block == 0 ? 32 : 4, 1, cache);
      problem.v_in_k = true;
      problem.value_scales = problem.key_scales;
      reference::AddMask(problem, 20);
      reference::SelectSample sample(problem, selector, 0);
      sample.keys.appended = 2;
      sample.PrepareRun();
      ASSERT_OK(
          SelectThrough(SharedClient(), sample, GetParam().backend->device.name, NextChannels()));
      EXPECT_OK(reference::Compare(sample, 5));
    }
  }
}

}  // namespace
}  // namespace attnd::test
