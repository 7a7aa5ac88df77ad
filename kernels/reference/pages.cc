#include "kernels/reference/pages.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>

#include "absl/strings/str_format.h"
#include "kernels/api/elements.h"
#include "kernels/api/plan.h"
#include "kernels/base/status_macros.h"

namespace attnd::reference {
namespace {

constexpr int32_t kSparePages = 2;
constexpr std::array kJunkPages = {-1, std::numeric_limits<int32_t>::max(),
                                   std::numeric_limits<int32_t>::min()};

// For each cache, its page numbers in the order in which they are handed out.
std::vector<std::vector<int32_t>> ShuffledPages(const Problem& problem) {
  std::vector<std::vector<int32_t>> pages(1, std::vector<int32_t>(kSparePages));
  for (const Sequence& sequence : problem.sequences) {
    while (std::ssize(pages) <= sequence.cache) pages.emplace_back(kSparePages);
    std::vector<int32_t>& own = pages[sequence.cache];
    own.resize(own.size() + CeilDiv(sequence.keys, problem.page_size));
  }
  std::mt19937 random(problem.key_rows());
  for (std::vector<int32_t>& own : pages) {
    std::iota(own.begin(), own.end(), 0);
    std::ranges::shuffle(own, random);
  }
  return pages;
}

CacheBytes PoisonedCache(const Problem& problem, int64_t pages) {
  const uint8_t poison = problem.kv_dtype() == DType::kInt8 ? 0x7f : 0xff;
  const int64_t bytes = pages * problem.kv_heads * problem.page_size * SizeOf(problem.kv_dtype());
  return {std::vector(bytes * problem.key_dim, poison),
          std::vector(problem.v_in_k ? 0 : bytes * problem.value_dim, poison)};
}

// Stores all heads of one token of K or V, which has problem.dtype.
void Store(const Problem& problem, std::span<const uint8_t> token, const std::vector<float>& scales,
           int64_t slot, std::vector<uint8_t>& pages) {
  const int64_t dim = std::ssize(token) / SizeOf(problem.dtype) / problem.kv_heads;
  for (int32_t head = 0; head < problem.kv_heads && dim > 0; ++head) {
    const int64_t vector =
        (slot / problem.page_size * problem.kv_heads + head) * problem.page_size +
        slot % problem.page_size;
    const void* from = ElementAt(problem.dtype, token.data(), head * dim);
    void* to = ElementAt(problem.kv_dtype(), pages.data(), vector * dim);
    if (!problem.quantized) {
      std::memcpy(to, from, dim * SizeOf(problem.dtype));
      continue;
    }
    for (int64_t d = 0; d < dim; ++d) {
      StoreElement(*problem.quantized, to, d, LoadElement(problem.dtype, from, d) / scales[head]);
    }
  }
}

absl::Status CompareElements(const char* name, DType type, const std::vector<uint8_t>& actual,
                             const std::vector<uint8_t>& expected) {
  if (actual == expected) return absl::OkStatus();
  if (actual.size() != expected.size()) return absl::InternalError("a cache has the wrong size");
  for (int64_t i = 0; i < std::ssize(expected) / SizeOf(type); ++i) {
    const float held = LoadElement(type, actual.data(), i);
    const float wanted = LoadElement(type, expected.data(), i);
    if (std::isnan(held) && std::isnan(wanted)) continue;
    if (std::bit_cast<uint32_t>(held) != std::bit_cast<uint32_t>(wanted)) {
      return absl::InternalError(
          absl::StrFormat("element %d of %s's pages is %g, not %g", i, name, held, wanted));
    }
  }
  return absl::OkStatus();
}

}  // namespace

void UsePages(Problem& problem, int32_t page_size, std::optional<DType> quantized) {
  problem.page_size = page_size;
  problem.quantized = quantized;
  problem.key_scales.clear();
  problem.value_scales.clear();
  for (int32_t head = 0; quantized && head < problem.kv_heads; ++head) {
    problem.key_scales.push_back(0.021F + 0.007F * static_cast<float>(head % 5));
    problem.value_scales.push_back(0.047F - 0.009F * static_cast<float>(head % 4));
  }
  if (problem.v_in_k) problem.value_scales = problem.key_scales;
}

Pages LayOutPages(Problem& problem, std::span<const uint8_t> k, std::span<const uint8_t> v,
                  int32_t appended) {
  std::vector<std::vector<int32_t>> unused = ShuffledPages(problem);
  Pages pages;
  for (const auto& own : unused) pages.before.push_back(PoisonedCache(problem, std::ssize(own)));
  pages.after = pages.before;
  const TensorBytes token = BytesOf(problem, 1);
  const Visibility visibility(problem.rules);
  std::vector<int32_t> table;
  for (Sequence& sequence : problem.sequences) {
    sequence.first_page = static_cast<int32_t>(table.size());
    const KeyRange seen =
        sequence.queries == 0 ? KeyRange{} : visibility.KeysOf(sequence, 0, sequence.queries);
    int32_t page = 0;
    for (int32_t key = 0; key < sequence.keys; ++key) {
      if (key % problem.page_size == 0) {
        page = unused[sequence.cache].back();
        unused[sequence.cache].pop_back();
        table.push_back(kJunkPages[table.size() % kJunkPages.size()]);
      }
      const bool visible = key >= seen.begin && key < seen.end;
      const bool is_new = key >= sequence.keys - appended;
      const int64_t slot = int64_t{page} * problem.page_size + key % problem.page_size;
      const auto own_k = k.subspan((sequence.key_row + key) * token.k, token.k);
      const auto own_v = v.subspan((sequence.key_row + key) * token.v, token.v);
      const auto store = [&](std::vector<CacheBytes>& caches) {
        Store(problem, own_k, problem.key_scales, slot, caches[sequence.cache].k);
        Store(problem, own_v, problem.value_scales, slot, caches[sequence.cache].v);
      };
      if (visible) table.back() = page;
      if (visible && !is_new) store(pages.before);
      if (visible || is_new) store(pages.after);
      if (!is_new) continue;
      pages.slots.push_back({slot, sequence.cache});
      pages.new_k.insert(pages.new_k.end(), own_k.begin(), own_k.end());
      pages.new_v.insert(pages.new_v.end(), own_v.begin(), own_v.end());
    }
    if (appended > 0 && sequence.keys % 2 == 1) {
      // A row of padding, whose zeros would show wherever they landed.
      pages.slots.push_back({-1, sequence.cache});
      pages.new_k.resize(pages.new_k.size() + token.k);
      pages.new_v.resize(pages.new_v.size() + token.v);
    }
  }
  for (const SharedKeys& shared : problem.shared) {
    const auto at = [&](int32_t sequence, int32_t key) {
      return table.begin() + problem.sequences[sequence].first_page + key / problem.page_size;
    };
    const int32_t first = shared.sequences.front();
    for (const int32_t other : std::span(shared.sequences).subspan(1)) {
      std::copy(at(first, shared.begin), at(first, shared.end), at(other, shared.begin));
    }
  }
  pages.table = std::make_shared<const std::vector<int32_t>>(std::move(table));
  return pages;
}

absl::Status CompareCache(DType type, const CacheBytes& actual, const CacheBytes& expected) {
  ATTND_TRY(CompareElements("K", type, actual.k, expected.k));
  return CompareElements("V", type, actual.v, expected.v);
}

}  // namespace attnd::reference
