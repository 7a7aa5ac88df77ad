#include "kernels/gpu/kernels/select/plan.h"

#include <algorithm>
#include <cmath>

namespace attnd::gpu {
namespace {

// A block ends after about this long, which lets a short call have its place.
constexpr Seconds kLongestBlock(0.7e-3);

class SelectPlanner {
 public:
  SelectPlanner(const Problem& problem, const Selector& selector, const ScoreTiling& tiling,
                const SelectLimits& limits)
      : selector_(selector),
        tiling_(tiling),
        limits_(limits),
        visibility_(problem.rules),
        lists_(selector.ListsFor(problem)),
        resident_(limits.multiprocessors * tiling.blocks_per_multiprocessor) {}

  void Add(const Sequence& sequence) {
    for (int32_t first = 0; first < sequence.queries;) {
      ScoreItem tile = TileOf(sequence, first, std::min(tiling_.queries, sequence.queries - first));
      while (tile.queries > 1 && GradesOf(tile) > limits_.grades) {
        tile = TileOf(sequence, first, tile.queries / 2);
      }
      const Seconds time = tiling_.start + StepsLeft(tile) * StepTime(tile);
      if (piece_.grades + GradesOf(tile) > limits_.grades ||
          time_ + time > resident_ * limits_.piece) {
        EndPiece();
      }
      tile.first_grade = piece_.grades;
      for (int32_t query = 0; query < tile.queries; ++query) AddQuery(tile, query);
      if (tile.keys.size() > 0) tiles_.push_back(tile);
      piece_.rows += tile.queries;
      piece_.grades += GradesOf(tile);
      time_ += time;
      first += tile.queries;
    }
  }

  SelectPlan Finish() && {
    EndPiece();
    return std::move(plan_);
  }

 private:
  // Queries against all the keys that they see.
  ScoreItem TileOf(const Sequence& sequence, int32_t first, int32_t queries) const {
    const KeyRange keys = visibility_.KeysOf(sequence, first, queries);
    const auto into_block =
        static_cast<int32_t>((sequence.key_position + keys.begin) % lists_.block);
    ScoreItem tile{.sequence = sequence,
                   .first_query = first,
                   .queries = queries,
                   .keys = keys,
                   .first_key = keys.begin - into_block % kScoreStep,
                   .origin = keys.begin - into_block};
    tile.pitch = RoundUp(std::max(CandidatesIn(tile, keys).end, 1), kGradePadding);
    return tile;
  }

  KeyRange CandidatesIn(const ScoreItem& tile, KeyRange keys) const {
    if (keys.size() == 0) return {};
    return {static_cast<int32_t>(tile.FromOrigin(keys.begin) / lists_.block),
            static_cast<int32_t>(tile.FromOrigin(keys.end - 1) / lists_.block) + 1};
  }

  int64_t GradesOf(const ScoreItem& tile) const {
    return int64_t{tile.queries} * lists_.heads * tile.pitch;
  }
  static int32_t StepsLeft(const ScoreItem& item) {
    return CeilDiv(item.keys.end - item.first_key, kScoreStep);
  }
  Seconds StepTime(const ScoreItem& item) const {
    return std::max(tiling_.least_step, item.queries * tiling_.query_step);
  }

  // `own_query` counts from the tile's first.
  void AddQuery(const ScoreItem& tile, int32_t own_query) {
    const Sequence& sequence = tile.sequence;
    const int32_t query = tile.first_query + own_query;
    const int64_t first_entry = (sequence.key_position + tile.origin) / lists_.block;
    GradedQuery graded{
        .first_grade = tile.first_grade + int64_t{own_query} * lists_.heads * tile.pitch,
        .pitch = tile.pitch,
        .first_entry = static_cast<int32_t>(first_entry),
        .candidates = CandidatesIn(tile, visibility_.KeysOf(sequence, query))};
    if (const int64_t position = sequence.query_position + query;
        selector_.block > 0 && position >= 0) {
      const auto within = [&](int64_t candidate) {
        return static_cast<int32_t>(
            Clamp<int64_t>(candidate, graded.candidates.begin, graded.candidates.end));
      };
      const int64_t end = position / selector_.block - first_entry + 1;
      graded.local = {within(end - selector_.local_blocks), within(end)};
    }
    plan_.queries.push_back(graded);
  }

  // Lays the tiles end to end, and cuts them where a block has had its share. Each block's first
  // item goes to the plan, and the others after all of those.
  void Deal() {
    const double blocks = resident_ * std::ceil(time_ / (resident_ * kLongestBlock));
    const Seconds share = time_ / blocks + tiling_.start;
    std::vector<ScoreItem> later;
    Seconds room{};
    ScoreItem* last = nullptr;  // Of the block that is being filled.
    for (ScoreItem rest : tiles_) {
      while (rest.first_key < rest.keys.end) {
        const bool is_first = room <= tiling_.start;
        room = (is_first ? share : room) - tiling_.start;
        const auto steps = static_cast<int32_t>(
            std::clamp<double>(std::ceil(room / StepTime(rest)), 1, StepsLeft(rest)));
        room -= steps * StepTime(rest);
        if (!is_first) last->next = static_cast<int32_t>(later.size()) + 1;
        last = &(is_first ? plan_.items : later).emplace_back(rest);
        rest.keys.begin = rest.first_key += steps * kScoreStep;
        last->keys.end = std::min(rest.keys.end, rest.first_key);
      }
    }
    piece_.blocks = plan_.items.size() - piece_.first_item;
    plan_.items.insert(plan_.items.end(), later.begin(), later.end());
    for (ScoreItem& item : std::span(plan_.items).subspan(piece_.first_item)) {
      if (item.next > 0) item.next += static_cast<int32_t>(piece_.blocks) - 1;
    }
  }

  void EndPiece() {
    if (piece_.rows == 0) return;
    Deal();
    plan_.pieces.push_back(piece_);
    piece_ = {.first_row = std::ssize(plan_.queries), .first_item = std::ssize(plan_.items)};
    tiles_.clear();
    time_ = {};
  }

  const Selector& selector_;
  const ScoreTiling& tiling_;
  const SelectLimits& limits_;
  const Visibility visibility_;
  const KeyLists lists_;
  const int32_t resident_;
  SelectPlan plan_;
  // The piece that is being filled, its tiles, and their time on one block.
  SelectPiece piece_;
  std::vector<ScoreItem> tiles_;
  Seconds time_{};
};

}  // namespace

SelectPlan PlanSelect(const Problem& problem, const Selector& selector, const ScoreTiling& tiling,
                      const SelectLimits& limits) {
  SelectPlanner planner(problem, selector, tiling, limits);
  for (const Sequence& sequence : problem.sequences) planner.Add(sequence);
  return std::move(planner).Finish();
}

}  // namespace attnd::gpu
