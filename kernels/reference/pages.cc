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
  const int64_t keys = pages * problem.kv_heads * problem.page_size;
  const int64_t values = problem.v_in_k ? 0 : keys;
  const int64_t scale_bytes = problem.scaling == Scaling::kByToken ? sizeof(float) : 0;
  return {std::vector(keys * problem.key_bytes(), poison),
          std::vector(values * problem.value_bytes(), poison),
          std::vector<uint8_t>(keys * scale_bytes, 0xff),
          std::vector<uint8_t>(values * scale_bytes, 0xff)};
}

void Quantize(const Problem& problem, const void* from, int64_t dim, float scale, void* to) {
  for (int64_t d = 0; d < dim; ++d) {
    StoreElement(problem.kv_dtype(), to, d, LoadElement(problem.dtype, from, d) / scale);
  }
}

float OwnScale(const Problem& problem, const void* from, int64_t dim) {
  float largest = 0;
  for (int64_t d = 0; d < dim; ++d) {
    const float element = LoadElement(problem.dtype, from, d);
    if (!std::isfinite(element)) return NAN;
    largest = std::max(largest, std::abs(element));
  }
  const float last_code = problem.kv_dtype() == DType::kFp8 ? 448 : 127;
  return std::max(largest / last_code, std::numeric_limits<float>::min());
}

void StoreRecord(const Problem& problem, const void* from, MlaRecord& record) {
  for (int first = 0; first < MlaRecord::kLatent; first += MlaRecord::kGroup) {
    const void* group = ElementAt(problem.dtype, from, first);
    const float scale = OwnScale(problem, group, MlaRecord::kGroup);
    record.scales[first / MlaRecord::kGroup] = scale;
    Quantize(problem, group, MlaRecord::kGroup, scale, &record.latent[first]);
  }
  for (int d = 0; d < MlaRecord::kRotary; ++d) {
    StoreElement(DType::kBF16, record.rotary, d,
                 LoadElement(problem.dtype, from, MlaRecord::kLatent + d));
  }
}

// Stores all heads of one token of K or V, which has problem.dtype.
void Store(const Problem& problem, std::span<const uint8_t> token, const std::vector<float>& fixed,
           int64_t slot, std::vector<uint8_t>& pages, std::vector<uint8_t>& scales) {
  const int64_t dim = std::ssize(token) / SizeOf(problem.dtype) / problem.kv_heads;
  for (int32_t head = 0; head < problem.kv_heads && dim > 0; ++head) {
    const int64_t vector =
        (slot / problem.page_size * problem.kv_heads + head) * problem.page_size +
        slot % problem.page_size;
    const void* from = ElementAt(problem.dtype, token.data(), head * dim);
    void* to = ElementAt(problem.kv_dtype(), pages.data(), vector * dim);
    if (!problem.quantized) {
      std::memcpy(to, from, dim * SizeOf(problem.dtype));
    } else if (problem.scaling == Scaling::kFixed) {
      Quantize(problem, from, dim, fixed[head], to);
    } else if (problem.scaling == Scaling::kByToken) {
      const float scale = OwnScale(problem, from, dim);
      StoreElement(DType::kF32, scales.data(), vector, scale);
      Quantize(problem, from, dim, scale, to);
    } else {
      StoreRecord(problem, from, reinterpret_cast<MlaRecord*>(pages.data())[vector]);
    }
  }
}

absl::Status CompareElements(const char* name, DType type, std::span<const uint8_t> actual,
                             std::span<const uint8_t> expected) {
  if (std::ranges::equal(actual, expected)) return absl::OkStatus();
  if (actual.size() != expected.size()) return absl::InternalError("a cache has the wrong size");
  for (int64_t i = 0; i < std::ssize(expected) / SizeOf(type); ++i) {
    const float held = LoadElement(type, actual.data(), i);
    const float wanted = LoadElement(type, expected.data(), i);
    if (std::isnan(held) && std::isnan(wanted)) continue;
    if (std::bit_cast<uint32_t>(held) != std::bit_cast<uint32_t>(wanted)) {
      return absl::InternalError(
          absl::StrFormat("element %d of %s in the pages is %g, not %g", i, name, held, wanted));
    }
  }
  return absl::OkStatus();
}

absl::Status CompareRecords(std::span<const uint8_t> actual, std::span<const uint8_t> expected) {
  if (actual.size() != expected.size()) return absl::InternalError("a cache has the wrong size");
  for (size_t at = 0; at < expected.size(); at += sizeof(MlaRecord)) {
    const auto compare = [&](const char* name, DType type, size_t offset, size_t bytes) {
      return CompareElements(name, type, actual.subspan(at + offset, bytes),
                             expected.subspan(at + offset, bytes));
    };
    ATTND_TRY(compare("a latent", DType::kFp8, 0, sizeof(MlaRecord::latent)));
    ATTND_TRY(
        compare("a scale", DType::kF32, offsetof(MlaRecord, scales), sizeof(MlaRecord::scales)));
    ATTND_TRY(compare("a rotary part", DType::kBF16, offsetof(MlaRecord, rotary),
                      sizeof(MlaRecord::rotary)));
  }
  return absl::OkStatus();
}

}  // namespace

CacheLayer CacheBytes::OnHost() const {
  const auto lend = [](const std::vector<uint8_t>& bytes, const std::vector<uint8_t>& otherwise) {
    return const_cast<uint8_t*>((bytes.empty() ? otherwise : bytes).data());
  };
  return {lend(k, k), lend(v, k), reinterpret_cast<float*>(lend(k_scales, k_scales)),
          reinterpret_cast<float*>(lend(v_scales, k_scales))};
}

void UsePages(Problem& problem, int32_t page_size, std::optional<DType> quantized,
              Scaling scaling) {
  problem.page_size = page_size;
  problem.quantized = quantized;
  problem.scaling = quantized ? scaling : Scaling::kFixed;
  problem.key_scales.clear();
  problem.value_scales.clear();
  if (!quantized || scaling != Scaling::kFixed) return;
  for (int32_t head = 0; head < problem.kv_heads; ++head) {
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
        CacheBytes& cache = caches[sequence.cache];
        Store(problem, own_k, problem.key_scales, slot, cache.k, cache.k_scales);
        Store(problem, own_v, problem.value_scales, slot, cache.v, cache.v_scales);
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

absl::Status CompareCache(const Problem& problem, const CacheBytes& actual,
                          const CacheBytes& expected) {
  if (problem.scaling == Scaling::kMlaRecord) return CompareRecords(actual.k, expected.k);
  ATTND_TRY(CompareElements("K's scales", DType::kF32, actual.k_scales, expected.k_scales));
  ATTND_TRY(CompareElements("V's scales", DType::kF32, actual.v_scales, expected.v_scales));
  ATTND_TRY(CompareElements("K", problem.kv_dtype(), actual.k, expected.k));
  return CompareElements("V", problem.kv_dtype(), actual.v, expected.v);
}

}  // namespace attnd::reference
