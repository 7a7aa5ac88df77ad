// What the tests of index lists, bias and scales in the pages share.
#pragma once

#include <array>
#include <optional>

#include "tests/conformance/fixture.h"

namespace attnd::test {

// How K and V are kept.
struct CacheForm {
  int32_t page_size = 0;
  std::optional<DType> quantized;
  Scaling scaling = Scaling::kFixed;
};

inline constexpr CacheForm kContiguous;
inline constexpr CacheForm kPlainPages{16};
inline constexpr CacheForm kFixedFp8{64, DType::kFp8};
inline constexpr CacheForm kFixedInt8{16, DType::kInt8};
inline constexpr CacheForm kFp8ByToken{16, DType::kFp8, Scaling::kByToken};
inline constexpr CacheForm kInt8ByToken{3, DType::kInt8, Scaling::kByToken};
inline constexpr CacheForm kRecords{64, DType::kFp8, Scaling::kMlaRecord};
// The forms that suit any head size.
inline constexpr std::array kCacheForms = {kContiguous, kPlainPages, kFixedFp8,
                                           kFixedInt8,  kFp8ByToken, kInt8ByToken};

// These two are causal. The second has MLA's head of 576, whose first 512 elements are V.
Problem GroupedProblem(DType dtype, int32_t dim, const Lengths& lengths, int32_t q_heads,
                       int32_t kv_heads, const CacheForm& cache);
Problem MlaProblem(DType dtype, const Lengths& lengths, int32_t heads, const CacheForm& cache);

// The kernels of every kind of arithmetic by that route, or by both.
std::vector<Target> OptionTargets(std::optional<Target::Route> route = {});

class OptionTest : public Conformance {
 protected:
  // Calls `check` with a sample of the problem, if the target takes it.
  static void IfSupported(Problem problem, const std::function<void(Sample&)>& check);
  // Runs directly, with the indices in `indices_memory` and the other tensors in `memory`.
  absl::Status RunIn(Sample& sample, Memory memory, Memory indices_memory);
  // Expects every element of query i's heads to be expected[i].
  static void ExpectQueries(const Sample& sample, const std::vector<double>& expected);
};

}  // namespace attnd::test
