// The comparisons with the reference find one wrong sequence or token that the batch would hide.
#include <gmock/gmock.h>

#include "kernels/reference/attention.h"
#include "kernels/reference/projection.h"
#include "kernels/reference/values.h"
#include "tests/support/samples.h"

namespace attnd::reference {
namespace {

using testing::HasSubstr;

// With many keys, a sequence's outputs are small beside those of one with few.
TEST(ErrorBounds, FindALongSequenceThatIsOffByThreeTolerances) {
  Sample sample(test::MakeProblem(DType::kBF16, 64, {{40, 2}, {1, 2000}}, 4, 2), 0);
  sample.want_lse = false;
  const auto compare_with = [&](double factor) {
    std::vector<double> out;
    for (const Sequence& sequence : sample.problem.sequences) {
      for (int row = 0; row < sequence.queries * 4; ++row) {
        for (const double value :
             AttendRow(sample.problem, sample.inputs(), sequence, row / 4, row % 4).out) {
          out.push_back(sequence.queries == 1 ? value * factor : value);
        }
      }
    }
    sample.out = ToBytes(DType::kBF16, out);
    return Compare(sample);
  };
  EXPECT_OK(compare_with(1));
  EXPECT_THAT(compare_with(1 + 3 * ToleranceOf(DType::kBF16)).ToString(),
              HasSubstr("sequence 1 of out"));
}

TEST(ErrorBounds, FindATokenThatIsOffByThreeTolerances) {
  ProjectionSample sample({DType::kBF16, 200, 64, 256}, 0);
  std::vector<double> y = sample.Expected();
  sample.y = ToBytes(DType::kBF16, y);
  EXPECT_OK(Compare(sample));
  for (double& value : std::span(y).last(256)) value *= 1 + 3 * ProjectionToleranceOf(DType::kBF16);
  sample.y = ToBytes(DType::kBF16, y);
  EXPECT_THAT(Compare(sample).ToString(), HasSubstr("token 199 of y"));
}

}  // namespace
}  // namespace attnd::reference
