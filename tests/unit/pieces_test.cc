#include "kernels/gpu/kernels/pieces.h"

#include <numeric>

#include <gtest/gtest.h>

namespace attnd::gpu {
namespace {

using Lists = std::vector<std::vector<double>>;  // Each entry is its own time.

std::vector<Piece> Cut(const Lists& lists, double seconds, int64_t wave) {
  return CutIntoPieces(lists, {Seconds(seconds), wave}, [](double own) { return Seconds(own); });
}

TEST(GpuPieces, CoverUnevenListsOnceAndInOrder) {
  Lists lists = {std::vector<double>(1000), std::vector<double>(333), {}};
  for (std::vector<double>& list : lists) std::iota(list.rbegin(), list.rend(), 1000);
  const std::vector<Piece> pieces = Cut(lists, 5e4, 6);
  EXPECT_GT(pieces.size(), 20);
  Lists joined(lists.size());
  uint32_t offset = 0;
  for (const Piece& piece : pieces) {
    EXPECT_EQ(piece.offset, offset);
    EXPECT_GT(piece.domains.total(), 0);
    offset += piece.domains.total();
    for (uint32_t domain = 0; domain < lists.size(); ++domain) {
      std::ranges::copy(piece.Of(lists, domain), std::back_inserter(joined[domain]));
    }
  }
  EXPECT_EQ(joined, lists);
}

TEST(GpuPieces, AShortPlanStaysWhole) {
  const Lists lists = {std::vector<double>(100, 1)};
  EXPECT_EQ(Cut(lists, 0, 2).size(), 1);
  EXPECT_EQ(Cut(lists, 30, 2).size(), 1);
  EXPECT_EQ(Cut(lists, 20, 2).size(), 5);
}

TEST(GpuPieces, OtherWorkIsInFlightWhileALongItemRuns) {
  Lists lists = {std::vector<double>(10000, 1)};
  lists[0][0] = 100;
  const std::vector<Piece> pieces = Cut(lists, 10, 10);
  EXPECT_GE(pieces[0].domains.total(), 1800);
  EXPECT_GE(pieces[1].domains.total(), 1900);
  EXPECT_EQ(pieces[2].domains.total(), 20);
}

}  // namespace
}  // namespace attnd::gpu
