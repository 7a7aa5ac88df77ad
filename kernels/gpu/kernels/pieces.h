// Cuts a long plan into pieces, each a launch of its own, so that other calls can run between them.
// Pure functions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kernels/api/backend.h"
#include "kernels/gpu/kernels/domains.h"

namespace attnd::gpu {

// The entries of a range of ranks in all of a plan's lists. On the device, pieces lie end to end.
struct Piece {
  size_t first_rank = 0;
  uint32_t offset = 0;  // Of its first entry on the device.
  Domains domains{};    // Counted from there.

  template <typename T>
  std::span<const T> Of(const std::vector<std::vector<T>>& lists, uint32_t domain) const {
    const std::span list(lists[domain]);
    return list.subspan(std::min(first_rank, list.size()), domains.SizeOf(domain));
  }
};

struct PieceRules {
  Seconds time{};    // The least of a piece. 0 leaves the plan whole.
  int64_t wave = 1;  // How many entries the GPU runs at once.
};

// time_of(entry) is the entry's share of the whole GPU's time. A piece has whole pairs of waves,
// and outlasts two of the longest entries in it or in the piece before, so the GPU has other work
// while those end. A plan that is worth fewer than four pieces stays whole.
template <typename T, typename TimeOf>
std::vector<Piece> CutIntoPieces(const std::vector<std::vector<T>>& lists, const PieceRules& rules,
                                 const TimeOf& time_of) {
  const auto count = static_cast<uint32_t>(lists.size());
  size_t ranks = 0;
  for (const std::vector<T>& list : lists) ranks = std::max(ranks, list.size());
  std::vector<Piece> pieces;
  size_t begin = 0;
  uint32_t offset = 0;
  const auto cut_at = [&](size_t end) {
    Piece piece{begin, offset, {.count = count}};
    for (uint32_t i = 0; i < count; ++i) {
      const size_t size = std::clamp(lists[i].size(), begin, end) - begin;
      piece.domains.first[i + 1] = piece.domains.first[i] + static_cast<uint32_t>(size);
    }
    pieces.push_back(piece);
    begin = end;
    offset += piece.domains.total();
  };

  const auto step = static_cast<size_t>(std::max<int64_t>(2 * rules.wave / count, 1));
  Seconds total{};
  Seconds time{};
  Seconds longest{};
  Seconds longest_before{};
  for (size_t end = 1; rules.time > Seconds() && end < ranks; ++end) {
    for (const std::vector<T>& list : lists) {
      const Seconds own = end <= list.size() ? time_of(list[end - 1]) : Seconds();
      time += own;
      total += own;
      longest = std::max(longest, own);
    }
    // One entry less, or rounding could keep two waves of equal ones from being enough.
    const Seconds least = (2 * rules.wave - 1) * std::max(longest, longest_before);
    if (end % step != 0 || time < std::max(rules.time, least)) continue;
    cut_at(end);
    time = {};
    longest_before = std::exchange(longest, {});
  }
  if (total < 4 * rules.time) {
    pieces.clear();
    begin = offset = 0;
  }
  cut_at(ranks);
  return pieces;
}

}  // namespace attnd::gpu
