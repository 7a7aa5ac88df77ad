// A running choice of the best candidates, in linear time and in memory that the count bounds.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace attnd::cpu {

// Candidates come in rising order of their entries and stay in it, so ties go to the first and
// nothing is sorted. Those that beat the last threshold are kept until there are twice the count,
// and a radix selection then raises the threshold. NaN counts as +inf.
class Shortlist {
 public:
  // Empties the list.
  void Reset(int32_t count);
  // Offers entries `first`, `first` + 1 and so on.
  void Offer(int32_t first, std::span<const float> scores);
  // Offers the candidates of a list whose entries are all later.
  void Offer(const Shortlist& later);
  // Keeps only the best, up to the count, and returns their entries.
  std::span<const int32_t> Trim();

 private:
  template <typename EntryOf>
  void Append(std::span<const float> scores, EntryOf entry_of);

  size_t count_ = 1;
  size_t size_ = 0;        // The arrays may be longer.
  float threshold_ = NAN;  // No score at or below it can be chosen.
  std::vector<float> scores_;
  std::vector<int32_t> entries_;
  std::vector<uint32_t> ranks_;
};

}  // namespace attnd::cpu
