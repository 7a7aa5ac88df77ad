// One layer's step as the store sees it: reserve, and once the device has run it, commit.
#pragma once

#include <vector>

#include "server/store/kv/batch.h"

namespace attnd::store {

struct StepSpec {
  // How much of the step this is: all, the taking of its group's pages, or a trial of that.
  enum class Scope : uint8_t { kLayer, kPages, kCheck };

  const Layer* layer = nullptr;
  bool attends = false;  // It has q.
  bool appends = false;  // It has k, with a row for each of the batch's slots or appended tokens.
  WriteOrder order;
  Scope scope = Scope::kLayer;
};

// Gives `problem`, which has its type, heads and options, the layer's page size, scales and window.
void DescribeLayer(const PoolSpec& pool, const Layer& layer, Problem& problem);

// Tells the batch's `sequences` where their pages are in the table that a step was last lent for
// the group.
void PointIntoTable(const Batch& batch, int32_t group, std::span<Sequence> sequences);

// Needs the lock's turn for as long as it lives. Destroying it undoes what is not committed.
class Step {
 public:
  Step(const SequenceLock& held, Batch& batch, const StepSpec& spec);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  ~Step();

  // Checks the step against the state, takes the pages that it needs, and points `tensors`
  // at them. On an error nothing has changed.
  absl::Status Reserve(const PositionRules& rules, Tensors& tensors);

  // Shared pages that the step writes to must be copied before it runs. The copy blocks.
  bool needs_copies() const { return !sources_.empty(); }
  absl::Status CopySharedPages() const;

  const StepSpec& spec() const { return spec_; }
  // The part of Commit that later layers must see.
  void Lengthen() const;
  void Commit();

 private:
  // A sequence that the step appends to.
  struct Write {
    size_t sequence;
    WriteId id;
    int32_t expired;  // Leading pages of its table that have now left the window.
  };
  // A table entry that was given a new page. `old_page` is the shared one that it had, or -1.
  struct Change {
    Table* table;
    int32_t index;
    int32_t old_page;
  };

  absl::Status ReserveInCallersPool(const PositionRules& rules, Tensors& tensors);
  absl::Status CheckSequence(size_t index, const PositionRules& rules);
  int32_t CountExpired(size_t index) const;
  absl::Status ChargeTables();
  absl::Status TakePages();
  void ListSlots();
  PageTable LendTable();

  bool announces() const { return batch_.announces() || spec_.scope != StepSpec::Scope::kLayer; }
  bool checks() const {
    return batch_.phase == StepPhase::kCheck || spec_.scope == StepSpec::Scope::kCheck;
  }
  Table& TableOf(size_t sequence) const { return held_.sequences()[sequence]->tables[group_]; }

  const SequenceLock& held_;
  Batch& batch_;
  const StepSpec spec_;
  const int32_t group_;
  const GroupSpec& shape_;
  const CacheLayer cache_;

  std::optional<WriteId> callers_write_;
  std::vector<Write> writes_;
  std::vector<Change> changes_;
  std::vector<int32_t> sources_;
  std::vector<int32_t> targets_;
  std::vector<Slot> slots_;
};

}  // namespace attnd::store
