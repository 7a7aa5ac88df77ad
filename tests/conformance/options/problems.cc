#include "tests/conformance/options/problems.h"

#include "kernels/base/status_macros.h"
#include "kernels/reference/run.h"

namespace attnd::test {

Problem GroupedProblem(DType dtype, int32_t dim, const Lengths& lengths, int32_t q_heads,
                       int32_t kv_heads, const CacheForm& cache) {
  Problem problem = MakeProblem(dtype, dim, lengths, q_heads, kv_heads);
  problem.rules.causal = true;
  reference::UsePages(problem, cache.page_size, cache.quantized, cache.scaling);
  return problem;
}

Problem MlaProblem(DType dtype, const Lengths& lengths, int32_t heads, const CacheForm& cache) {
  Problem problem = GroupedProblem(dtype, 576, lengths, heads, 1, cache);
  problem.value_dim = 512;
  problem.v_in_k = true;
  problem.value_scales = problem.key_scales;
  return problem;
}

std::vector<Target> OptionTargets(std::optional<Target::Route> route) {
  std::vector targets = KernelTargets({Precision::kExact, Precision::kInt8, Precision::kFp8});
  std::erase_if(targets, [&](const Target& target) { return route && target.route != route; });
  return targets;
}

void OptionTest::IfSupported(Problem problem, const std::function<void(Sample&)>& check) {
  problem.precision = GetParam().precision();
  if (!Supports(problem)) return;
  SCOPED_TRACE(testing::Message() << NameOf(problem.dtype) << " on " << NameOf(problem.kv_dtype())
                                  << ", D = " << problem.key_dim);
  Sample sample(problem, problem.key_rows());
  check(sample);
}

absl::Status OptionTest::RunIn(Sample& sample, Memory memory, Memory indices_memory) {
  Tensors tensors = sample.PrepareRun();
  reference::DeviceCopies copies(*GetParam().backend->runtime);
  ATTND_ASSIGN(const std::vector<CacheLayer> caches, copies.Upload(sample.pages.before));
  tensors.caches = caches;
  tensors.memory = memory;
  tensors.indices_memory = indices_memory;
  const auto move = [&]<typename Element>(Element*& data, int64_t bytes) {
    if (bytes == 0) return;
    const auto* const from = reinterpret_cast<const uint8_t*>(data);
    data = static_cast<Element*>(copies.Upload(std::span(from, bytes)).value());
  };
  const TensorBytes bytes = BytesOf(sample.problem, std::ssize(tensors.slots));
  if (indices_memory == Memory::kDevice) move(tensors.indices, bytes.indices);
  if (memory == Memory::kHost)
    return RunDirectly(sample.problem, tensors, scheduler::Mapping::kAuto);

  move(tensors.q, bytes.q);
  move(tensors.k, bytes.k);
  move(tensors.v, bytes.v);
  move(tensors.bias, bytes.bias);
  move(tensors.out, bytes.out);
  move(tensors.lse, bytes.lse);
  if (sample.problem.v_in_k) tensors.v = tensors.k;
  ATTND_TRY(RunDirectly(sample.problem, tensors, scheduler::Mapping::kAuto));
  ATTND_TRY(copies.Download(tensors.out, sample.out));
  return copies.Download(tensors.lse,
                         std::span(reinterpret_cast<uint8_t*>(sample.lse.data()), bytes.lse));
}

void OptionTest::ExpectQueries(const Sample& sample, const std::vector<double>& expected) {
  std::vector<double> rows;
  for (const double value : expected) rows.insert(rows.end(), sample.problem.q_heads, value);
  ExpectRows(sample, rows);
}

}  // namespace attnd::test
