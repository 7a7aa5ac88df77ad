#include "kernels/reference/sample.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/api/elements.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/values.h"

namespace attnd::reference {
namespace {

// Within 1e-2, or within f32's own rounding where lse is too large for that. Coarser arithmetic
// promises nothing, but a score's error in fp8 has a deviation of 0.04 on normal data.
bool LseAgrees(double actual, double expected, Precision precision) {
  if (std::isinf(expected)) return actual == expected;
  return std::abs(actual - expected) <=
         std::max(precision == Precision::kExact ? 1e-2 : 0.3, 1e-6 * std::abs(expected));
}

// Multiplies each run of elements that will share a scale by 1/4, 1/2 or 1.
void VaryMagnitudes(const Problem& problem, int32_t dim, std::vector<uint8_t>& elements,
                    std::mt19937& random) {
  const int32_t run = problem.scaling == Scaling::kMlaRecord ? MlaRecord::kGroup : dim;
  float factor = 1;
  for (int64_t i = 0; i < std::ssize(elements) / SizeOf(problem.dtype); ++i) {
    if (i % dim % run == 0) factor = std::ldexp(1.0F, -static_cast<int>(random() % 3));
    StoreElement(problem.dtype, elements.data(), i,
                 factor * LoadElement(problem.dtype, elements.data(), i));
  }
}

void DrawLists(Sample& sample, const KeyLists& lists, std::mt19937& random) {
  const Problem& problem = sample.problem;
  const auto [entries, block, heads] = lists;
  std::vector<bool> named(problem.key_rows());
  for (const Sequence& sequence : problem.sequences) {
    const int64_t start = sequence.key_position;
    for (int64_t i = 0; i < int64_t{sequence.queries} * heads * entries; ++i) {
      sample.indices.push_back(-1);
      if (sequence.keys == 0 || random() % 8 == 0) continue;
      const int64_t entry = (start + static_cast<int64_t>(random() % sequence.keys)) / block;
      sample.indices.back() = static_cast<int32_t>(entry);
      const int64_t end = std::min<int64_t>((entry + 1) * block - start, sequence.keys);
      for (int64_t key = std::max<int64_t>(entry * block - start, 0); key < end; ++key) {
        named[sequence.key_row + key] = true;
      }
    }
  }
  for (std::vector<uint8_t>* side : {&sample.k, &sample.v}) {
    const size_t bytes = named.empty() ? 0 : side->size() / named.size();
    for (size_t row = 0; row < named.size(); ++row) {
      if (!named[row]) std::ranges::fill(std::span(*side).subspan(row * bytes, bytes), 0xff);
    }
  }
}

}  // namespace

Sample::Sample(Problem problem_in, uint32_t seed) : problem(std::move(problem_in)) {
  const TensorBytes bytes = BytesOf(problem, problem.key_rows());
  std::mt19937 random(seed);
  q = DrawNormal(problem.dtype, bytes.q, random);
  k = DrawNormal(problem.dtype, bytes.k, random);
  v = DrawNormal(problem.dtype, bytes.v, random);
  masks.resize(bytes.masks);
  for (uint8_t& entry : masks) entry = random() % 4 != 0 ? 1 : 0;
  if (problem.scaling != Scaling::kFixed) {
    VaryMagnitudes(problem, problem.key_dim, k, random);
    VaryMagnitudes(problem, problem.value_dim, v, random);
  }
  if (problem.lists) DrawLists(*this, *problem.lists, random);
  if (!problem.bias) return;
  bias = DrawNormal(problem.bias->dtype, bytes.bias, random);
  for (int64_t i = 0; i < problem.bias->elements; ++i) {
    if (random() % 8 == 0) StoreElement(problem.bias->dtype, bias.data(), i, -INFINITY);
  }
}

Tensors Sample::inputs() const {
  const uint8_t* keys = problem.paged() ? pages.new_k.data() : k.data();
  const uint8_t* values = problem.paged() ? pages.new_v.data() : v.data();
  return {.q = q.data(),
          .k = keys,
          .v = problem.v_in_k ? keys : values,
          .masks = masks.data(),
          .bias = bias.data(),
          .indices = indices.data(),
          .pages = pages.table,
          .slots = pages.slots};
}

Tensors Sample::stored(std::vector<CacheLayer>& caches) const {
  for (const CacheBytes& cache : pages.after) caches.push_back(cache.OnHost());
  Tensors tensors = inputs();
  tensors.caches = caches;
  return tensors;
}

Tensors Sample::PrepareRun() {
  pages = problem.paged() ? LayOutPages(problem, k, v, appended) : Pages{};
  const TensorBytes bytes = BytesOf(problem);
  out.assign(bytes.out, 0xff);  // All ones is NaN in every float type.
  lse.assign(bytes.lse / sizeof(float), std::numeric_limits<float>::quiet_NaN());
  Tensors tensors = inputs();
  tensors.out = out.data();
  tensors.lse = want_lse ? lse.data() : nullptr;
  return tensors;
}

void AddMask(Problem& problem, int32_t keys) {
  problem.sequences.back().mask_offset = BytesOf(problem).masks;
  problem.sequences.back().mask_keys = keys;
}

void AddBias(Problem& problem, DType dtype, BiasDimensions has) {
  int64_t queries = 1;
  int64_t keys = 1;
  for (const Sequence& sequence : problem.sequences) {
    queries = std::max<int64_t>(queries, sequence.queries);
    keys = std::max(keys, sequence.keys + (problem.paged() ? sequence.key_position : 0));
  }
  Bias bias{.dtype = dtype, .elements = 1};
  const auto stride = [&](bool present, int64_t size) {
    return present ? std::exchange(bias.elements, bias.elements * size) : 0;
  };
  bias.key_stride = stride(has.keys, keys);
  bias.query_stride = stride(has.queries, queries);
  bias.head_stride = stride(has.heads, problem.q_heads);
  bias.sequence_stride = stride(has.sequences, std::ssize(problem.sequences));
  problem.bias = bias;
}

double ToleranceOf(DType dtype, Precision precision) {
  if (precision != Precision::kExact) return precision == Precision::kFp8 ? 7e-2 : 4e-2;
  return dtype == DType::kF32 ? 1e-5 : (dtype == DType::kF16 ? 1e-3 : 6e-3);
}

absl::Status Compare(const Sample& sample, int query_step) {
  const Problem& problem = sample.problem;
  std::vector<CacheLayer> caches;
  const Tensors inputs = sample.stored(caches);
  ErrorBounds error("sequence");
  const int64_t row_bytes = int64_t{problem.value_dim} * SizeOf(problem.dtype);
  for (const Sequence& sequence : problem.sequences) {
    for (int query = sequence.queries - 1; query >= 0; query -= query_step) {
      for (int head = 0; head < problem.q_heads; ++head) {
        const Row row = AttendRow(problem, inputs, sequence, query, head);
        const int64_t index = int64_t{sequence.query_row + query} * problem.q_heads + head;
        if (sample.want_lse && !LseAgrees(sample.lse[index], row.lse, problem.precision)) {
          return absl::InternalError(absl::StrFormat("lse[%d, %d] is %g, but the reference has %g",
                                                     sequence.query_row + query, head,
                                                     sample.lse[index], row.lse));
        }
        const auto out = std::span(sample.out).subspan(index * row_bytes, row_bytes);
        error.Add(&sequence - problem.sequences.data(), ToDoubles(problem.dtype, out), row.out,
                  row.spread);
      }
    }
  }
  return error.Check("out", problem.dtype, ToleranceOf(problem.dtype, problem.precision));
}

}  // namespace attnd::reference
