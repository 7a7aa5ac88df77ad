// A batch's keys laid out in pages, as awkwardly as the contract allows.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/api/problem.h"

namespace attnd::reference {

// The bytes of a CacheLayer. Those of V are empty with v_in_k, and the scales unless they are by
// token.
struct CacheBytes {
  std::vector<uint8_t> k;
  std::vector<uint8_t> v;
  std::vector<uint8_t> k_scales;
  std::vector<uint8_t> v_scales;

  // Borrows the bytes.
  CacheLayer OnHost() const;
};

// Pages are shuffled, and some are spare. A slot that holds no key visible by position is NaN (127
// in int8), and a table entry with no such key is far out of range.
struct Pages {
  std::vector<CacheBytes> before;  // One for each cache.
  std::vector<CacheBytes> after;   // With the new tokens stored.
  PageTable table;
  std::vector<Slot> slots;  // Some are -1.
  std::vector<uint8_t> new_k;
  std::vector<uint8_t> new_v;
};

// Makes a problem paged. With fixed scales, each head gets its own, which suit N(0, 1).
void UsePages(Problem& problem, int32_t page_size, std::optional<DType> quantized = {},
              Scaling scaling = Scaling::kFixed);

// Lays out contiguous `k` and `v`, and sets each sequence's first_page. The last `appended` keys of
// each sequence become new tokens. Sequences in problem.shared take the first one's pages there.
Pages LayOutPages(Problem& problem, std::span<const uint8_t> k, std::span<const uint8_t> v,
                  int32_t appended);

// Checks that a cache holds the same bytes as `expected`, but lets NaN be any NaN.
absl::Status CompareCache(const Problem& problem, const CacheBytes& actual,
                          const CacheBytes& expected);

}  // namespace attnd::reference
