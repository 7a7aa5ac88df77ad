#include "kernels/cpu/select/select_run.h"

#include <algorithm>
#include <cstring>

#include "kernels/api/rules/lists.h"
#include "kernels/cpu/attention/drive.h"
#include "kernels/cpu/select/select_plan.h"
#include "kernels/cpu/simd/quads.h"

namespace attnd::cpu {
namespace {

// NaN counts as +inf. T is a float or a Quad.
template <typename T>
T Better(T best, T score) {
  score = score < INFINITY ? score : INFINITY + T{};
  return score > best ? score : best;
}

float BestOf(const float* scores, int32_t count) {
  Quad lanes = Quad{} - INFINITY;
  for (; count >= kQuad; count -= kQuad, scores += kQuad) {
    Quad next;
    std::memcpy(&next, scores, sizeof(next));
    lanes = Better(lanes, next);
  }
  float best = std::max({lanes[0], lanes[1], lanes[2], lanes[3]});
  for (int32_t i = 0; i < count; ++i) best = Better(best, scores[i]);
  return best;
}

class SelectDriver {
 public:
  SelectDriver(const MicroKernels& micro, const SelectRun& run, Worker& worker,
               const IndexKernels& kernels)
      : micro_(micro),
        run_(run),
        selector_(run.operation.selector),
        visibility_(run.problem.rules),
        products_(kernels.ProductsFor(run.problem)),
        tile_keys_(products_->tile_keys()) {
    Scratch::Divide(worker.scratch(), [&](Scratch& scratch) {
      products_->TakeMemory(scratch, run.plan.tiling.rows);
      totals_ = scratch.Take(tile_keys_);
    });
  }

  void Start(const ItemRows& source) {
    const WorkItem& item = source.item();
    sequence_ = &run_.problem.sequences[item.sequence];
    lists_.resize(selector_.block == 0 ? item.queries : item.rows());
    for (Shortlist& list : lists_) list.Reset(selector_.count);
    open_.assign(lists_.size(), {});
    products_->LoadQueries(source);
    next_ = TileFrom(item, item.keys.begin);
  }

  bool Step(const ItemRows& source) {
    const WorkItem& item = source.item();
    if (next_.size() == 0) return false;
    tile_ = std::exchange(next_, TileFrom(item, next_.end));
    products_->LoadKeys(source, tile_, next_);
    for (int32_t first = 0; first < item.rows(); first += products_->band_rows()) {
      const FloatRows band =
          products_->Multiply(source, first, std::min(products_->band_rows(), item.rows() - first));
      selector_.block == 0 ? ScoreKeys(item, first, band) : ScoreBlocks(item, first, band);
    }
    return true;
  }

  void End(const ItemRows& source, SplitShortlists& partials) {
    for (int32_t row = 0; row < std::ssize(open_); ++row) CloseBlock(source.item(), row);
    partials.Take(source.item(), lists_);
  }

 private:
  // The block that a row is in the middle of.
  struct OpenBlock {
    int32_t entry = kNoIndex;
    float score = -INFINITY;
  };

  KeyRange TileFrom(const WorkItem& item, int32_t key) const {
    return {key, std::min((key / tile_keys_ + 1) * tile_keys_, item.keys.end)};
  }

  // Calls visit(position, column, count) for each run of the tile's keys that the query sees.
  template <typename Visit>
  void ForEachVisibleRun(int32_t query, Visit visit) const {
    const KeyRange keys = visibility_.KeysOf(*sequence_, query).Within(tile_);
    for (int32_t begin = keys.begin, end = 0; begin < keys.end; begin = end + 1) {
      end = std::clamp(FirstMaskedKey(*sequence_), begin, keys.end);
      while (end < keys.end && !MaskHides(*sequence_, run_.tensors.masks, query, end)) ++end;
      if (end > begin) visit(sequence_->key_position + begin, begin % tile_keys_, end - begin);
    }
  }

