#include "kernels/cpu/select/shortlist.h"

#include <algorithm>
#include <array>
#include <bit>

namespace attnd::cpu {
namespace {

// A short list waits for this many more candidates, which spreads the cost of the histograms.
constexpr size_t kLeastSlack = 512;
constexpr uint32_t kSignBit = 1U << 31;

// Ranks have the order of their scores. Adding 0 turns -0 into 0.
uint32_t RankOf(float score) {
  const auto bits = std::bit_cast<int32_t>(score + 0.0F);
  return bits ^ (bits >> 31 | kSignBit);
}

float ScoreOf(uint32_t rank) {
  return std::bit_cast<float>(rank >= kSignBit ? rank ^ kSignBit : ~rank);
}

struct Cutoff {
  uint32_t rank;
  size_t ties;  // How many of that rank are chosen.
};

// Finds the lowest of the `count` highest ranks, a byte at a time. It overwrites `ranks`.
Cutoff FindCutoff(std::span<uint32_t> ranks, size_t count) {
  for (int shift = 24; shift >= 0; shift -= 8) {
    std::array<uint32_t, 256> histogram = {};
    for (const uint32_t rank : ranks) ++histogram[rank >> shift & 0xff];
    uint32_t digit = 0xff;
    for (; histogram[digit] < count; --digit) count -= histogram[digit];
    size_t kept = 0;
    for (const uint32_t rank : ranks) {
      ranks[kept] = rank;
      kept += static_cast<size_t>((rank >> shift & 0xff) == digit);
    }
    ranks = ranks.first(kept);
  }
  return {ranks.front(), count};
}

}  // namespace

void Shortlist::Reset(int32_t count) {
  count_ = count;
  size_ = 0;
  threshold_ = NAN;
}

// The loops here write every candidate and move on past those that stay, since a branch on a score
// cannot be predicted.
template <typename EntryOf>
void Shortlist::Append(std::span<const float> scores, EntryOf entry_of) {
  if (scores_.size() < size_ + scores.size()) {
    scores_.resize(size_ + scores.size());
    entries_.resize(scores_.size());
  }
  const float threshold = threshold_;
  size_t size = size_;
  for (size_t i = 0; i < scores.size(); ++i) {
    const float score = scores[i];
    scores_[size] = score;
    entries_[size] = entry_of(i);
    size += static_cast<size_t>(!(score <= threshold));
  }
  size_ = size;
  if (size_ >= count_ + std::max(count_, kLeastSlack)) Trim();
}

void Shortlist::Offer(int32_t first, std::span<const float> scores) {
  Append(scores, [=](size_t i) { return static_cast<int32_t>(first + i); });
}

void Shortlist::Offer(const Shortlist& later) {
  Append(std::span(later.scores_).first(later.size_), [&](size_t i) { return later.entries_[i]; });
}

std::span<const int32_t> Shortlist::Trim() {
  if (size_ <= count_) return std::span(entries_).first(size_);
  const std::span scores = std::span(scores_).first(size_);
  for (float& score : scores) score = score < INFINITY ? score : INFINITY;
  ranks_.resize(size_);
  std::ranges::transform(scores, ranks_.begin(), RankOf);
  auto [cutoff, ties] = FindCutoff(ranks_, count_);
  size_t size = 0;
  for (size_t i = 0; i < scores.size(); ++i) {
    const uint32_t rank = RankOf(scores[i]);
    scores[size] = scores[i];
    entries_[size] = entries_[i];
    size += static_cast<size_t>(rank > cutoff);
    if (rank == cutoff && ties > 0) {
      --ties;
      ++size;
    }
  }
  size_ = size;
  threshold_ = ScoreOf(cutoff);
  return std::span(entries_).first(size_);
}

}  // namespace attnd::cpu