  // A query's heads may go on in the next band.
  void ScoreKeys(const WorkItem& item, int32_t first, FloatRows band) {
    const float* const weights =
        run_.operation.own.weights + int64_t{sequence_->query_row + item.first_query} * item.heads;
    for (int32_t row = first, heads = 0; row < first + band.count; row += heads) {
      const int32_t head = item.HeadOf(row);
      heads = std::min(item.heads - head, first + band.count - row);
      if (head == 0) std::fill_n(totals_, tile_keys_, 0.0F);
      micro_.add_rectified({band.data + (row - first) * band.pitch, band.pitch, heads, band.dim},
                           weights + row, totals_);
      if (head + heads < item.heads) break;
      ForEachVisibleRun(item.QueryOf(row), [&](int64_t position, int32_t column, int32_t count) {
        lists_[row / item.heads].Offer(static_cast<int32_t>(position),
                                       std::span(totals_ + column, count));
      });
    }
  }

  void ScoreBlocks(const WorkItem& item, int32_t first, FloatRows band) {
    for (int32_t row = first; row < first + band.count; ++row) {
      ForEachVisibleRun(item.QueryOf(row), [&](int64_t position, int32_t column, int32_t count) {
        const float* scores = band.data + (row - first) * band.pitch + column;
        for (const int64_t end = position + count; position < end;
             position += count, scores += count) {
          const int64_t entry = position / selector_.block;
          count = static_cast<int32_t>(std::min((entry + 1) * selector_.block, end) - position);
          if (open_[row].entry != entry) CloseBlock(item, row);
          open_[row] = {static_cast<int32_t>(entry),
                        std::max(open_[row].score, BestOf(scores, count))};
        }
      });
    }
  }

  void CloseBlock(const WorkItem& item, int32_t row) {
    OpenBlock block = std::exchange(open_[row], {});
    if (block.entry == kNoIndex) return;
    const int64_t own = sequence_->query_position + item.QueryOf(row);
    const int64_t behind = own / selector_.block - block.entry;
    if (own >= 0 && behind >= 0 && behind < selector_.local_blocks) block.score = INFINITY;
    lists_[row].Offer(block.entry, {&block.score, 1});
  }

  const MicroKernels& micro_;
  const SelectRun& run_;
  const Selector selector_;
  const Visibility visibility_;
  const std::unique_ptr<IndexProducts> products_;
  const int32_t tile_keys_;
  float* totals_ = nullptr;  // One query's scores for the tile.

  const Sequence* sequence_ = nullptr;
  KeyRange tile_;
  KeyRange next_;
  std::vector<Shortlist> lists_;
  std::vector<OpenBlock> open_;
};

}  // namespace

void SplitShortlists::Take(const WorkItem& item, std::span<Shortlist> lists) {
  if (item.splits == 1) return Write(item, lists);
  for (Shortlist& list : lists) {
    list.Trim();
    splits_[item.first_partial + item.split].push_back(std::move(list));
  }
}

void SplitShortlists::End(const ItemRows& rows) {
  const WorkItem& item = rows.item();
  if (item.splits == 1) return;
  if (ended_[item.first_partial].fetch_add(1, std::memory_order_acq_rel) + 1 < item.splits) return;
  std::vector<Shortlist> merged = std::move(splits_[item.first_partial]);
  for (int32_t split = 1; split < item.splits; ++split) {
    const std::vector<Shortlist> later = std::move(splits_[item.first_partial + split]);
    for (size_t i = 0; i < merged.size(); ++i) merged[i].Offer(later[i]);
  }
  Write(item, merged);
}

void SplitShortlists::Write(const WorkItem& item, std::span<Shortlist> lists) const {
  const KeyLists shape = operation_.selector.ListsFor(*operation_.problem);
  const int64_t query_row =
      operation_.problem->sequences[item.sequence].query_row + item.first_query;
  int32_t* to = operation_.own.indices + query_row * shape.heads * shape.entries;
  for (Shortlist& list : lists) {
    std::fill(std::ranges::copy(list.Trim(), to).out, to + shape.entries, kNoIndex);
    to += shape.entries;
  }
}

SelectRun::SelectRun(const SelectOp& operation, int32_t workers, std::stop_token stop,
                     Workspace& workspace)
    : operation(operation),
      problem(*operation.problem),
      tensors(operation.tensors),
      stop(std::move(stop)),
      plan(PlanSelect(problem, operation.selector, workers)),
      items(plan.domains),
      partials(operation, plan),
      paused(workspace) {}

void SelectRun::Work(const IndexKernels& kernels, Worker& worker) {
  Drive<SelectDriver>(kernels.micro(), *this, worker, kernels);
}

}  // namespace attnd::cpu
